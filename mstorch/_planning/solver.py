"""Picking one option for each kind of node, as an integer program for HiGHS.

A 0/1 variable stands for each option. Between a value and each of its readers, a unit of flow
goes from the layout that the value has to the one that the reader needs, at the price of that
redistribution.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._sharding.layout import Layout
from .candidates import Candidates, Kind, Option
from .costs import Cost, Need, Prices, is_saved, result
from .graph import Node

_LIMITS = {"mip_rel_gap": 1e-6, "node_limit": 200, "time_limit": 120}
_INFEASIBLE = 2  # among scipy's statuses

Columns = dict[Any, list[int]]  # the variables whose sum says that something is the case


class GaveUpError(Exception):
    """The solver has reached a limit, with neither a plan nor a proof that there is none."""


class Solution(NamedTuple):
    value: float
    plan: dict[Kind, Option] | None  # None if it mixes options


class Program:
    gave_up = False  # whether a solve has ended at one of the solver's limits, with no answer

    def __init__(
        self, candidates: Candidates, options: Mapping[Kind, list[Option]], prices: Prices
    ) -> None:
        self.options, self.prices, self.kind_of = options, prices, candidates.kind_of
        self.seconds: list[float] = []
        self.memory: list[float] = []
        # The constraints, as a sparse matrix row by row.
        self.columns: list[int] = []
        self.factors: list[int] = []
        self.starts = [0]
        self.bounds: list[tuple[float, float]] = []
        self.picks: dict[Kind, list[int]] = {}
        for kind, choices in options.items():
            costs = (prices.work(kind.nodes[0], option.layouts) for option in choices)
            self.picks[kind] = [self._variable(cost, len(kind.nodes)) for cost in costs]
            self._row(self.picks[kind], [], 1, 1)
        self.integers = len(self.seconds)
        examples, counts = {}, Counter[Any]()
        for (node, output), readers in candidates.graph.readers().items():
            distinct = {(self.kind_of[reader], i): (reader, i) for reader, i in readers}
            origin = self.kind_of[node.origin]
            key = self.kind_of[node], origin, output, *distinct
            examples[key] = node, output, list(distinct.values())
            counts[key] += 1
        for key, (node, output, readers) in examples.items():
            self._value(node, output, readers, counts[key])

    def _variable(self, cost: Cost, times: int) -> int:
        self.seconds.append(cost.seconds * times)
        self.memory.append(cost.memory * times)
        return len(self.seconds) - 1

    def _row(self, plus: list[int], minus: list[int], low: float, high: float) -> None:
        self.columns += plus + minus
        self.factors += [1] * len(plus) + [-1] * len(minus)
        self.starts.append(len(self.columns))
        self.bounds.append((low, high))

    def _each(self, node: Node) -> Iterable[tuple[int, Option]]:
        return zip(self.picks[self.kind_of[node]], self.options[self.kind_of[node]])

    def _value(self, node: Node, output: int, readers: list[tuple[Node, int]], times: int) -> None:
        prices, saved = self.prices, is_saved(readers)
        held: Columns = defaultdict(list)
        for column, option in self._each(node):
            layout = result(option.layouts, output)
            held[layout].append(column)
            if not readers:
                self.seconds[column] += times * prices.summing(node, output, layout, layout.summed)
        deliveries: dict[tuple[Layout, Need], list[list[int]]] = defaultdict(list)
        for reader, input in readers:
            held, flows = self._flows(node, output, held, reader, input, times)
            for delivery, columns in flows.items():
                deliveries[delivery].append(columns)
        for (layout, need), takers in deliveries.items():
            cost = prices.delivery(node, output, layout, need, saved)
            if len(takers) > 1 and any(cost):  # It is made once, for all who need it.
                made = self._variable(cost, times)
                for columns in takers:
                    self._row([made], columns, 0, np.inf)
            else:
                for column in takers[0]:
                    self.seconds[column] += cost.seconds * times
                    self.memory[column] += cost.memory * times

    def _flows(
        self, node: Node, output: int, held: Columns, reader: Node, input: int, times: int
    ) -> tuple[Columns, Columns]:
        """The value's layout once this reader has summed it, and the redistributions from there."""
        wants: Columns = defaultdict(list)
        for column, (layouts, _, after) in self._each(reader):
            need = self.prices.need(reader, layouts, input)
            wants[need, layouts.stored[input], None if input else after].append(column)
        sent: Columns = defaultdict(list)
        received: Columns = defaultdict(list)
        afterwards: Columns = defaultdict(list)
        deliveries: Columns = defaultdict(list)
        for layout in held:
            for want in wants:
                need, stored, after = want
                if after is not None and after is not layout.summed:
                    continue
                total = stored if layout.partial else layout
                column = self._variable(
                    Cost(self.prices.summing(node, output, layout, total)), times
                )
                sent[layout].append(column)
                received[want].append(column)
                afterwards[total].append(column)
                deliveries[total, need].append(column)
        for layout, columns in held.items():
            self._row(columns, sent[layout], 0, 0)
        for want, columns in wants.items():
            self._row(columns, received[want], 0, 0)
        return afterwards if any(layout.partial for layout in held) else held, deliveries

    def solve(self, limit: float | None, smallest: bool, exact: bool) -> Solution | None:
        """The quickest plan within `limit` bytes, or the `smallest`; None if there is none.

        Unless `exact`, options may be mixed. That is quick, and mostly gives a plan all the same.
        """
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        entries = self.factors, self.columns, self.starts
        matrix = csr_array(entries, (len(self.bounds), len(self.seconds)))
        constraints = [LinearConstraint(matrix, *np.array(self.bounds).T)]
        if limit is not None:
            constraints.append(LinearConstraint(np.array(self.memory) / limit * 1e3, 0, 1e3))
        goal = np.array(self.memory if smallest else self.seconds)
        # The solver's tolerances are absolute, so the least conceivable total is scaled to 1000.
        least = sum(goal[picks].min() for picks in self.picks.values())
        scale = 1e3 / max(least, goal.max() * 1e-5, 1e-30)
        integers = np.arange(len(goal)) < self.integers
        answer = milp(
            goal * scale,
            constraints=constraints,
            bounds=Bounds(0, 1),
            integrality=integers & exact,
            options=dict(_LIMITS),
        )
        if (found := answer.x) is None:
            self.gave_up |= answer.status != _INFEASIBLE
            return None
        if np.abs(found - found.round())[integers].max() > 1e-5:
            return Solution(goal @ found, None)
        plan = {kind: self.options[kind][found[p].argmax()] for kind, p in self.picks.items()}
        return Solution(goal @ found, plan)


def best_of(
    programs: list[Program], limit: float | None, smallest: bool = False
) -> dict[Kind, Option] | None:
    """The best plan of any program. One whose mixed options cannot win is not solved exactly."""
    for program in programs:
        program.gave_up = False
    mixed = [(found, p) for p in programs if (found := p.solve(limit, smallest, exact=False))]
    best = Solution(np.inf, None)
    for found, program in sorted(mixed, key=lambda pair: pair[0].value):
        if found.value < best.value * (1 - _LIMITS["mip_rel_gap"]):
            exact = found if found.plan else program.solve(limit, smallest, exact=True)
            if exact and exact.plan and exact.value < best.value:
                best = exact
    if best.plan is None and any(program.gave_up for program in programs):
        raise GaveUpError(f"{_LIMITS['time_limit']} s or {_LIMITS['node_limit']} branches")
    return best.plan
