"""The way from a bridge's caller to its callee, and back.

A bridge owns what it keeps and what it gives. So outputs and cotangents are copied, and so are
the inputs that a graph may read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._base.buffer import dtype_name
from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.locations import CPU, GPU, Location
from .._base.registry import registry
from .._blocks.device import device_at, device_guard
from .._blocks.sharing import stream
from .._blocks.stack import local
from .._exchange.options import Options
from .._exchange.places import host_framework
from .._exchange.transfer import converting
from .autodiffs import autodiff_of

T = TypeVar("T")
Carrier = Callable[[Any], Any]
#: Pairs of an integer dtype and the one that replaces it.
Widths = tuple[tuple[str, str], ...]


class Crossing:
    """All that follows from the two frameworks and their devices, worked out once.

    Args:
        relay: The framework as whose arrays compiled code hands the caller's over, if any. They
            last only until the pass returns, and the compiled code copies the results.
        origin: Where the arrays are.
        site: Where the callee runs.
    """

    def __init__(
        self,
        caller: Framework,
        relay: Framework | None,
        callee: Framework,
        origin: Location,
        site: Location,
        widths: tuple[Widths, Widths],
    ) -> None:
        self.caller, self.relay, self.callee = caller, relay, callee
        self.origin, self.site = origin, site
        self.widths_here, there = widths
        self.guard = device_guard(device_at(site), frameworks=[callee.name])
        #: Outside all blocks, one on the CPU changes nothing for a callee with no default device.
        self.idle = site == CPU and type(callee).guard is Framework.guard
        where = site if relay else None
        #: What these give is read-only by a promise, so only devctx may hold it unprotected.
        self.lend = carrier(Options(callee, where, readonly=True), there, callee)
        self.lend_copy = carrier(Options(callee, where, True, readonly=True), there, callee)
        if relay:  # The function may keep an input.
            self.lend = self.lend_copy
        self.give_back = self.carrier_to(origin)
        #: The same without a copy, for an array that nobody else has.
        self.hand_back = carrier(Options(caller))

    def lend_protected(self, x: Any) -> Any:
        """As `lend`, but read-only where the callee's framework has such views."""
        x = self.lend(self.caller.detach(x))
        return self.callee._protect(x) if self.callee.keeps_readonly else x

    def carrier_to(self, where: Location) -> Carrier:
        """An immutable callee's arrays are copied anyway, for whoever could write to them."""
        if self.relay:
            options = Options(self.relay, where, readonly=True)
        else:
            options = Options(self.caller, where, None if self.callee.immutable else True)
        return carrier(options, self.widths_here, self.caller)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call in the callee's block. Its work joins any graph that the caller is capturing."""
        if self.idle and not local.stack.blocks:
            return function(*args)
        captured = None
        if self.origin.kind == GPU and self.origin == self.site:
            holder = self.relay or self.caller
            captured = registry.gpu.capturing(self.origin.index).get(holder.name)
        with self.guard:
            if not captured:
                return function(*args)
            with stream(captured):
                return function(*args)


crossing = registry.cached(Crossing)


def widths_between(caller: Framework, callee: Framework) -> tuple[Widths, Widths]:
    """Return the casts for the caller and for the callee. JAX's x64 can change them at any time.

    A caller without 64-bit integers means those, which torch and Paddle need as indices.
    """
    here, there = tuple(caller.narrowed().items()), tuple(callee.narrowed().items())
    if here and not there and autodiff_of(callee):
        return here, (("int32", "int64"),)
    return here, there


@registry.cached
def carrier(options: Options, widths: Widths = (), end: Framework | None = None) -> Carrier:
    """`to`, but outside autograd, and with integers cast to the width that ``end`` wants."""
    options = options._replace(detach=True)
    plain = converting(options)
    if not (widths and end):
        return plain
    casting, narrowed = converting(options._replace(casts=widths)), dict(widths)

    def carry(x: Any) -> Any:
        dtype = dtype_name(getattr(x, "dtype", None))
        if dtype not in narrowed:
            return plain(x)
        try:
            return casting(x)
        except ExchangeError as error:
            error.args = (f"{error} To keep {dtype}, {end.why_narrowed()}.",)
            raise

    return carry


def on_host(array: Any) -> Any:
    """Return any framework's array as NumPy's, to look at. On a GPU, the host waits for it."""
    return carrier(Options(host_framework(), CPU, readonly=True, borrows=True))(array)
