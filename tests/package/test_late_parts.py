"""Neither mypy nor import-linter sees an import by ``part("...")``, so those are checked here."""

import ast

import pytest

from ..support import ROOT

PACKAGE = ROOT / "devctx"
EXTRAS = {"_bridge", "_tools", "testing", "workers", "plugin"}


def part_named_by(node):
    is_a_call = isinstance(node, ast.Call) and ast.unparse(node.func) in ("part", "_part")
    return getattr(node.args[0], "value", None) if is_a_call else None


def uses():
    """Yield each file with a part that it names, and with any attribute that it takes of that."""
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            attribute = node.attr if isinstance(node, ast.Attribute) else None
            if isinstance(name := part_named_by(node.value if attribute else node), str):
                yield path.relative_to(PACKAGE), name, attribute


def names_in(module):
    found = set()
    for statement in ast.parse((PACKAGE / f"{module.replace('.', '/')}.py").read_text()).body:
        for each in (statement, *getattr(statement, "targets", [getattr(statement, "target", 0)])):
            found.add(getattr(each, "name", None) or getattr(each, "id", None))
    return found - {None}


@pytest.fixture(scope="module")
def found():
    found = list(uses())
    assert len(found) > 50
    return found


def test_each_part_has_what_is_taken_from_it(found):
    assert [each for each in found if each[2] not in {None, *names_in(each[1])}] == []


def test_nothing_in_the_core_loads_an_extra(found):
    in_the_core = [each for each in found if each[0].parts[0] not in EXTRAS]
    assert [each for each in in_the_core if each[1].partition(".")[0] in EXTRAS] == []
