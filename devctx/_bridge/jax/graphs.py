"""The records of one call in a JAX program. They are no arrays, so they stay here."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable

from ..._adapters.jax import default_device
from ..interface import Call, Record, Spec

#: The most records that one place in a compiled program keeps, for each example of a batch.
MAX_RECORDS = 1024
#: The most checksums that it keeps, of records for which there was no room.
_MAX_CHECKSUMS = 2**20
_lock = threading.RLock()
_numbers = itertools.count()


def _new_number() -> int:
    """Return a positive 32-bit number. All sites share the count, so that no two agree."""
    return next(_numbers) % (2**31 - 1) + 1


class Site:
    """One call in a program, with the records of its runs.

    In eager code they live as long as this does. A compiled program does not say when it is done
    with one, so it is dropped once it has been used and the program has run on.
    """

    #: Those that may still have records which compiled code has used.
    recent: deque[Site] = deque()

    def __init__(self, call: Call) -> None:
        self.call, self.batch = call, 1
        #: Tells its tickets from other sites', and from zeros. A `mapped` site has its example's.
        self.label = _new_number()
        self.records: dict[int, Record] = {}
        #: The numbers of those that have been used, the oldest first, and how many of them stay.
        self.used: dict[int, None] = {}
        self.spare = 0
        #: On a GPU, a checksum has the host wait. So it is put off until a record that is still
        #: needed has to go. These are the functions that work one out, and their results.
        self.put_off: dict[int, Callable[[], int]] = {}
        self.checksums: OrderedDict[int, int] = OrderedDict()
        #: Every position that has been differentiated, at any order.
        self.wanted: set[int] = set()
        #: Whether JAX has been through a backward pass that needed nothing of it, or something.
        self.was_passed_over = self.is_needed = False
        #: By mask and size, the sites that are `mapped` from it. Those have it as their example.
        self.wholes: dict[tuple[tuple[bool, ...], int], Site] = {}
        self.example: tuple[Site, tuple[bool, ...]] | None = None
        self.specs: list[Spec] | None = None
        #: Among JAX's virtual CPUs, the one of the block in which the call was traced.
        self.cpu = default_device.cpu()

    def mapped(self, mask: tuple[bool, ...], size: int) -> Site:
        """The same place in the program, when it makes one call for a whole batch."""
        if (mask, size) not in self.wholes:
            self.wholes[mask, size] = whole = Site(self.call.mapped(mask))
            whole.cpu, whole.label, whole.example = self.cpu, self.label, (self, mask)
        return self.wholes[mask, size]

    def keep(
        self, record: Record | None, compiled: bool, checksum: Callable[[], int] | None = None
    ) -> int:
        """Store a record, and return its number for the ticket. Without one, that is 0."""
        if record is None:
            return 0
        with _lock:
            if compiled:
                self._make_room()
            number = _new_number()
            self.records[number] = record
            if checksum:
                self.put_off[number] = checksum
        return number

    def take(self, number: int) -> Record | None:
        """A record, if it is still there. It counts as used from now on."""
        with _lock:
            if number in self.records:
                self.used[number] = None
                if self not in self.recent:
                    self.recent.append(self)
            return self.records.get(number)

    def _make_room(self) -> None:
        """Drop the records that have been used, and then the oldest if there are too many."""
        self._drop_used(self.spare * self.batch)
        while len(self.recent) > 8:
            self.recent.popleft()._drop_used(0)
        is_metric = self.was_passed_over and not self.is_needed
        limit = MAX_RECORDS * self.batch
        if is_metric:  # No backward pass will come for its records.
            limit = 1
        while len(self.records) >= limit:
            oldest = next(iter(self.records))
            del self.records[oldest]
            if (checksum := self.put_off.pop(oldest, None)) and not is_metric:
                self.checksums[oldest] = checksum()
            if len(self.checksums) > _MAX_CHECKSUMS:
                self.checksums.popitem(last=False)

    def _drop_used(self, spare: int) -> None:
        """Drop the records that a backward pass has used, but for the latest few."""
        for number in [*self.used][: max(len(self.used) - spare, 0)]:
            del self.used[number]
            self.records.pop(number, None)
            self.put_off.pop(number, None)
