"""A thread in each process that says where its rank is, when a collective cannot finish.

The ranks ask each other by UDP, which still works when gloo has closed its connections or the
rendezvous is cut off. On CPUs, nothing is sent until a wait is long or a rank leaves.
"""

import atexit
import json
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ..base import ParallelError
from .hang_report import LOST, OUT_OF_STEP, Status, place, report
from .ledger import Ledger, LedgerEntry
from .probes import Awaited, Outgoing, Probe, Prober

DEFAULT_LIMIT = 1800.0
PATIENCE = 5.0  # seconds in which a rank must answer
_TICK = 0.5
_GRACE = 2.0  # seconds after Ctrl-C or a drift in which a wait may still end by itself
_LAST_CHANCE = 60.0  # seconds in which a queued step may still end after a member has left

Address = tuple[str, int]


@dataclass
class Queued:
    """A step that raises nothing when it is stuck: a GPU's collective, or opening a group."""

    peers: Sequence[int]
    deadline: float
    work: torch.distributed.Work | None = None
    done: bool = False
    awaited: Awaited = ()  # the collective, once the program has asked for its result

    def is_running(self) -> bool:
        if (work := self.work) is not None and work.is_completed():
            self.done, self.work = True, None
        return not self.done


class Watchdog:
    """Transports note here whom they wait for, and fetch the error when they give up."""

    def __init__(self, rank: int) -> None:
        self.rank, self.limit = rank, DEFAULT_LIMIT
        self.awaited: Sequence[int] = ()
        self.blocked_on: Awaited = ()
        self.ledger = Ledger()
        self.prober = Prober(rank, self.ledger)
        self.out_of_step = False
        self.wakers: list[Callable[[], None]] = []  # each ends a transport's waits, for good
        self.queued: dict[object, Queued] = {}  # the latest for each of torch's groups
        self.addresses: list[Address] = []
        self.answers: dict[int, Status] = {}
        self.last: Status | None = None  # once this rank has given up or left
        self.interrupted: tuple[Sequence[int], float] | None = None  # a wait, and when
        self.program = threading.get_ident()
        self.thread: threading.Thread | None = None

    def listen(self) -> Address:
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        one_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
        one_host |= os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1")
        self.socket.bind(("127.0.0.1" if one_host else "", 0))
        return "127.0.0.1" if one_host else _own_host(), self.socket.getsockname()[1]

    def start(self, addresses: Sequence[Address], password: bytes, device: torch.device) -> None:
        self.addresses, self.password, self.device = list(addresses), password, device
        self.pid, self.parent = os.getpid(), os.getppid()
        self.signals, self.alarm = socket.socketpair()
        self.alarm.setblocking(False)
        # Python runs no signal handler while gloo waits, but it does write to this socket.
        _swap_wakeup(-1, self.alarm.fileno())
        self.thread = threading.Thread(target=self._serve, name="mstorch watchdog", daemon=True)
        self.thread.start()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        """A worker's signals must not reach its parent's watchdog."""
        if self.thread:
            _swap_wakeup(self.alarm.fileno(), -1)

    def close(self, state: Status | None = None) -> None:
        """Tell the others why this rank will answer no more."""
        if self.thread is None or os.getpid() != self.pid:
            return
        self.last = self.last or state or Status.at_exit()
        self._send(self._others(), self.last)
        _swap_wakeup(self.alarm.fileno(), -1)
        thread, self.thread = self.thread, None
        self.alarm.send(b"\0")
        thread.join()
        for end in (self.socket, self.signals, self.alarm):
            end.close()
        atexit.unregister(self.close)

    def queue(self, key: object, peers: Sequence[int]) -> Queued:
        self.queued[key] = step = Queued(peers, time.monotonic() + self.limit)
        return step

    def failure(self, trouble: str, peers: Sequence[int]) -> ParallelError:
        """The error for a collective with `peers` that cannot finish, once all have been asked."""
        trouble = OUT_OF_STEP if self.out_of_step else trouble
        self.last = self.last or Status("waiting", self._place(), trouble, final=True)
        if trouble == OUT_OF_STEP:
            self._send(self._others(), self.last)
        deadline = time.monotonic() + PATIENCE
        for peer, state in list(self.answers.items()):
            if not state.final:
                del self.answers[peer]
        while (silent := self._others(self.answers)) and time.monotonic() < deadline:
            self._send(silent, None)
            if threading.current_thread() is self.thread:
                self._receive()
            time.sleep(0.1)
        states = {**self.answers, self.rank: self.last}
        return ParallelError(report(self.rank, peers, states, len(self.addresses)))

    def failure_for(self, error: RuntimeError, peers: Sequence[int]) -> ParallelError:
        return self.failure(self.timed_out if "timed out" in str(error).lower() else LOST, peers)

    @property
    def timed_out(self) -> str:
        return f"timed out after {self.limit:g} s"

    def _place(self) -> str:
        return place(sys._current_frames().get(self.program))

    def _running(self) -> list[Queued]:
        return [step for step in list(self.queued.values()) if step.is_running()]

    def _state(self) -> Status:
        waits = self.awaited or self._running()
        return self.last or Status("waiting" if waits else "busy", self._place())

    def _others(self, but: Container[int] = ()) -> list[int]:
        return [r for r in range(len(self.addresses)) if r != self.rank and r not in but]

    def _has_left(self, peer: int) -> bool:
        state = self.answers.get(peer)
        return state is not None and state.has_left

    def _send(self, peers: Sequence[int], state: Status | None) -> None:
        """Send this rank's state, or with None a question, to the ranks that may still listen."""
        for peer in peers:
            self._tell(peer, state, None)

    def _tell(self, peer: int, state: Status | None, probe: Probe | None) -> None:
        if not self._has_left(peer):
            data = self.password + json.dumps([self.rank, state, probe]).encode()
            with suppress(OSError):
                self.socket.sendto(data, self.addresses[peer])

    def _probe(self, outgoing: Outgoing) -> None:
        for peer, probe in outgoing:
            self._tell(peer, None, probe)

    def _watch_wait(self, now: float) -> None:
        on_gpu = (step.awaited for step in self._running() if step.awaited)
        self._probe(self.prober.start(self.blocked_on or next(on_gpu, ()), now))

    def _answer(self, probe: Probe) -> None:
        self._watch_wait(now := time.monotonic())
        if self.prober.proves_drift(probe, now):
            self._stop_waiting()
        else:
            self._probe(self.prober.pass_on(probe, now))

    def _stop_waiting(self) -> None:
        """The ranks are out of step: this one's running and later collectives raise."""
        if not self.out_of_step:
            self.out_of_step = True
            # All must know the reason before they find a connection closed.
            self._send(self._others(), self._state()._replace(trouble=OUT_OF_STEP))
            for wake in self.wakers:
                wake()

    def _receive(self) -> None:
        with suppress(OSError):  # It ends when nothing is left to read.
            while True:
                data = self.socket.recv(2**16)
                if data.startswith(self.password):
                    self._take(*json.loads(data.removeprefix(self.password)))

    def _take(self, peer: int, state: list[Any] | None, probe: list[Any] | None) -> None:
        if probe:
            origin, sent, awaited, (route, *figures) = probe
            self._answer(Probe(origin, sent, awaited, LedgerEntry(tuple(route), *figures)))
        elif state:
            self.answers[peer] = Status(*state)
            if self.answers[peer].trouble == OUT_OF_STEP:
                self._stop_waiting()
        else:
            self._send([peer], self._state())

    def _serve(self) -> None:
        if self.device.type == "cuda":  # Or asking about a collective would open GPU 0.
            torch.cuda.set_device(self.device)
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        while self.thread:
            ready = _readable([self.socket, self.signals])
            self._receive()
            now, running = time.monotonic(), self._running()
            self._watch_wait(now)
            ctrl_c = self.signals in ready and signal.SIGINT in self.signals.recv(4096)
            self._interrupt(ctrl_c, self.awaited or (running[0].peers if running else ()), now)
            for step in running:
                self._keep_time(step, now)
            if launched and os.getppid() != self.parent:
                self._abort(ParallelError(f"Rank {self.rank} ends, since its launcher has died."))

    def _interrupt(self, ctrl_c: bool, wait: Sequence[int], now: float) -> None:
        """End the process if Ctrl-C has come during a wait that is still going on."""
        if ctrl_c and wait and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self.interrupted = self.interrupted or (wait, now)
        if self.interrupted and self.interrupted[0] is not wait:
            self.interrupted = None
        if self.interrupted and now - self.interrupted[1] > _GRACE:
            self._abort(self.failure("was interrupted", wait), 128 + signal.SIGINT)

    def _keep_time(self, step: Queued, now: float) -> None:
        deserted = any(map(self._has_left, step.peers))
        if deserted or self.out_of_step:
            step.deadline = min(step.deadline, now + (_GRACE if self.out_of_step else _LAST_CHANCE))
        if now > step.deadline and not self.last:
            self._abort(self.failure(LOST if deserted else self.timed_out, step.peers))

    def _abort(self, error: ParallelError, status: int = 1) -> NoReturn:
        """End the process, whose main thread is out of an exception's reach."""
        try:
            if self.last:
                self._send(self._others(), self.last)
            os.write(2, f"mstorch.ParallelError: {error}\n".encode())
        finally:
            os._exit(status)


def _readable(ends: list[socket.socket]) -> list[socket.socket]:
    with selectors.DefaultSelector() as selector:
        for end in ends:
            selector.register(end, selectors.EVENT_READ, end)
        return [key.data for key, _ in selector.select(_TICK)]


def _swap_wakeup(expected: int, wanted: int) -> None:
    """Change the descriptor that signals are written to, unless someone else has set it."""
    if threading.current_thread() is threading.main_thread():
        found = signal.set_wakeup_fd(wanted, warn_on_full_buffer=False)
        if found != expected:
            signal.set_wakeup_fd(found)


def _own_host() -> str:
    """This host's address on the way to the rendezvous. Connecting by UDP sends nothing."""
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master, int(os.environ.get("MASTER_PORT") or 1)))
        if not (host := probe.getsockname()[0]).startswith("127."):
            return host
    return master
