"""`to` and `device_of` over containers: the standard ones, registered ones, and the rest."""

import collections
import dataclasses
import functools
import types
import warnings
from collections.abc import MutableMapping

import numpy
import pytest

import devctx
from devctx import DevctxWarning, ExchangeError, device_of, to

from ..support import need
from ..support.arrays import address, framework_of, sample

torch, jax = need("torch"), need("jax")

Point = collections.namedtuple("Point", "x y")


class Batch(list):
    pass


@pytest.mark.parametrize("target", ["numpy", "paddle"])
def test_containers_keep_their_types(target):
    x, other = torch.ones(3), object()
    tree = collections.OrderedDict(
        point=Point(x, other),
        batch=Batch([x, None, "text", 3]),
        lists=collections.defaultdict(list, a=(x,)),
        best=torch.ones(2, 2).max(0),
        size=torch.Size([1, 2]),
    )
    tree["batch"].label = "kept"
    result = to(tree, target)
    assert [type(each) for each in (result, *result.values())] == list(
        map(type, (tree, *tree.values()))
    )
    assert result["point"].y is other and result["batch"][1:] == [None, "text", 3]
    assert result["batch"].label == "kept" and result["lists"].default_factory is list
    assert framework_of(result["best"].values) == target
    assert result["point"].x is result["batch"][0] is result["lists"]["a"][0]
    assert address(result["point"].x) == address(x) and tree["point"].x is x
    again = to(result, target)
    assert again["point"] is result["point"] and again["batch"][0] is result["batch"][0]


def test_a_dict_or_a_list_of_arrays_is_new_even_if_nothing_moves():
    x = torch.ones(2)
    batch = {"x": x, "labels": x + 1}, [x]
    inputs, rest = to(batch, device="cpu")
    assert inputs.pop("labels") is batch[0]["labels"] and rest.pop() is x
    assert list(batch[0]) == ["x", "labels"] and len(batch[1]) == 1
    for cls in (dict, collections.UserDict):
        to(batch := cls(xs=(x, x), y=1), "torch").pop("y")
        assert "y" in batch


def test_a_copy_has_its_own_lists_and_dicts_of_labels():
    state = {"w": torch.ones(2), "losses": [0.9], "options": {"rate": 0.1}}
    best = to(state, copy=True)
    state["losses"].append(5.0), state["options"].clear()
    assert (best["losses"], best["options"]) == ([0.9], {"rate": 0.1})


@pytest.mark.parametrize("copy", [None, True])
def test_a_list_of_numpys_numbers_is_refused_as_pythons_are(copy):
    with pytest.raises(TypeError, match="list of numbers"):
        to(list(numpy.arange(2, dtype="float32")), "torch", copy=copy)
    assert to([numpy.ones(1), 2.0], "torch", copy=copy)[1] == 2


def test_a_mapping_does_not_lose_its_repeated_keys():
    class Repeated(collections.abc.Mapping):
        pairs = ("a", numpy.ones(1)), ("a", numpy.zeros(1))

        def __iter__(self):
            return (key for key, _ in self.pairs)

        def __len__(self):
            return len(self.pairs)

        def __getitem__(self, key):
            return dict(self.pairs)[key]

    with pytest.raises(ExchangeError, match="repeated keys"):
        to(Repeated(), "torch")


def test_a_dict_whose_items_are_its_attributes():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    source = Attributes(x=sample("float32"))
    result = to(source, "torch")
    assert result.x is result["x"] and torch.is_tensor(result.x) and not torch.is_tensor(source.x)


def test_cyclic_deep_and_wide_containers():
    cycle = [sample("float32")]
    cycle.append({"again": cycle})
    with pytest.raises(ExchangeError, match="cyclic"):
        to(cycle, "torch")
    tree = sample("float32")
    for _ in range(100):
        tree = [tree, tree]  # 2**100 paths, and 100 lists
    assert type(to(tree, "torch")) is list
    with pytest.raises(ExchangeError, match="more than 100 deep"):
        to([tree], "torch")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    label: str = "cat"


@dataclasses.dataclass
class Checked:
    x: object
    made: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.made.append(1)


class Store(MutableMapping):
    """Its shallow copy shares its items, and its constructor takes no dict."""

    def __init__(self, x, name):
        self.items_, self.name = {"x": x}, name

    def __getitem__(self, key):
        return self.items_[key]

    def __setitem__(self, key, value):
        self.items_[key] = value

    def __delitem__(self, key):
        del self.items_[key]

    def __iter__(self):
        return iter(self.items_)

    def __len__(self):
        return len(self.items_)


