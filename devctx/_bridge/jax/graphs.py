"""The callee's graphs for a call that JAX differentiates, and the tickets that stand for them.

A program holds only arrays, so a *ticket* goes from the forward pass to its derivatives. XLA never
says that it is done with one. So a call keeps as many graphs as one run of its program makes, and
the ticket also has the callee's random state, from which `reruns` can make its graph again.
"""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import numpy

from ..interface import Spec
from ..ops import Graph

#: It has the `Graphs.label`, the graph's number, the length of the random state, and that state.
#: The largest is Paddle's, of 13 KB.
TICKET = Spec((4096,), "int32")
#: In place of a graph's number, when the examples of one vectorised call have several.
MIXED = -1
_numbers = itertools.count()
#: For each bridge, the calls that may have graphs, each with the program in which it made them.
_holders: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()


def _new_number() -> int:
    """Return a positive 32-bit number. All calls share the count, so that no two agree."""
    return next(_numbers) % (2**31 - 1) + 1


class Graphs:
    """Those of one call's latest run, in which a loop or a ``vmap`` makes many."""

    def __init__(self) -> None:
        #: Tells its tickets from other calls', and from zeros.
        self.label = _new_number()
        #: Every position that has been differentiated, at any order.
        self.wanted: set[int] = set()
        #: By their numbers, the oldest first.
        self.kept: OrderedDict[int, Graph] = OrderedDict()

    def make_room(self, room: float) -> None:
        """Drop the oldest, so that one more makes at most so many."""
        while len(self.kept) >= room:
            with suppress(KeyError):  # Another thread has taken the last.
                self.kept.popitem(last=False)

    def enter(self, bridge: object, program: object) -> None:
        """Drop the bridge's graphs from other programs, such as those for other shapes."""
        holders = _holders.setdefault(bridge, weakref.WeakKeyDictionary())
        if holders.get(self) is not program:
            holders[self] = program
            for other, its_program in list(holders.items()):
                if its_program is not program:
                    other.kept.clear()
                    holders.pop(other, None)

    def keep(self, graph: Graph | None, state: bytes) -> Any:
        """Return the ticket. If the state has no room there, a second run has to do without."""
        ticket = numpy.zeros(*TICKET)
        room = ticket[3:].view("uint8")
        if len(state) > len(room):
            state = b""
        number = _new_number()
        ticket[:3] = self.label, number, len(state)
        room[: len(state)] = numpy.frombuffer(state, "uint8")
        if graph:
            self.kept[number] = graph
        return ticket

    def find(self, ticket: Any) -> Graph | None:
        return self.kept.get(int(ticket[1]))


def state_in(ticket: Any) -> bytes:
    return bytes(ticket[3:].tobytes()[: ticket[2]])
