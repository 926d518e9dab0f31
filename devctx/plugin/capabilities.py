"""What a framework may offer beyond the least. Each group has defaults that do nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .locations import Location
from .runtime import Runtime
from .undo import Step

if TYPE_CHECKING:
    from .autodiff import Autodiff

#: Takes an array and ``readonly``, and returns the shared array, or None to decline.
Shortcut = Callable[[Any, bool], Any]
#: The form of an unversioned DLPack capsule over host memory that is aligned, has no negative
#: strides, is outside autograd and, unless its framework is `immutable`, is writable.
CAPSULE = "<capsule>"


class DefaultDevice:
    """For a framework that has a default device, or device objects, of its own."""

    #: Whether a CPU-only build of it is often imported along the way. Such a build then warns,
    #: and does not make a device unavailable, as long as another installed framework can use it.
    incidental = False

    def guard(self, where: Location) -> Step | None:
        """Prepare the step that sends this thread's new arrays to ``where``.

        The step runs on every entry, must nest, and should not initialise the device.
        """
        return None

    def current(self) -> Location | None:
        """Where this thread's new arrays go, found without initialising anything."""
        return None

    def parse(self, device: object) -> Location | None:
        """The inverse of `native`, or None for an object that is not one of its devices."""
        return None

    def runtimes(self) -> Iterable[Runtime]:
        """Kinds of device that only the framework knows about."""
        return ()


class Gradients:
    """For a framework that has autodiff or a compiler, or is called through a bridge."""

    def requires_grad(self, array: Any) -> bool:
        """Whether the array is in an autograd graph."""
        return False

    def detach(self, array: Any) -> Any:
        """The same memory, outside the autograd graph."""
        return array

    def autodiff(self) -> Autodiff | None:
        """What `devctx.bridge` needs of a framework with gradients."""
        return None

    def adopt(self, result: Any) -> Any:
        """A function's result as an array, if it is a scalar that stands for one."""
        return result

    def narrowed(self) -> Mapping[str, str]:
        """The integer dtypes that the framework, as it is set up, replaces with narrower ones."""
        return {}

    def why_narrowed(self) -> str:
        """What the user can do to keep the wide dtypes, as a clause."""
        return "cast them first"

    def keep_eager(self, function: Callable[..., Any]) -> None:
        """Have the framework's compiler, if it traces Python, call this without tracing it."""


class Upkeep:
    """For a framework that queues work, or keeps memory, out of its runtime's sight."""

    def synchronize(self, where: Location) -> None:
        """Wait for work that the framework has not yet handed to the device's runtime."""

    def empty_cache(self) -> None:
        """Give unused memory back, on initialised devices only."""


class FastPaths:
    """For a framework that can hand plain arrays over faster than through a `Buffer`.

    A *form* is another framework's name, or `CAPSULE`. `devctx.to` goes straight from one
    framework to the other if either offers that, and otherwise by way of a capsule.
    """

    name: str

    def exporter(self, form: str) -> Shortcut | None:
        """What turns one of this framework's arrays into that form."""
        if form != CAPSULE:
            return self.shortcut(self.name, form)
        return lambda array, readonly: self.plain_capsule(array)

    def importer(self, form: str) -> Shortcut | None:
        """What turns that form into one of this framework's arrays."""
        if form != CAPSULE:
            return self.shortcut(form, self.name)
        if type(self).from_plain_capsule is FastPaths.from_plain_capsule:
            return None
        return lambda capsule, readonly: self.from_plain_capsule(capsule)

    # Plug-ins for devctx 0.1 override these three. Only the two defaults above call them.

    def shortcut(self, source: str, target: str) -> Shortcut | None:
        return None

    def plain_capsule(self, array: Any) -> Any:
        return None

    def from_plain_capsule(self, capsule: Any) -> Any:
        return None
