"""``python -m devctx``: report on the devices, check the promises, or run or watch a program."""

from __future__ import annotations

import argparse
import atexit
import json
import os
import sys
import threading
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from . import DevctxError, set_device

_USAGE = """%(prog)s [--json]
       %(prog)s check [--json]
       %(prog)s run DEVICE (script.py | -m module) [ARGS ...]
       %(prog)s watch [--only DEVICE] (script.py | -m module) [ARGS ...]

With no command, it lists devices, frameworks and contexts.

commands:
  check   try devctx's promises on this machine's GPUs and frameworks
  run     run a program on a device
  watch   run a program, and report the line that creates each context; with --only, which may
          be repeated, a context on any other device is an error"""
_parser = argparse.ArgumentParser(prog="python -m devctx", usage=_USAGE, allow_abbrev=False)


def main() -> None:
    command, *words = sys.argv[1:] or [""]
    if command in ("run", "watch"):
        return _launch(command, words)
    _parser.add_argument("--json", action="store_true", help="print JSON, and not tables")
    if command == "check":
        from .testing import check

        as_json, found = _parser.parse_args(words).json, check.run()
        print(json.dumps(found, indent=2) if as_json else check.as_text(found))
        sys.exit(0 if found["ok"] else 1)
    from . import info
    from ._base.registry import registry

    registry.gpu.try_the_driver()  # This process will never fork, so it may as well.
    print(json.dumps(info(), indent=2) if _parser.parse_args().json else info())


def _launch(command: str, words: list[str]) -> None:
    """Run a program on a device or under a watch, which lasts for its threads and exit handlers."""
    from ._tools.watch import Watch

    if command == "run":  # As an option's value, the device may be followed by -m.
        _parser.add_argument("--device", nargs="?", help=argparse.SUPPRESS)
        words = ["--device", *words]
    else:
        _parser.add_argument("--only", action="append")
    _parser.add_argument("-m", action="store_true")
    _parser.add_argument("program", nargs=argparse.REMAINDER)
    options = _parser.parse_args(words)
    if not options.program:
        _parser.error(f"{command} needs a script or -m module")
    sys.argv = options.program
    program = sys.argv[0]
    strays: set[Any] = set()
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if options.m else str(Path(program).resolve().parent)
    try:
        if command == "run":
            set_device(options.device)
        else:
            seen = Watch(options.only, _report, [program.partition(".")[0], "__main__"])
            atexit.register(seen.__enter__().__exit__, SystemExit)
            strays = seen._strays
    except DevctxError as error:
        _parser.exit(2, f"devctx: {error}\n")
    code = _load_module(program) if options.m else _load_script(program)
    try:
        exec(code, vars(sys.modules["__main__"]))
    except SystemExit as end:
        if end.code:
            raise
    threading._shutdown()  # type: ignore[attr-defined]  # It waits for threads, as the exit would.
    # The program may have caught the error, as libraries do when they probe for GPUs.
    if strays:
        sys.exit(f"devctx: --only does not allow a context on {', '.join(sorted(strays))}")


def _report(text: str) -> None:
    rank = f"rank {os.environ['RANK']}, " if "RANK" in os.environ else ""
    sys.stderr.write(f"devctx ({rank}process {os.getpid()}): {text}\n")


def _load_script(path: str) -> Any:
    """Make the ``__main__`` that ``python path`` would, and return its code.

    runpy will not do. It takes its ``__main__`` away again on return, when threads and exit
    handlers may still pickle from it.
    """
    if not os.path.isfile(path):
        _parser.exit(2, f"devctx: there is no file {path!r}\n")
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(path)
    return compile(Path(path).read_bytes(), main.__file__, "exec", dont_inherit=True)


def _load_module(name: str) -> Any:
    """As `_load_script`, for ``python -m name``."""
    try:
        spec: Any = find_spec(name)
        if not spec:
            raise ImportError("it is not on the path")
    except ImportError as error:
        _parser.exit(2, f"devctx: there is no module {name!r}: {error}\n")
    if spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__")
    main = sys.modules["__main__"] = module_from_spec(spec)
    main.__name__, sys.argv[0] = "__main__", spec.origin
    return spec.loader.get_code(name)


if __name__ == "__main__":
    main()
