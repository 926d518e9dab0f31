"""The manual is true: its examples run, its table holds, and its reference is complete."""

import doctest
import importlib
import inspect
import re
import sys
import types

import pytest

import devctx

from ..support import ROOT, driver, installed, installs, need, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES, PLUGINS = ROOT / "docs" / "recipes.md", ROOT / "docs" / "plugins.md"


def python_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


def first_imports(code):
    """The mark for the frameworks that an example imports before it does anything else."""
    start = re.match(r"(import .*\n+)*", code)[0]
    return pytest.mark.imports(*[x for x in ("cupy", "jax", "torch") if x in start])


def examples():
    for page in PAGES:
        for number, code in enumerate(python_in(page) if page != RECIPES else []):
            env = installs.custom_cpu if "custom_cpu" in code else None
            marks = [pytest.mark.isolated(env=env), first_imports(code)]
            if "cuda:" in code or "raw_cuda" in code:
                marks.append(pytest.mark.gpu(2 if "cuda:1" in code else 1))
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_example(code):
    module = sys.modules["example"] = types.ModuleType("example")  # A compiler may look it up.
    exec(code, vars(module))


def recipes():
    titles = re.findall(r"^## (.*)", RECIPES.read_text(), re.M)
    for title, code in zip(titles, python_in(RECIPES), strict=True):
        on_gpus = re.search(r"cuda|workers\.", code)  # The others need kernels that really run.
        yield pytest.param(code, id=title, marks=[pytest.mark.gpu(2)] if on_gpus else [])


def save_a_tiny_model(folder):
    transformers = need("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 5}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")


@pytest.mark.parametrize("code", list(recipes()))
def test_recipe(code, tmp_path):
    (tmp_path / "script.py").write_text(code)
    command = ["script.py"]
    for module in ("distributed", "fastapi", "flax.linen", "optax", "sklearn", "transformers"):
        if re.search(rf"^(from|import) (.*, )?{module}\b", code, re.M):
            need(module)
    if launch := re.match(r"# torchrun (.*)", code):
        command = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", *launch[1].split()]
    if model := re.search(r'^name = "(.*)"', code, re.M):  # A folder by that name comes first.
        save_a_tiny_model(tmp_path / model[1])
    done = python(
        "-W", "error::RuntimeWarning", *command, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}
    )
    assert "workers." not in code or "cuda:" in done.stdout


