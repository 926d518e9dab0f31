"""``python -m devctx``: report on the devices, check the promises, or run or watch a program."""

from __future__ import annotations

import argparse
import atexit
import json
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import CodeType, ModuleType

from . import DevctxError, set_device

_USAGE = """%(prog)s [--json]
       %(prog)s check [--json]
       %(prog)s run DEVICE (script.py | -m module) [ARGS ...]
       %(prog)s watch [--only DEVICE] (script.py | -m module) [ARGS ...]"""
_COMMANDS = """\
With no command, it lists devices, frameworks and contexts.

commands:
  check   try devctx's promises on this machine's GPUs and frameworks
  run     run a program on a device
  watch   run a program, and report the line that creates each context; with --only, which may
          be repeated, a context on any other device is an error"""


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m devctx",
        usage=_USAGE,
        description=_COMMANDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and not tables")
    command, *words = sys.argv[1:] or [""]
    # All that follows a program is its own, so argparse must not see it.
    if command in ("run", "watch") and words[:1] in (["-h"], ["--help"]):
        parser.parse_args(words[:1])
    elif command == "run":
        # The device is never unset, so it holds for exit handlers too.
        _run(parser, words[1:], "run needs a device, and", lambda _: set_device(words[0]))
    elif command == "watch":
        _watch(parser, words)
    elif command == "check":
        from .testing import check

        as_json = parser.parse_args(words).json
        found = check.run()
        print(json.dumps(found, indent=2) if as_json else check.as_text(found))
        sys.exit(0 if found["ok"] else 1)
    else:
        from . import info
        from ._base.registry import registry

        registry.gpu.try_the_driver()  # This process will never fork, so it may as well.
        print(json.dumps(info(), indent=2) if parser.parse_args().json else info())


def _watch(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Take the ``--only`` options, and run the rest under a watch that lasts until the exit."""
    from ._tools.watch import Watch

    only = []
    while words and words[0].partition("=")[0] == "--only":
        _, equals, name = words.pop(0).partition("=")
        if words and not equals:
            name = words.pop(0)
        only.append(name)

    def report(text: str) -> None:
        rank = ""
        if "RANK" in os.environ:
            rank = f"rank {os.environ['RANK']}, "
        sys.stderr.write(f"devctx ({rank}process {os.getpid()}): {text}\n")

    def start(package: str) -> None:
        seen = Watch(only or None, report)
        seen._packages |= {package, "__main__"}
        watches.append(seen.__enter__())
        atexit.register(seen.__exit__, SystemExit)  # So the program's threads are seen too.

    watches: list[Watch] = []
    try:
        _run(parser, words, "watch needs", start)
    except SystemExit as end:
        if end.code:
            raise
    # The program may have caught the error, as libraries do when they probe for GPUs.
    if strays := watches[0]._strays():
        sys.exit(f"devctx: --only does not allow a context on {', '.join(strays)}")


def _run(
    parser: argparse.ArgumentParser, words: list[str], needs: str, prepare: Callable[[str], object]
) -> None:
    """Run a script or a module as Python would, once ``prepare`` has been told its package."""
    as_module = words[:1] == ["-m"]
    if as_module:
        words = words[1:]
    if not words:
        parser.error(f"{needs} a script or -m module")
    program, *arguments = words
    if not getattr(sys.flags, "safe_path", False):
        if as_module:
            sys.path[0] = os.getcwd()
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(program))
    if as_module:
        # Only the outermost package is looked for: finding one inside it would import it too soon.
        package = program.partition(".")[0]
        if not (package and find_spec(package)):
            parser.exit(2, f"devctx: there is no module {program!r}\n")
    else:
        package = "__main__"
        if not os.path.isfile(program):
            parser.exit(2, f"devctx: there is no file {program!r}\n")
    try:
        prepare(package)
    except DevctxError as error:
        parser.exit(2, f"devctx: {error}\n")
    sys.argv = [program, *arguments]
    # A __main__ of its own, for good: threads and exit handlers may still pickle from it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    if as_module:
        code = _load_module(parser, program, module)
    else:
        module.__file__ = path = os.path.abspath(program)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))


def _load_module(parser: argparse.ArgumentParser, name: str, main: ModuleType) -> CodeType:
    """The code that ``python -m name`` runs, with ``main`` set up for it.

    ``runpy.run_module`` will not do, since it takes its ``__main__`` away again on return.
    """
    try:
        spec = find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # A package lacks something of its own.
            raise
        spec = None
    if spec and spec.submodule_search_locations is not None:
        name += ".__main__"
        spec = find_spec(name)
    code = spec and spec.loader.get_code(name)  # type: ignore[union-attr]
    if not (spec and code):
        parser.exit(2, f"devctx: there is no module {name!r}\n")
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__ = sys.argv[0] = str(spec.origin)
    return code  # type: ignore[no-any-return]


if __name__ == "__main__":
    main()
