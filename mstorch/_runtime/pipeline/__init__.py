"""Pipelines: every stage runs the user's forward, and computes only its own part of it."""

from .call import Job, Scheduled, on_its_stage, run_pipeline
from .ghosts import ghost_of
from .marks import make_unit
from .results import Joining, joined_parts
from .schedules import SCHEDULES, Schedule
from .stages import PassEvent, StageRuns
from .weights import STAGE, Loans, members_of