@pytest.mark.gpu
def test_the_hugging_face_recipe_loads_onto_a_gpu_without_accelerate(tmp_path):
    """It stops before the model runs, which needs kernels."""
    code = python_in(RECIPES)[0].partition("with torch.no_grad()")[0]
    save_a_tiny_model(tmp_path / re.search(r'^name = "(.*)"', code, re.M)[1])
    code += "assert devctx.device_of([model, batch]) == 'cuda:0'"
    hidden = "import sys; sys.modules['accelerate'] = None\n"
    python("-c", hidden + code, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1", "DEVCTX_DEVICE": "0"})


def test_the_page_on_plug_ins_has_every_public_name_and_member():
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", PLUGINS.read_text()))))
    names = {*devctx.cuda.__all__, *devctx.plugin.__all__}
    for cls in (devctx.Framework, devctx.Runtime, devctx.cuda.Library):
        names |= {name for name in dir(cls) if not name.startswith("_")}
    assert not names - shown


def outcome(source, target):
    from ..support.arrays import address

    def where(array):
        return address(array) if hasattr(array, "ctypes") else driver.pointer(array)

    try:
        result = devctx.to(source, target)
    except devctx.ExchangeError:
        return "refused"
    if result is source:
        return "itself"
    if where(result) == where(source):
        return "shared"
    try:
        assert where(devctx.to(source, target, copy=False)) == where(source)
        return "promised"
    except devctx.ExchangeError:
        return "copied"


@pytest.mark.gpu
@pytest.mark.isolated(env=installs.jax_on_gpus)
@pytest.mark.parametrize("part", ["paddle", "the others"])
def test_the_table_of_what_is_shared(part):
    from ..support.arrays import make, sample
    from ..support.gpu_jax import jax, put

    names = {name: need(name) for name in ("numpy", "torch", "cupy")}
    x = sample("float32")
    with jax.default_device("cpu"):
        names |= {"x": x, "t": make("torch", x), "j": make("jax", x)}
        if part == "paddle":
            names["p"] = make("paddle", x)
    names |= {"g": names["t"].cuda(), "c": names["cupy"].asarray(x)}
    names |= {"k": put(x, 0), "n": need("numba.cuda").to_device(x)}
    text = (ROOT / "docs" / "exchange.md").read_text()
    table = text[text.index("| Source | Example |") :].split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    assert len(rows) > 20
    found, written = {}, {}
    for label, example, *cells in rows:
        for target, expected in zip(header[2:], cells, strict=True):
            is_paddles = target == "paddle" or "Paddle" in label
            if is_paddles == (part == "paddle") and (expected, target) != ("unchecked", "paddle"):
                found[label, target] = outcome(eval(example, names), target)
                written[label, target] = expected
    assert found and not found.items() - written.items()


def test_the_reference_has_every_public_name_with_its_signature():
    from devctx import testing

    need("distributed")
    reference = (ROOT / "docs" / "api.md").read_text()
    for module in (devctx, testing, devctx.workers):
        for name in module.__all__:
            value, arguments = getattr(module, name), ""
            if inspect.isfunction(value):
                signature = inspect.signature(value)
                bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
                arguments = str(inspect.Signature(bare))
            assert f"`{name}{arguments}`" in reference


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text()):
        titles = re.findall(r"^#+ (.*)", (page.parent / (link or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


def public_names():
    from devctx import testing

    for module in (devctx, testing, devctx.workers, devctx.cuda):
        for name in ["Library"] if module is devctx.cuda else module.__all__:
            if name == "DaskPlugin" and not installed("distributed"):
                continue
            if name not in ("API_VERSION", "DeviceLike"):  # Constants cannot have docstrings.
                text = getattr(module, name).__doc__
                on_gpu = re.search(r"(>>>|\.\.\.) .*(cuda:0|cuda_core)", text)
                imports = first_imports("".join(re.findall(r">>> (.*\n)", text)))
                marks = [pytest.mark.isolated, imports, *([pytest.mark.gpu] if on_gpu else [])]
                yield pytest.param(module.__name__, name, marks=marks, id=name)


@pytest.mark.parametrize(("module", "name"), list(public_names()))
def test_a_docstring_has_its_parameters_a_word_on_contexts_and_a_true_example(module, name):
    value = getattr(importlib.import_module(module), name)
    text = inspect.getdoc(value)
    assert "context" in text.replace("context manager", "")
    for parameter in inspect.signature(value).parameters if inspect.isfunction(value) else ():
        assert re.search(rf"^    {parameter}: ", text, re.M), parameter
    example = doctest.DocTestParser().get_doctest(text, {"devctx": devctx}, name, None, None)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


@pytest.mark.parametrize("on_gpus", [False, pytest.param(True, marks=pytest.mark.gpu(2))])
def test_the_fixture_for_library_authors(on_gpus, tmp_path):
    code = python_in(ROOT / "docs" / "authors.md")[1]
    code += "import sys\nassert not {'torch', 'cupy'} & sys.modules.keys()"
    (tmp_path / "test_it.py").write_text(code)
    command = "-m", "pytest", "-v", "test_it.py"
    said = python(*command, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}).stdout
    for pair in ("cupy-cuda:1", "torch-cuda:0") if on_gpus else ("numpy-cpu", "torch-cpu"):
        assert f"[{pair}] PASSED" in said


def test_the_manual_is_short():
    assert sum(len(x.read_text().split()) for x in PAGES if x.stem != "CONTRIBUTING") <= 12_000
