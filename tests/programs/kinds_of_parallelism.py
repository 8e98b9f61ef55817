"""The programs for experts, long sequences and stages, which share the cost of one launch."""

import runpy

from support import PROGRAMS

for name in ("experts_in_processes.py", "long_sequences.py", "pipelines_in_processes.py"):
    runpy.run_path(str(PROGRAMS / name))
