"""What a rank knows: its mesh, its config, its caches, and the step that a thread is running."""

from . import devices, process_group, resumable
from .caches import BoundedCache, ByClass, PlanCache, Shared
from .config import GLOBAL_VIEW_MODES, LOCAL_VIEW_MODES, Config
from .process_group import position, require_world
from .rank import Rank, acting_as, current, in_captured_call, local, new_rank, routed
from .step_context import StepContext
