"""``python -m devctx``: report on the devices, check the promises, or run or watch a program."""

from __future__ import annotations

import argparse
import atexit
import json
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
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
_parser = argparse.ArgumentParser(prog="python -m devctx", usage=_USAGE)
_parser.add_argument("--json", action="store_true", help="print JSON, and not tables")


def main() -> None:
    command, *words = sys.argv[1:] or [""]
    # All that follows a program is its own, so argparse must not see it.
    if words[:1] in (["-h"], ["--help"]):
        _parser.print_help()
    elif command == "run":
        # The device is never unset, so it holds for exit handlers too.
        _run(words[1:], "run needs a device, and", lambda _: set_device(words[0]))
    elif command == "watch":
        _watch(words)
    elif command == "check":
        from .testing import check

        as_json, found = _parser.parse_args(words).json, check.run()
        print(json.dumps(found, indent=2) if as_json else check.as_text(found))
        sys.exit(0 if found["ok"] else 1)
    else:
        from . import info
        from ._base.registry import registry

        registry.gpu.try_the_driver()  # This process will never fork, so it may as well.
        print(json.dumps(info(), indent=2) if _parser.parse_args().json else info())


def _watch(words: list[str]) -> None:
    """Take the ``--only`` options, and run the rest under a watch that lasts until the exit."""
    from ._tools.watch import Watch

    only = []
    while words and words[0].partition("=")[0] == "--only":
        _, equals, name = words.pop(0).partition("=")
        only.append(words.pop(0) if words and not equals else name)
    seen: Any = None

    def report(text: str) -> None:
        rank = f"rank {os.environ['RANK']}, " if "RANK" in os.environ else ""
        sys.stderr.write(f"devctx ({rank}process {os.getpid()}): {text}\n")

    def start(package: str) -> None:
        nonlocal seen
        seen = Watch(only or None, report, [package, "__main__"]).__enter__()
        atexit.register(seen.__exit__, SystemExit)  # So the program's threads are seen too.

    try:
        _run(words, "watch needs", start)
    except SystemExit as end:
        if end.code:
            raise
    # The program may have caught the error, as libraries do when they probe for GPUs.
    if seen._strays:
        sys.exit(f"devctx: --only does not allow a context on {', '.join(sorted(seen._strays))}")


def _run(words: list[str], needs: str, prepare: Callable[[str], object]) -> None:
    """Run a script or a module as Python would, once ``prepare`` has been told its package."""
    as_module = words[:1] == ["-m"]
    sys.argv = words[1:] if as_module else words
    if not sys.argv:
        _parser.error(f"{needs} a script or -m module")
    program = sys.argv[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if as_module else str(Path(program).resolve().parent)
    try:
        prepare(program.partition(".")[0] if as_module else "__main__")
    except DevctxError as error:
        _parser.exit(2, f"devctx: {error}\n")
    # A __main__ of its own, for good: threads and exit handlers may still pickle from it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    code = _load_module(program, main) if as_module else _load_script(program, main)
    if not code:
        _parser.exit(2, f"devctx: there is no {'module' if as_module else 'file'} {program!r}\n")
    exec(code, vars(main))


def _load_script(path: str, main: ModuleType) -> CodeType | None:
    main.__file__ = os.path.abspath(path)
    if not os.path.isfile(path):
        return None
    return compile(Path(path).read_bytes(), main.__file__, "exec", dont_inherit=True)


def _load_module(name: str, main: ModuleType) -> Any:
    """The code that ``python -m name`` runs, with ``main`` set up for it.

    ``runpy.run_module`` will not do, since it takes its ``__main__`` away again on return.
    """
    try:
        spec: Any = not name.startswith(".") and find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # A package lacks something of its own.
            raise
        return None
    if not spec:
        return None
    if spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__", main)
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__ = sys.argv[0] = spec.origin
    return spec.loader.get_code(name)


if __name__ == "__main__":
    main()
