"""Record a release: ``python -P tests/released/record.py CHECKOUT``, for a checkout of its tag.

It writes the names that the release's manual shows, with their arguments, and its pickles.
"""

import contextlib
import importlib
import itertools
import json
import operator
import pickle
import re
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
#: The classes that only a plug-in meets. Their members have common names, such as ``device``.
FOR_PLUGINS = ("Buffer", "Framework", "Hook", "Library", "Location", "Runtime", "Stream")
#: The manual has these words, but in another sense.
COINCIDENCES = """
    Bridge.start Buffer.device Buffer.from_dlpack Buffer.owner DaskPlugin.name Framework.runtimes
    Stream.owner cuda.copy cuda.download cuda.hooks cuda.upload
"""


def without_coincidences(words, owner):
    return {word for word in words if f"{owner}.{word}" not in COINCIDENCES.split()}


def words_in_code(pages):
    spans = [
        span for page in pages for _, span in re.findall(r"(`+)(.*?)\1", page.read_text(), re.S)
    ]
    return set(re.findall(r"\w+", " ".join(spans)))


def names(checkout):
    from tests.released import interface

    for_contributors = ("internals", "testing")
    pages = [page for page in (checkout / "docs").glob("*.md") if page.stem not in for_contributors]
    shown = words_in_code([checkout / "README.md", *pages])
    # The page on plug-ins teaches by its examples, so their text is part of it.
    shown_to_plugins = words_in_code([checkout / "docs" / "plugins.md"])
    for pattern in ("custom_cpu/*/plugin.py", "raw_cuda.py"):
        for example in (checkout / "examples").glob(pattern):
            shown_to_plugins |= set(re.findall(r"\.(\w+)", example.read_text()))
    found = {}
    for part in ("", ".testing", ".workers", ".cuda"):
        if not [*(checkout / "devctx").glob(f"{part[1:] or '__init__'}*")]:
            continue
        module = importlib.import_module(f"devctx{part}")
        words = without_coincidences(shown_to_plugins, "cuda") if part == ".cuda" else shown
        for name in sorted(words & {*module.__all__}):
            members = without_coincidences(shown_to_plugins if name in FOR_PLUGINS else shown, name)
            found[f"devctx{part}.{name}"] = interface.describe(getattr(module, name), members)
    return found


def pickles():
    import devctx
    from tests.released import stored

    guard = devctx.device_guard("cpu:1", lazy=False, frameworks=["jax", "torch"])
    options = {"backward": operator.mul, "out_like": operator.pos, "readonly": True}
    timing = devctx.Timing("cuda:1", 0.5, [0.25, 0.125, 0.5], 1024)
    objects = {
        "device": devctx.device("cuda:1"),
        "unresolved device": devctx.device("auto"),
        "guard": guard,
        "lazy guard": devctx.device_guard("meta", lazy=True, frameworks=["torch"]),
        "bridge": devctx.bridge(operator.neg, "numpy", **options),
        "decorated function": stored.decorated,
        "wrapped function": devctx.device("meta")(stored.plain),
        "rebound function": stored.rebound,
        "timing": timing,
        "comparison": devctx.Comparison(first=timing),
    }
    found = {name: {} for name in objects}
    for name, protocol in itertools.product(objects, (0, 2, 5)):
        with contextlib.suppress(RecursionError):  # What a release cannot write, nobody has stored.
            found[name][protocol] = pickle.dumps(objects[name], protocol).hex()
    return found


def write(path, entries):
    """One entry on each line. A file that is there already stays as it is."""
    if not path.exists():
        rows = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries().items()]
        path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(HERE.parents[1]))
    import tests.released  # noqa: F401  # This checkout's, and not the release's.

    sys.path.insert(0, str(checkout))
    folder = HERE / importlib.import_module("devctx").__version__
    folder.mkdir(exist_ok=True)
    write(folder / "names.json", lambda: names(checkout))
    write(folder / "pickles.json", pickles)
