"""One call under torch.compile: its operators wait, and then run as a graph of local work."""

from .region import Compiler, Region, active_region, compiled_as_operator, report
from .wanted import Wrap, as_wanted, wanted, wanting
