"""Ways to fill containers. Under MindSpore, this prints samples/container_names.json."""

import json
from collections import OrderedDict


def cases(nn):
    def one():
        return nn.Dense(2, 2, has_bias=False)

    def two():
        return nn.SequentialCell([one(), one()])

    def append(make):
        return lambda cells: [cells.append(make()) for _ in range(3)]

    def nested(cells):
        for _ in range(2):
            inner = nn.CellList()
            cells.append(inner)
            append(one)(inner)

    def replace(cells):
        append(one)(cells)
        cells[1] = one()

    def delete(cells):
        append(one)(cells)
        del cells[0]

    def insert(cells):
        append(one)(cells)
        cells.insert(1, one())

    def late(cells):
        cells.append(nn.ReLU())
        cells.append(one())

    either = {"append": append(one), "blocks": append(two), "replace": replace, "late": late}
    either["delete"] = delete
    listed = {"nested": nested, "insert": insert, "extend": lambda c: c.extend([two(), two()])}
    keyed = {"update": lambda cells: cells.update(OrderedDict(b=one(), c=one()))}
    kinds = {
        "list": (nn.CellList, lambda: [one()], either | listed),
        "bare": (lambda *a: nn.CellList(*a, auto_prefix=False), list, {"append": append(one)}),
        "sequence": (nn.SequentialCell, lambda: [one()], either),
        "dict": (nn.CellDict, lambda: {"a": one()}, keyed),
    }
    for kind, (container, start, changes) in kinds.items():
        for name, change in changes.items():
            for when in ("before", "empty", "started", "wrapped"):
                net, cells = nn.Cell(), container(*[start()] * (when == "started"))
                if when == "before":
                    change(cells)
                net.layers = cells
                if when != "before":
                    change(cells)
                net = nn.SequentialCell([net]) if when == "wrapped" else net
                yield f"{kind} {name} {when}", [p.name for p in net.get_parameters()]


if __name__ == "__main__":
    from mindspore import nn

    print("{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in cases(nn)) + "\n}")
