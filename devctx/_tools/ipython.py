"""The ``%devctx`` and ``%%devctx`` magics."""

from __future__ import annotations

import ast
from typing import Any

from .._base.errors import DevctxError
from .._base.loading import loading
from .._blocks.device import device, set_device
from .report import info


def load_ipython_extension(shell: Any) -> None:
    """Add the magics. ``%load_ext devctx`` calls this, and it creates no context.

    Args:
        shell: The running IPython shell.

    Example:
        >>> from IPython.core.interactiveshell import InteractiveShell
        >>> devctx.load_ipython_extension(InteractiveShell.instance())
    """
    with loading:
        from IPython.core.error import UsageError

    def devctx(line: str, cell: str | None = None) -> Any:
        """``%devctx DEVICE`` sets the device for later cells; alone, it shows ``devctx.info()``.

        ``%%devctx DEVICE`` runs one cell on the device.
        """
        spec = line.partition("#")[0].strip().strip("'\"")
        if cell is None and not spec:
            return info()
        try:
            if cell is None:
                set_device(spec)
                return None
            block = device(spec)
            block.__enter__()
        except DevctxError as error:
            raise UsageError(str(error)) from None
        try:
            return _run(shell, cell)
        finally:
            block.__exit__(None, None, None)

    shell.register_magic_function(devctx, "line_cell")


def _run(shell: Any, cell: str) -> Any:
    """Run a cell's code and return its last expression, leaving errors to the outer cell."""
    source = shell.transform_cell(cell)
    name = shell.compile.cache(source)
    body = shell.transform_ast(ast.parse(source, name)).body
    last = None
    if body and isinstance(body[-1], ast.Expr):
        last = body.pop().value
    shell.ex(shell.compile(ast.Module(body, []), name, "exec"))
    result = last and shell.ev(shell.compile(ast.Expression(last), name, "eval"))
    return None if source.rstrip().endswith(";") else result
