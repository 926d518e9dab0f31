"""What a framework may offer beyond the least. Each group has defaults that do nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .errors import shorten
from .locations import Location
from .runtime import Runtime
from .undo import Step

if TYPE_CHECKING:
    from .._bridge.interface import Autodiff
    from .settings import State
    from .sparse import SparseFormats

#: Takes an array, and returns the result, or None to decline.
Shortcut = Callable[[Any], Any]
#: The form of an unversioned DLPack capsule over host memory that is aligned, has no negative
#: strides, is outside autograd and, unless its framework is `immutable`, is writable.
CAPSULE = "<capsule>"


class DefaultDevice:
    """For a framework that has a default device, or device objects, of its own."""

    #: Whether a CPU-only build of it is often imported along the way. Such a build then warns,
    #: and does not make a device unavailable, as long as another installed framework can use it.
    incidental = False

    def guard(self, where: Location) -> Step | State | None:
        """Prepare the step that sends this thread's new arrays to ``where``.

        The step runs on every entry, must nest, and should not initialise the device. The built-in
        adapters give values for settings instead, which are quicker.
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


class RandomState(NamedTuple):
    """The state of a framework's default generators at one moment."""

    #: It is equal for equal states.
    key: bytes
    restore: Callable[[], object]


class Gradients:
    """For a framework that has autodiff or a compiler, or is called through a bridge."""

    def requires_grad(self, array: Any) -> bool:
        """Whether the array is in an autograd graph."""
        return False

    def _is_recording(self, array: Any) -> bool:
        """Whether an operation on an array that `requires_grad` would pass its gradient on."""
        return True

    def detach(self, array: Any) -> Any:
        """The same memory, outside the autograd graph."""
        return array

    def autodiff(self) -> Autodiff | None:
        """Return the framework's part in `devctx.bridge`, or None if it has no gradients."""
        return None

    def random_state(self, where: Location) -> RandomState | None:
        """That of its default generators for a device, if it has any."""
        return None

    def adopt(self, result: Any) -> Any:
        """A function's result as an array, if it is a scalar that stands for one."""
        return result

    def narrowed(self) -> Mapping[str, str]:
        """The integer dtypes that the framework, as it is set up, replaces with narrower ones."""
        return {}

    def why_narrowed(self) -> str:
        """Return a clause that says what the user can do to keep the wide dtypes."""
        return "cast them first"

    def keep_eager(self, function: Callable[..., Any]) -> None:
        """Have the framework's compiler, if it traces Python, call this without tracing it."""


class Indices(NamedTuple):
    """The children of a container that one framework needs just as they are, to read the others."""

    framework: str
    #: By position, the device that each must stay on, or None if it moves with the others.
    places: Mapping[int, Location | None]
    #: Whether the container is of no use with another framework's arrays in it.
    is_bound: bool = False


class Branch(NamedTuple):
    """One level of a container."""

    children: list[Any]
    #: Makes a new container of the same type, given other children.
    rebuild: Callable[[list[Any]], Any]
    #: What the children are called, unless they are only numbered.
    keys: Sequence[Any] | None = None
    attributes: bool = False
    indices: Indices | None = None

    @staticmethod
    def keys_of(steps: list[Any]) -> tuple[list[Any] | None, bool]:
        """``keys`` and ``attributes``, from the entries of a key path of JAX's or torch's."""
        for field in ("name", "key"):
            if steps and all(hasattr(step, field) for step in steps):
                return [getattr(step, field) for step in steps], field == "name"
        return None, False

    def step(self, position: int) -> str:
        """A child's part of a path."""
        key = self.keys[position] if self.keys else position
        return f".{key}" if self.attributes else f"[{shorten(key)}]"


class Containers:
    """For a framework that knows of containers of arrays."""

    def flatten_node(self, node: object) -> Branch | None:
        """One level of an object whose class is in the framework's registry of pytrees."""
        return None

    def _is_scalar(self, cls: type) -> bool:
        """Whether a class is one of its scalars, which are labels even if they offer DLPack."""
        return False

    def _is_label(self, array: Any) -> bool:
        """Whether one of its arrays holds text, dates or objects, and so stays in a container."""
        return False

    def is_sparse(self, x: object) -> bool:
        """Whether ``x`` is a sparse matrix of its own arrays. If any is, it has `sparse`."""
        return False

    def sparse(self) -> SparseFormats | None:
        return None

    def _moves_itself(self, node: object) -> bool:
        """Whether the framework's users would move this object by its own ``to(device)``."""
        return False

    def _watch_memory(self, arrays: list[Any]) -> Callable[[], bool]:
        """Return a function that undoes any move of these in place, and says if there was one."""
        return lambda: False

    def index_children(self, node: tuple[Any, ...]) -> Indices | None:
        """For one of its own kinds of tuple, the children that are indices."""
        return None

    def module_arrays(self, node: object) -> dict[str, Any] | None:
        """For one of its neural networks, the parameters and buffers by name."""
        return None


class Upkeep:
    """For a framework that queues work, or keeps memory, out of its runtime's sight."""

    #: Whether its arrays are computed only when their values are needed. It then has `evaluate`.
    lazy = False

    def evaluate(self, arrays: list[Any]) -> None:
        """Compute these arrays, so that `devctx.benchmark` times their work."""

    def synchronize(self, where: Location) -> None:
        """Wait for work that the framework has not yet handed to the device's runtime."""

    def empty_cache(self) -> None:
        """Give unused memory back, on initialised devices only."""

    def meter_memory(self, where: Location) -> Callable[[], int | None] | None:
        """Begin to measure a GPU's memory, without creating a context there.

        Calling the result ends that. It gives the most bytes that were held at once beyond those
        at the start, or None if some were taken and it cannot tell how many.
        """
        return None


class FastPaths:
    """For a framework that can hand plain arrays over faster than through a `Buffer`.

    A *form* is another framework's name, or `CAPSULE`. `devctx.to` goes straight from one
    framework to the other if either offers that, and otherwise by way of a capsule. A shortcut
    returns None to decline an array, which then goes the general way.
    """

    def exporter(self, form: str) -> Shortcut | None:
        """Return a shortcut from this framework's arrays to that form, over the same memory."""
        return None

    def importer(self, form: str) -> Shortcut | None:
        """Return a shortcut from that form to this framework's arrays, over the same memory."""
        return None

    def copier(self, form: str, origin: Location, where: Location) -> Shortcut | None:
        """Return a shortcut that copies the named framework's array into one of this one's.

        It gives what `copy` would. Each end is the host or the same GPU. That GPU has a context,
        but need not be current.
        """
        return None

    def _downloader(self) -> Shortcut | None:
        """Return a shortcut that copies one of its arrays on a GPU into an ordinary NumPy array.

        The GPU has a context, but need not be current.
        """
        return None
