"""One device string for PyTorch, CuPy, NumPy, JAX and Paddle.

Importing devctx imports no framework, starts no driver, and loads its own modules on first use.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # without the cost of importing typing
if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:

    def __getattr__(name):
        from importlib import import_module

        if name == "__all__" or not name.startswith("_"):
            api = import_module("._api", __name__)
            globals().update({each: getattr(api, each) for each in (*api.__all__, "__all__")})
            globals().pop("__getattr__", None)  # while there is one, every look-up is slower
        if name in globals():
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__import__(__name__).__all__, "__version__"]
