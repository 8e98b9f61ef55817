"""A connection between two processes of one host: shared memory for data, a socket for notes.

The sender copies a chunk into a free slot and sends a note; the receiver uses the chunk and, in a
later note, frees the slot. Since every access is separated from the peer's by a system call, the
order is right on any CPU. A waiting rank sleeps on the socket, and sees its end if the peer dies.
Neither the memory nor the socket has a file, so nothing can be left behind.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

from .transport import CHANNELS, T, Transport

SLOTS = 4  # chunks that may be under way in one direction of one channel

_HOST_BYTES = 48 * 2**20
_LARGEST_SLOT, _SMALLEST_SLOT = 2**20, 2**14
_NOTE = struct.Struct("ii")  # the channel, and a chunk's stamp or _FREED
_FREED = -1


def slot_bytes(ranks: int) -> int:
    """The size that keeps the two busy channels of all pairs within a host's budget."""
    share = _HOST_BYTES // (max(1, ranks * (ranks - 1)) * 2 * SLOTS)
    return min(max(share - share % mmap.PAGESIZE, _SMALLEST_SLOT), _LARGEST_SLOT)


class Lane:
    """One channel of a link. Its slots are used in turn, so a note need not say which."""

    def __init__(self, link: Link, channel: int, outgoing: int, incoming: int) -> None:
        self.link, self.channel = link, channel
        self.outgoing, self.incoming = outgoing, incoming  # where their slots begin
        self.free, self.sent, self.taken = SLOTS, 0, 0
        self.stamps: deque[int] = deque()  # of the chunks that have arrived
        self.sends: deque[object] = deque()  # transfers, which take the lane in turn
        self.receives: deque[object] = deque()

    def put(self, address: int, size: int, stamp: int) -> None:
        link = self.link
        slot = self.outgoing + self.sent % SLOTS * link.slot
        ctypes.memmove(link.address + slot, address, size)
        self.free, self.sent = self.free - 1, self.sent + 1
        link.notes += _NOTE.pack(self.channel, stamp)

    @property
    def offset(self) -> int:
        """Where the oldest chunk that has arrived lies in the link's memory."""
        return self.incoming + self.taken % SLOTS * self.link.slot

    def release(self) -> None:
        self.stamps.popleft()
        self.taken += 1
        self.link.notes += _NOTE.pack(self.channel, _FREED)


class Link:
    def __init__(self, rank: int, peer: int, end: socket.socket, memory: int) -> None:
        self.peer, self.socket, self.closed = peer, end, False
        end.setblocking(True)  # The few notes that can be under way never fill it.
        self.memory = mmap.mmap(memory, 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.slot = len(self.memory) // (2 * len(CHANNELS) * SLOTS)
        self.notes = b""
        ring, side = SLOTS * self.slot, int(rank < peer)
        self.lanes = [
            Lane(self, channel, (2 * channel + side) * ring, (2 * channel + 1 - side) * ring)
            for channel in CHANNELS
        ]

    def flush(self, urgent: bool = True) -> None:
        """Send the notes. If they only free a few slots, they can wait for the next chunk."""
        if not urgent and len(self.notes) < _NOTE.size * SLOTS // 2:
            return
        notes, self.notes = self.notes, b""
        with suppress(ConnectionError):  # A peer may leave as soon as it needs nothing more.
            self.socket.send(notes, socket.MSG_NOSIGNAL)

    def read(self) -> None:
        """Take in the notes that have come. There must be some, or the end of the socket."""
        try:
            notes = self.socket.recv(4096)
        except ConnectionError:
            notes = b""
        self.closed = not notes
        for channel, stamp in _NOTE.iter_unpack(notes):
            if stamp == _FREED:
                self.lanes[channel].free += 1
            else:
                self.lanes[channel].stamps.append(stamp)


def new_memory(ranks: int) -> int:
    """The descriptor of a link's memory. Pages are allotted when they are first written."""
    memory = os.memfd_create("mstorch")
    os.fchmod(memory, 0o600)
    os.ftruncate(memory, 2 * len(CHANNELS) * SLOTS * slot_bytes(ranks))
    return memory


def _host() -> tuple[str, int, int]:
    """What two processes have in common if they can reach each other's sockets."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        raise OSError("it needs Linux's memfd_create")
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read(), os.stat("/proc/self/ns/net").st_ino, os.getuid()


def _is_ours(end: socket.socket) -> bool:
    credentials = end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.getuid()


def link_host(network: Transport) -> dict[int, Link]:
    """Link this rank to the others of its host. If any rank cannot, all raise OSError."""
    rank = network.rank
    links: dict[int, Link] = {}

    def together(step: Callable[[], T]) -> list[T]:
        results, failure = [], ""
        try:
            results.append(step())
        except OSError as error:
            failure = f"on rank {rank}, {error}"
        answers = network.all_gather_object((results, failure))
        if failures := [text for _, text in answers if text]:
            raise OSError(failures[0])
        return [found[0] for found, _ in answers]

    def listen() -> tuple[object, str]:
        host, name = _host(), f"\0mstorch-{secrets.token_hex(16)}"
        door.append(cleanup.enter_context(socket.socket(socket.AF_UNIX)))
        door[0].bind(name)
        door[0].listen(network.world)
        door[0].setblocking(False)
        return host, name

    def call() -> None:
        for peer in near[: near.index(rank)]:
            end, memory = socket.socket(socket.AF_UNIX), new_memory(len(near))
            cleanup.callback(os.close, memory)
            end.connect(doors[peer][1])
            socket.send_fds(end, [str(rank).encode()], [memory])
            links[peer] = Link(rank, peer, end, memory)

    def answer() -> None:
        while len(links) < len(near) - 1:  # Every call is waiting by now.
            end, _ = door[0].accept()
            if _is_ours(end):
                peer, memories, *_ = socket.recv_fds(end, 16, 1)
                if not memories:
                    raise OSError("too many files are open")
                cleanup.callback(os.close, memories[0])
                links[int(peer)] = Link(rank, int(peer), end, memories[0])

    door: list[socket.socket] = []
    with ExitStack() as cleanup:
        doors = together(listen)
        near = [peer for peer, (host, _) in enumerate(doors) if host == doors[rank][0]]
        together(call)
        together(answer)
    return links
