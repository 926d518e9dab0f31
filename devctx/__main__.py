"""``python -m devctx``: report on the devices, or run a program on one."""

from __future__ import annotations

import argparse
import json
import os
import runpy
import sys
from importlib.util import find_spec
from types import ModuleType

from . import DevctxError, info, set_device

_USAGE = """%(prog)s [--json]
       %(prog)s run DEVICE script.py [ARGS ...]
       %(prog)s run DEVICE -m module [ARGS ...]"""


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m devctx",
        usage=_USAGE,
        description="List devices, frameworks and contexts, or run a program on a device.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    # All that follows the program is its own, so argparse must not see it.
    if sys.argv[1:2] == ["run"]:
        _run(parser, sys.argv[2:])
    else:
        as_json = parser.parse_args().json
        print(json.dumps(info(), indent=2) if as_json else info())


def _run(parser: argparse.ArgumentParser, words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        parser.parse_args(words[:1])
    as_module = words[1:2] == ["-m"]
    if len(words) < 2 + as_module:
        parser.error("run needs a device, and a script or -m module")
    program, *arguments = words[1 + as_module :]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(program))
    # Only the outermost package is looked for: finding one inside it would import it too soon.
    if not (find_spec(program.partition(".")[0] or "?") if as_module else os.path.isfile(program)):
        parser.exit(2, f"devctx: there is no {'module' if as_module else 'file'} {program!r}\n")
    try:
        set_device(words[0])  # It is never undone, so it holds for exit handlers too.
    except DevctxError as error:
        parser.exit(2, f"devctx: {error}\n")
    sys.argv = [program, *arguments]
    # A __main__ of its own, for good: threads and exit handlers may still pickle from it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    if as_module:
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
    else:
        module.__file__ = path = os.path.abspath(program)
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(module))


if __name__ == "__main__":
    main()
