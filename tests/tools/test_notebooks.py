"""The magics and the demo notebook, in a real kernel."""

from ..support import ROOT, installs, need

nbformat, nbclient = need("nbformat"), need("nbclient")
need("torch"), need("ipykernel")


def execute(notebook, folder, **options):
    resources = {"metadata": {"path": str(folder)}}
    nbclient.NotebookClient(notebook, timeout=900, resources=resources, **options).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def text(outputs):
    parts = (each.get("text") or each.get("ename") or each.data["text/plain"] for each in outputs)
    return "".join(parts).strip()


def test_the_magics(tmp_path):
    where = "str(devctx.current_device()), torch.ones(1).device.type"
    cells = [
        ("%load_ext devctx\n%devctx meta\nimport devctx, torch", ""),
        (where, "('meta', 'meta')"),
        (f"import asyncio\nawait asyncio.sleep(0)\n{where}", "('meta', 'meta')"),
        (f"%%devctx cpu\nkept = 1\n{where}", "('cpu', 'cpu')"),
        ("%%devctx cpu\n%env A=1\nkept;", "env: A=1"),
        ("%%devctx cpu\n1 / 0", "ZeroDivisionError"),
        ("%devctx cdua", "Did you mean 'cuda'"),
        ("%%devctx cuda:99\nkept = 2", "cuda:99 is unavailable"),
        (f"kept, {where}", "(1, 'meta', 'meta')"),
        ("%devctx 'cpu'  # back\n" + where, "('cpu', 'cpu')"),
        ("block = devctx.device('meta')\nblock.__enter__();", ""),
        (where, "('meta', 'meta')"),
        (f"await asyncio.sleep(0)\n{where}", "('meta', 'meta')"),
        ("block.__exit__(None, None, None)\n" + where, "('cpu', 'cpu')"),
        (where, "('cpu', 'cpu')"),
        ("%devctx", "current device cpu"),
    ]
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(code) for code, _ in cells]
    )
    outputs = execute(notebook, tmp_path, allow_errors=True)
    for found, (code, expected) in zip(outputs, cells, strict=True):
        assert expected in text(found), code
    assert text(outputs[4]) == "env: A=1"
    assert "<table>" in outputs[-1][0].data["text/html"]


def test_a_block_in_a_cell_belongs_to_its_task(tmp_path):
    start = """
import asyncio, devctx, torch

where, seen = lambda: torch.ones(1).device.type, set()

async def bystander():
    while True:
        seen.add(where())
        await asyncio.sleep(0)

async def child():
    await asyncio.sleep(0)
    return where()

running = asyncio.ensure_future(bystander())
"""
    block = """
with devctx.device("meta"):
    await asyncio.sleep(0.05)
    found = where(), await asyncio.create_task(child())
found, where(), seen
"""
    cells = [start, block, "running.cancel()\n%load_ext devctx\n%devctx meta", "await child()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    _, in_the_block, _, after_the_magic = map(text, execute(notebook, tmp_path))
    assert in_the_block == "(('meta', 'meta'), 'cpu', {'cpu'})"
    assert after_the_magic == "'meta'"


def test_the_tour_from_an_installed_package(tmp_path, monkeypatch):
    need("matplotlib")
    site = installs.devctx_itself()["PYTHONPATH"]
    monkeypatch.setenv("PYTHONPATH", site)
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell("devctx.__file__"))
    *outputs, origin = execute(notebook, tmp_path)
    said = "\n".join(map(text, outputs))
    assert "device(type='meta')" in said and "tensor([100.," in said and "jax_enable_x64" in said
    watched, timed, plotted = outputs[-3:]
    assert "context" in text(watched) and "<div style" in timed[-1].data["text/html"]
    assert "Error" not in text(timed) and "image/png" in plotted[-1].data
    assert site in text(origin)
