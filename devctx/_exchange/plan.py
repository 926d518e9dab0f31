"""What `to` does with one set of options, and all that it has worked out for them."""

from __future__ import annotations

from typing import Any

from .._catalog.registry import registry
from .._containers import leaves as foreign
from .._containers.kinds import ATOMS, branch_of
from .._containers.walk import Walk
from .._errors import ExchangeError, shorten
from ..plugin import CPU, Framework, Location, Shortcut
from . import cast as casts
from . import fast as quick
from . import transfer as routes
from .foreign_targets import Consumer
from .transfer import Options


class Conversion:
    """For each type of array it has a route to try first. If that declines, `run` goes on."""

    __slots__ = ("casting", "has_routes", "lending", "located", "options", "routes")

    def __init__(self, options: Options) -> None:
        self.options = options
        self.casting = dict(options.casts), options._replace(casts=())
        self.has_routes = not (options.casts or isinstance(options.target, Consumer))
        self.routes: dict[type, Shortcut] = {}
        #: The types whose route begins by asking where the array is.
        self.located: set[type] = set()
        self.lending: dict[Framework, Shortcut] = {}

    def route(self, cls: type) -> Shortcut:
        if cls in self.routes:
            return self.routes[cls]
        if len(self.routes) > 256:  # Some programs make types without end.
            self.routes.clear()
            self.located.clear()
        options, route = self.options, quick.decline
        if self.has_routes and (source := registry.owner(cls)):
            if options.where or options.copy:
                route = quick.from_anywhere(source, options)
                self.located.add(cls)
            else:
                route = quick.in_place(source, options)
        self.routes[cls] = route
        return route

    def run(self, x: Any) -> Any:
        if source := registry.owner(type(x)):
            return self.array(x, source)
        if branch := branch_of(x):
            return _Converting(self).run(x, branch)
        if source := foreign.source_of(x):
            return self.foreign(x, source)
        return self.host_data(x)

    def array(self, x: Any, source: Framework) -> Any:
        if source is foreign.FOREIGN:
            if (described := foreign.as_producer(x)) is not x:
                result = self.array(described, source)
                return x if result is described else result
        elif self.has_routes and (result := self._second_route(x, source)(x)) is not None:
            return result
        if isinstance(consumer := self.options.target, Consumer):
            return consumer.take(x, source, self.options, move)
        if self.options.casts:
            return casts.convert(x, source, *self.casting, move)
        return routes.convert(x, source, self.options)

    def _second_route(self, x: Any, source: Framework) -> Shortcut:
        target = self.options.target or source
        if type(x) not in self.located and source.locate(x).kind not in target.kinds:
            self.located.add(type(x))  # More of its kind will follow, so it becomes the first.
            route = self.routes[type(x)] = quick.from_anywhere(source, self.options)
            return route
        if source not in self.lending:
            self.lending[source] = quick.lending(source, self.options)
        return self.lending[source]

    def foreign(self, x: Any, source: Framework) -> Any:
        try:
            return self.array(x, source)
        except ExchangeError as error:
            # DLPack has no form for some columns, such as Arrow's booleans.
            if error.__cause__ is None or not hasattr(x, "__array__"):
                raise
            if source.locate(x) != CPU:
                raise
        return self.host_data(x)

    def host_data(self, x: Any) -> Any:
        if foreign.is_sparse(x):
            raise ExchangeError(f"this {type(x).__name__} is sparse; call toarray() first.")
        if (type(x) in ATOMS and type(x) is not bytes) or not foreign.offers_host_data(x):
            raise TypeError(
                "to() takes an array, an object with an array protocol such as __dlpack__, or a "
                f"container of them, not {shorten(x)}. devctx.register_container adds a container."
            )
        if self.options == Options():
            return x
        host = foreign.host_framework()
        return self.array(host.view_of(x, copy=self.options.copy and None), host)


class _Converting(Walk):
    """The walk of one container that `to` was given."""

    def __init__(self, conversion: Conversion) -> None:
        super().__init__(conversion.routes)
        self.conversion = conversion

    def learn(self, cls: type) -> Shortcut:
        return self.conversion.route(cls)

    def array(self, x: Any, source: Framework) -> Any:
        return self.conversion.array(x, source)

    def index(self, x: Any, source: Framework, whose: str, place: Location | None) -> Any:
        """An index that a container keeps for its own framework's use is never cast."""
        options = self.conversion.options
        if (options.target or source).name == whose:
            options = options._replace(casts=(), where=place or options.where)
        return move(x, options)


conversions: dict[Options, Conversion] = registry.new_cache()


def conversion_for(options: Options) -> Conversion:
    if (found := conversions.get(options)) is None:
        found = conversions[options] = Conversion(options)
    return found


def move(x: Any, options: Options) -> Any:
    """`to`, for options that have been checked."""
    conversion = conversion_for(options)
    result = conversion.route(type(x))(x)
    return conversion.run(x) if result is None else result