class Box:
    def __init__(self, x):
        self.x = x


Ours, Jaxs, Torchs = (type(name, (Box,), {}) for name in ("Ours", "Jaxs", "Torchs"))
devctx.register_container(Ours, lambda box: ([box.x], None), lambda _, xs: Ours(*xs))
jax.tree_util.register_pytree_node(Jaxs, lambda box: ([box.x], None), lambda _, xs: Jaxs(*xs))
torch.utils._pytree.register_pytree_node(
    Torchs, lambda box: ([box.x], None), lambda xs, _: Torchs(*xs)
)
KINDS = {
    "frozen dataclass": Frozen,
    "dataclass": Checked,
    "deque": lambda x: collections.deque([x], maxlen=3),
    "UserDict": lambda x: collections.UserDict(x=x),
    "ChainMap": lambda x: collections.ChainMap({}, {"x": x}),
    "proxy": lambda x: types.MappingProxyType({"x": x}),
    "mapping": lambda x: Store(x, "kept"),
    "registered": Ours,
    "JAX's pytree": Jaxs,
    "torch's pytree": Torchs,
}


def child(node):
    return node.x if hasattr(node, "x") else node[0 if hasattr(node, "maxlen") else "x"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_entered_keeps_its_type_and_is_not_changed(kind):
    x = sample("float32")
    node = KINDS[kind](x)
    for result in (to(node, "torch"), to({"a": [node]}, "torch")["a"][0]):
        assert type(result) is type(node) and child(node) is x
        assert torch.is_tensor(child(result)) and address(child(result)) == address(x)
        for name in ("label", "made", "maxlen", "name"):
            assert getattr(result, name, None) == getattr(node, name, None)
    assert child(to(node, "numpy")) is x
    assert to([empty := KINDS[kind]("text")], "torch")[0] is empty
    assert device_of(to(node, "torch", device="meta")) == "meta"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_may_be_neither_cyclic_nor_too_deep(kind):
    inner = [sample("float32")]
    inner.append(KINDS[kind](inner))
    deep = sample("float32")
    for _ in range(5000):
        deep = KINDS[kind](deep)
    with pytest.raises(ExchangeError, match="cyclic"):
        to(inner[1], "torch")
    with pytest.raises(ExchangeError, match="more than 100 deep"):
        to(deep, "torch")
    for tree in (inner[1], deep):  # Where nothing has to be rebuilt, neither does any harm.
        assert to(tree, "numpy") is tree and device_of(tree) == "cpu"


def test_each_object_is_taken_apart_once():
    opened = []
    counted = type("Counted", (Box,), {})
    devctx.register_container(
        counted, lambda box: (opened.append(box) or box.x, None), lambda _, xs: counted(xs)
    )
    tree = sample("float32")
    for _ in range(60):
        tree = counted([tree, tree])
    to(tree, "torch")
    assert len(opened) == 60


def test_a_dataclass_takes_along_the_arrays_that_it_added():
    @dataclasses.dataclass
    class Cached:
        x: object

        @functools.cached_property
        def double(self):
            return self.x * 2

    node = Cached(torch.ones(1))
    assert node.double.is_cpu and to(node, device="meta").double.is_meta


def test_an_error_names_the_path():
    tree = {"ok": sample("float32"), "rows": [0, Frozen(Jaxs(numpy.ma.array([1])))]}
    with pytest.raises(ExchangeError, match=r"^at \['rows'\]\[1\]\.x\[0\]: a masked array"):
        to(tree, "torch")


def test_what_cannot_be_entered_passes_with_one_warning_for_its_type():
    class Tagged(list):
        pass

    x, tagged = torch.ones(1), Tagged([torch.ones(1)])
    tagged.weights = x
    hidden = {"boxes": [Box({"deep": [x]}), Box(x)], "net": torch.nn.Linear(1, 1), "set": {x}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            result = to(hidden | {"x": x, "tagged": tagged}, device="meta")
    assert [str(each.message).split(" holds")[0] for each in caught] == [
        "the Box at ['boxes'][0]",
        "the Linear at ['net']",
        "the set at ['set']",
        "the Tagged at ['tagged']",
    ]
    assert {(each.category, each.filename) for each in caught} == {(DevctxWarning, __file__)}
    assert result["x"].is_meta and all(result[key] is hidden[key] for key in hidden)


def test_labels_pass_without_a_word():
    x = torch.ones(1)
    labels = [numpy.float32(1), b"raw", Box("text"), {1}, lambda: x, torch]
    labels += [Checked, torch.float32, x.device, range(3), devctx.device("cpu")]
    result = to([x, *labels], "numpy")
    assert type(result[0]) is numpy.ndarray
    assert all(new is old for new, old in zip(result[1:], labels, strict=True))


def test_a_dataclass_of_labels_passes_even_with_text_arrays_or_parent_links():
    parent = Checked(None)
    parent.x = [Checked(parent)]
    tree = {"x": sample("float32"), "names": Frozen(numpy.array(["a"])), "tree": parent}
    result = to(tree, "torch")
    assert torch.is_tensor(result["x"]) and all(result[k] is tree[k] for k in ("names", "tree"))
    assert devctx.bridge(lambda x, label: x + 1, "jax")(torch.ones(1), parent) == 2
    parent.made.append(sample("float32"))
    with pytest.raises(ExchangeError, match="cyclic"):
        to(tree, "torch")


def test_an_open_npz_becomes_a_dict(tmp_path):
    numpy.savez(tmp_path / "saved.npz", x=sample("float32"), names=["a"])
    with numpy.load(tmp_path / "saved.npz") as saved:
        for result in (to(saved, "torch"), to([saved], "torch")[0]):
            assert type(result) is dict and result["names"] == ["a"]
            assert torch.equal(result["x"], torch.from_numpy(sample("float32")))


def test_a_packed_sequence_goes_as_by_its_own_method():
    rows = [torch.ones(1, 2), torch.ones(3, 2)]
    packed = torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)
    ours, own = to(packed, device="meta", dtype="float16"), packed.to("meta", torch.float16)
    assert type(ours) is type(own) and device_of(ours) == "meta"
    assert [(x.device, x.dtype) for x in ours] == [(x.device, x.dtype) for x in own]
    in_numpy = to(packed, "numpy")
    assert {type(x) for x in in_numpy} == {numpy.ndarray}
    assert to(in_numpy, "torch", device="meta").batch_sizes.tolist() == [2, 1, 1]


def test_the_device_of_modules_and_of_several():
    net = torch.nn.BatchNorm1d(2, device="meta")
    assert device_of(net) is device_of({"net": net, "n": 3}) is devctx.device("meta")
    net.running_mean = torch.zeros(2)
    with pytest.raises(ExchangeError, match=r"meta at \['weight'\], cpu at \['running_mean'\]"):
        device_of(net)
    with pytest.raises(TypeError, match="ReLU"):
        device_of(torch.nn.ReLU())


def test_bad_registrations():
    for arguments, error in [
        ((Box(1), list, list), TypeError),
        ((Box, None, list), TypeError),
        ((dict, list, list), ValueError),
        ((torch.Tensor, list, list), ValueError),
    ]:
        with pytest.raises(error):
            devctx.register_container(*arguments)
    bare = type("Bare", (Box,), {})
    devctx.register_container(bare, lambda box: (box.x, None), lambda _, xs: bare(*xs))
    with pytest.raises(TypeError, match="must return"):
        to(bare(torch.ones(2)), "numpy")


SCALARS = {
    "text": numpy.str_("cat"),
    "bytes": numpy.bytes_(b"cat"),
    "float": numpy.float32(1.5),
    "integer": numpy.int64(2),
    "bool": numpy.True_,
    "date": numpy.datetime64("2020-01-01"),
    "bfloat16": sample("bfloat16")[0, 0],
}


@pytest.mark.parametrize("kind", SCALARS)
def test_a_numpy_scalar_is_a_label(kind):
    x, label = sample("float32"), SCALARS[kind]
    holder = types.SimpleNamespace(label=label)  # It holds no array, so there is no warning.
    result = to({"x": x, "label": label, "holder": holder}, "torch", dtype="float64")
    assert result["label"] is label and isinstance(result["x"], torch.Tensor)
    assert devctx.device_of([torch.ones(1, device="meta"), label]) == "meta"
    seen = []
    devctx.bridge(lambda x, label: seen.append(label) or x, "jax")(torch.ones(1), label)
    assert seen[0] is label


def test_device_of_rebuilds_no_container():
    class Holder:
        batch = {"x": numpy.ones(1)}

    rebuilt = []
    devctx.register_container(Holder, lambda x: ([x.batch], None), lambda _, xs: rebuilt.append(xs))
    assert device_of(Holder()) == "cpu" and not rebuilt
