"""What a default job takes from its host, and what its spawned workers may not."""

import multiprocessing
import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import pytest

import mstorch as ms


def listening(pid):
    """The addresses at which a process takes TCP connections or UDP datagrams."""
    links = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            links.add(os.readlink(path))
    for table in Path("/proc/net").glob("[tu][cd]p*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] in ("0A", "07") and f"socket:[{row[9]}]" in links:
                words = bytes.fromhex(row[1].partition(":")[0])
                host = [
                    socket.ntohl(int.from_bytes(words[i : i + 4], "big"))
                    for i in range(0, len(words), 4)
                ]
                yield ip_address(b"".join(word.to_bytes(4, "big") for word in host))


def join_as_worker():
    with pytest.raises(ms.ParallelError, match="worker process"):
        ms.communication.init()


if __name__ == "__main__":
    ms.communication.init()
    for process in (os.getpid(), os.getppid()):
        addresses = [getattr(a, "ipv4_mapped", None) or a for a in listening(process)]
        assert addresses and all(address.is_loopback for address in addresses), addresses
    if ms.communication.get_rank() == 1:
        (worker := multiprocessing.get_context("spawn").Process(target=join_as_worker)).start()
        worker.join()
        assert worker.exitcode == 0
    assert ms.ops.AllReduce()(ms.Tensor(1.0)) == 2
