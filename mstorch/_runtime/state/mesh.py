"""The ranks that run one program together: all of the world, or a part of it."""

from __future__ import annotations

import torch

from ..._sharding.layout import Axes, members
from ..base import ParallelError, user_line
from ..comm import MAIN, Board, Group, SoloTransport, SubTransport, Transport


class Mesh:
    """Layouts, strategies and groups all count ranks within the mesh, from 0."""

    def __init__(self, transport: Transport | None = None) -> None:
        self.is_process = transport is None  # only then may it join a process group
        self.process_group: torch.distributed.ProcessGroup | None = None  # torch's world
        self.device = torch.device("cpu")
        self.job = ""  # a random name that its ranks share
        self.board: Board | None = None  # of the whole job
        self.updates = 0  # of sharded parameters, which its ranks make together
        self.connect(transport or SoloTransport())

    def connect(self, transport: Transport) -> None:
        self.transport, self.index, self.world = transport, transport.rank, transport.world
        self.groups: dict[str, Group] = {}  # those that the user has named

    def group(self, axes: Axes, channel: int = MAIN) -> Group:
        """This rank's group along `axes`, ready for use."""
        group = members(axes, self.index)
        self.transport.prepare(group, channel)
        return group

    def submesh(self, ranks: Group) -> Mesh:
        """The mesh of some ranks, this one among them. The others need not know of it."""
        if self.index not in ranks or list(ranks) != sorted({*ranks} & {*range(self.world)}):
            raise ParallelError(
                f"The sub-mesh at {user_line()} needs ascending ranks below {self.world}, with "
                f"rank {self.index} among them, not {list(ranks)}."
            )
        part = Mesh(SubTransport(self.transport, ranks))
        part.process_group, part.device, part.job = self.process_group, self.device, self.job
        return part
