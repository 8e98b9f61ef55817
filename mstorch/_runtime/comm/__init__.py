"""Moving bytes between ranks: the transports, and what reports a rank that does not come."""

from .agreement import agree, check_messages
from .background import background_gather
from .board import Board
from .cause import Cause, CollectiveEvent, Observer, observing_side_messages
from .debug import DebugTransport
from .gloo import GlooTransport
from .groups import torch_limit
from .hang_report import Status
from .links import link_host
from .nccl import NcclTransport
from .notes import Notes, post_note
from .pairwise import SoloTransport
from .relay import Relay, exchange, finish_message, relayed, relaying, start_message
from .rendezvous import meeting, require_meeting
from .scheduling import Cores, are_crowded, patient_threads
from .shared_memory import SharedMemoryTransport
from .threads import Scheduler, Stopped, simulated_transports
from .transport import (
    DOWN,
    MAIN,
    MIRROR,
    UP,
    DryRunTransport,
    Group,
    Request,
    SubTransport,
    Transport,
    Wait,
    in_worker,
    travels_as,
)
from .watchdog import DEFAULT_LIMIT
