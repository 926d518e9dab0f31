"""Print how much logic a package has, by folder: size.py [PACKAGE]

The unit is a node of the syntax tree. Comments, docstrings, imports and annotations are free, and
so is nearly all of the difference between a dense line and the same thing written out. So the
number falls when a mechanism goes, and not when code is compressed.
"""

import ast
import sys
from collections import Counter
from pathlib import Path

FREE = (ast.Import, ast.ImportFrom, ast.expr_context)


def nodes(node: ast.AST) -> int:
    """Count the expressions and statements at and below a node."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or isinstance(node, FREE):
        return 0
    count = int(isinstance(node, (ast.expr, ast.stmt)))
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            children = value if isinstance(value, list) else [value]
            count += sum(nodes(child) for child in children if isinstance(child, ast.AST))
    return count


def size_of(path: Path) -> int:
    return nodes(ast.parse(path.read_text(encoding="utf-8")))


if __name__ == "__main__":
    package = Path(sys.argv[1] if len(sys.argv) > 1 else "devctx")
    sizes: Counter[str] = Counter()
    for path in package.rglob("*.py"):
        sizes["/".join(path.relative_to(package).parts[:-1][:2]) or "."] += size_of(path)
    for folder, size in sorted(sizes.items()):
        print(f"{size:7,}  {folder}")
    print(f"{sizes.total():7,}  in all")
