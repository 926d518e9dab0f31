"""What mypy makes of a user's program."""

import re

import devctx

from ..support import ROOT, need, python

PROGRAM = """
import numpy, numpy.typing, torch
import devctx
from devctx import to
from typing import Any
from typing_extensions import assert_type

x, t = numpy.ones(3), torch.ones(3)
assert_type(to(t, "numpy"), numpy.ndarray[Any, Any])
assert_type(to(x, "torch", device="cpu", copy=True), torch.Tensor)
assert_type(to(x, like=t), torch.Tensor)
assert_type(to(t, device=devctx.device(0)), torch.Tensor)
assert_type(to({"x": x}, "torch"), Any)
assert_type(to([x], like=t), Any)
to(t, "numpy").no_such_method()  # wrong
to(x, "torch", copy="yes")  # wrong

devctx.device("cuda:1"), devctx.device(1), devctx.device(t.device), devctx.device(numpy.int64(1))
devctx.device(3.5)  # wrong
devctx.set_device(None)  # wrong
devctx.device_guard(device=["cpu"])  # wrong
torch.ones(3, device=devctx.device("cpu"))
with devctx.device("auto") as entered:
    assert_type(entered, devctx.Device)
    assert_type(entered.index, int | None)


@entered
def work(size: int) -> str:
    return str(size)


assert_type(work(1), str)
work("1")  # wrong
assert_type(devctx.bridge(abs, "numpy"), devctx.Bridge)
devctx.no_such_name  # wrong
"""


def test_right_programs_pass_and_wrong_lines_are_found(tmp_path):
    need("mypy"), need("torch")
    (tmp_path / "user.py").write_text(PROGRAM + "".join(f"devctx.{x}\n" for x in devctx.__all__))
    # The large frameworks that this program does not use would take minutes to read.
    unused = "".join(f"[mypy-{x}.*]\nfollow_imports = skip\n" for x in ("cupy", "jax", "paddle"))
    settings = f"[mypy]\nstrict = True\nfollow_imports = silent\nmypy_path = {ROOT}\n{unused}"
    (tmp_path / "mypy.ini").write_text(settings)
    said = python("-m", "mypy", "user.py", cwd=tmp_path, check=False).stdout
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"user\.py:(\d+): error", said))) == wrong, said
