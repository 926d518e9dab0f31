"""Batches and states: casts by kind, ``skip``, tied arrays, an object's own ``to``, and scale."""

import collections
import dataclasses
import sys
import threading
import types
from collections.abc import Mapping

import numpy
import pytest

import devctx
from devctx import DevctxWarning, ExchangeError, to

from ..support import need, paddle_or_none
from ..support.arrays import HOST_FRAMEWORKS, address, dtype_of, make, sample
from .test_containers import Box, Frozen, Point, Store

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()


def test_a_kind_stands_for_all_its_dtypes_and_a_dtype_comes_before_its_kind():
    names = "float64 float32 bfloat16 int16 uint8 complex128 bool"
    batch = [numpy.ones(2, name) for name in names.split()]
    casts = {"Floating": "float16", "float32": "float32", numpy.integer: "int32"}
    found = to(batch, "torch", dtype=casts | {"complex": "complex64"})
    assert " ".join(map(dtype_of, found)) == "float16 float32 float16 int32 int32 complex64 bool"
    with pytest.raises(ValueError, match="'floating', 'integer' and 'complex'"):
        to(batch, dtype={"float_": "float16"})


@pytest.mark.parametrize("source", HOST_FRAMEWORKS)
def test_one_dtype_for_a_container_rounds_no_integer_and_casts_no_index(source):
    x = make(source, sample("float32"))
    for value, dtype in [
        (30521, "bfloat16"),
        (70000, "float16"),
        (2**24 + 1, "float32"),
        (2, "bool"),
    ]:
        ids = make(source, numpy.array([1, value], "int32"))
        with pytest.raises(ExchangeError, match=rf"""at \['ids'\].*"floating": '{dtype}'"""):
            to({"x": x, "ids": ids}, dtype=dtype)
        assert to({"x": x, "ids": ids}, dtype={"floating": dtype})["ids"] is ids
    small = make(source, numpy.array([0, 256], "int32"))
    assert dtype_of(to({"mask": small}, dtype="bfloat16")["mask"]) == "bfloat16"
    with pytest.raises(ExchangeError, match=r'an index.*"floating"'):
        to({"edge_index": small}, dtype="float32")


@pytest.mark.parametrize("target", HOST_FRAMEWORKS)
@pytest.mark.parametrize("source", HOST_FRAMEWORKS)
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_every_route_gives_numpys_values_where_rounding_is_delicate(source, target):
    ties = [1 + 2.0**-k + 2.0**-tiny for k in (3, 4, 8, 11, 24) for tiny in (20, 40)]
    values = numpy.array([*ties, 1000, -7e4, 1e-40, 6e-8, 1e39, -0.0, numpy.inf])
    kinds = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
    jax.config.update("jax_enable_x64", True)
    try:
        for old in kinds[:4]:
            given = values.astype(old)
            for new in kinds:
                found = to(to(make(source, given), target, dtype=new), "numpy").astype("float64")
                expected = given.astype("float32") if "16" in old else given
                numpy.testing.assert_array_equal(found, expected.astype(new).astype("d"), old + new)
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("source", ["torch", "paddle"])
def test_a_cast_that_numpy_makes_keeps_the_gradient(source):
    value = numpy.array([1 + 2.0**-11 + 2.0**-40])
    x = make(source, value).detach()
    x.requires_grad = True
    y = to(x, dtype="float16")
    y.backward()
    assert (y.tolist(), x.grad.tolist()) == (value.astype("float16").tolist(), [1])


def test_skip_leaves_keys_and_fields_alone_at_any_depth():
    x = sample("float32")
    tree = {"x": x, "y": x, 0: x, "in": [Point(x, x), Frozen(x), {"x": {"y": x}}]}
    for skip in ("x", ["x"], {"x": None}.keys()):
        found = to(tree, "torch", skip=skip)
        point, frozen, inner = found["in"]
        assert found["x"] is point.x is x and frozen is tree["in"][1] and inner is tree["in"][2]
        assert torch.is_tensor(found["y"]) and torch.is_tensor(point.y)
    assert to(tree, "torch", skip=0)[0] is x and torch.is_tensor(to([x], "torch", skip=0)[0])
    with pytest.raises(TypeError, match="skip is a key"):
        to(tree, "torch", skip=[["x"]])


def test_none_passes():
    assert to(None, "torch", device="meta") is None


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float16"}, {"device": "meta"}, {"framework": "jax"}],
    ids=str,
)
def test_tied_weights_stay_tied_and_other_views_stay_apart(options):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    net[1].weight = net[0].weight
    state = net.state_dict()
    state["transposed"], state["row"] = state["0.weight"].T, state["0.weight"][:1]
    found = to(state, **options)
    assert found["0.weight"] is found["1.weight"] and len({*map(id, found.values())}) == 5
    x = sample("float32")
    first, second = to([x, x[:]], **{"framework": "torch"} | options)
    assert first is second


def test_leaves_of_a_graph_are_not_tied():
    first = torch.ones(2, requires_grad=True)
    second = first.detach().requires_grad_()
    sum(to([first, second], dtype="float64")).sum().backward()
    assert first.grad.tolist() == second.grad.tolist() == [1, 1]


def test_values_stay_with_their_keys_however_a_subclass_iterates():
    class Sorted(dict):
        def __iter__(self):
            return iter(sorted(super().keys()))

    class Backwards(list):
        def __iter__(self):
            return reversed(self)

    one, two = numpy.ones(1), numpy.full(1, 2.0)
    found = to([Sorted(b=two, a=one), Backwards([one, two])], "torch")
    assert [x.item() for x in (found[0]["a"], found[0]["b"], found[1][0], found[1][1])] == [
        1,
        2,
    ] * 2


def test_a_mapping_keeps_a_lock():
    source = Store(sample("float32"), threading.Lock())
    found = to(source, "torch")
    assert isinstance(found, Mapping) and found.name is source.name and torch.is_tensor(found["x"])
    assert not torch.is_tensor(source["x"])


class Mover(Box):
    def to(self, device):
        self.x, self.moved = self.x.to(device), True
        return self


def test_an_objects_own_to_moves_a_shallow_copy():
    source = Mover(torch.ones(1))
    for found in (to(source, device="meta"), to([source], like=torch.ones(1, device="meta"))[0]):
        assert found.moved and found.x.is_meta and vars(source).keys() == {"x"} and source.x.is_cpu
    quantity = Mover(3.0)  # Its `to` may mean anything, since it has no tensor.
    assert to([quantity], device="meta")[0] is quantity
    with pytest.warns(DevctxWarning, match="Mover"):
        assert to([source], device="meta", dtype="float16")[0] is source


def test_a_registered_class_covers_its_subclasses():
    base = type("Base", (Mover,), {})
    devctx.register_container(base, lambda box: ([box.x], type(box)), lambda cls, xs: cls(*xs))
    derived = type("Derived", (base,), {})
    found = to(derived(torch.ones(1)), device="meta")
    assert type(found) is derived and found.x.is_meta and not hasattr(found, "moved")
    assert address(to(derived(x := sample("float32")), "torch").x) == address(x)


@dataclasses.dataclass(eq=False)
class Label:
    parent: object


def count_calls(function):
    calls = collections.Counter()
    sys.setprofile(lambda *_: calls.update("n"))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls["n"]


def back_links(make_label):
    def build(count):
        labels = []
        labels += [make_label(labels) for _ in range(count)]
        return labels

    return build


def chain(count):
    labels = [None]
    for _ in range(count):
        labels.append(Label(labels[-1]))
    return labels[::-1]


LABELS = {
    "dataclasses": back_links(Label),
    "objects": back_links(lambda labels: types.SimpleNamespace(parent=labels)),
    "nested": back_links(lambda labels: {"label": Label([Label(labels)])}),
    "with a to": back_links(Mover),
    "a chain": chain,
    "views of one start": lambda count: [x[:n] for x in [torch.ones(count)] for n in range(count)],
}


@pytest.mark.parametrize("kind", LABELS)
def test_ten_times_the_leaves_take_ten_times_the_steps(kind):
    def steps(count):
        batch = {"x": torch.ones(1), "labels": LABELS[kind](count)}
        assert to(batch, device="meta")["x"].is_meta
        return count_calls(lambda: (to(batch, device="meta"), devctx.device_of(batch)))

    assert steps(2000) < 12 * steps(200)


def test_an_objects_own_method_changes_neither_the_object_nor_what_is_skipped():
    class Batch:
        def __init__(self):
            self.lengths, self.parts = torch.ones(1), {"xs": [torch.ones(1)]}

        def to(self, device):
            self.lengths = self.lengths.to(device)
            self.parts["xs"][0] = self.parts["xs"][0].to(device)
            return self

    batch = Batch()
    moved = devctx.to(batch, device="meta", skip=["lengths", "to", "absent"])
    assert moved.parts["xs"][0].is_meta and moved.lengths is batch.lengths
    assert batch.parts["xs"][0].is_cpu and batch.lengths.is_cpu


def test_a_mapping_is_moved_whole_though_its_own_method_moves_only_the_top():
    class Encoding(collections.UserDict):
        def to(self, device):
            self.data = {k: x.to(device) if torch.is_tensor(x) else x for k, x in self.items()}
            return self

    batch = Encoding(x=torch.ones(1), nested={"ys": [torch.ones(1)]})
    moved = devctx.to(batch, device="meta")
    assert type(moved) is Encoding and devctx.device_of(moved) == "meta"
    assert devctx.device_of(batch) == "cpu"
    Encoding.to = lambda self, device: self  # It means to keep its own tensors where they are.
    kept, elsewhere = devctx.to([batch, batch["x"]], device="meta")
    assert kept["x"].is_cpu and kept["nested"]["ys"][0].is_meta and elsewhere.is_meta


@pytest.mark.parametrize("name", ["pool.indices", "rowIndex", "edge_index"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {("a", "b"): x}])
def test_an_index_is_told_by_its_nearest_name_in_any_spelling(name, wrap):
    with pytest.raises(devctx.ExchangeError, match="this is an index"):
        devctx.to({name: wrap(torch.arange(2))}, dtype="float32")
    counts = devctx.to({name: {"counts": torch.arange(2)}}, dtype="float32")[name]["counts"]
    assert counts.dtype == torch.float32


def test_an_own_method_that_works_in_place_changes_nothing_inside_the_original():
    class Own:
        def __init__(self, inner=None):
            self.table, self.inner = collections.OrderedDict(x=torch.ones(1)), inner

        def to(self, device):
            self.table["x"] = self.table["x"].to(device)
            if self.inner:
                self.inner.to(device)

    original = Own(Own())
    moved = to(original, device="meta")
    assert devctx.device_of(moved) == "meta" and devctx.device_of(original) == "cpu"
    with pytest.raises(TypeError, match="without dtype, copy or detach"):
        to(original, device="meta", copy=True)


def test_a_dataclass_that_is_an_array_is_converted_as_one():
    @dataclasses.dataclass
    class Stored:  # As Zarr's arrays are.
        dtype: str = "float32"

        def __array__(self, dtype=None, copy=None):
            return numpy.ones(2, self.dtype)

    assert to(Stored(), "torch").tolist() == to([Stored()], "torch")[0].tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "int4"])
def test_a_kind_does_not_pass_over_a_dtype_that_cannot_be_cast(dtype):
    x = numpy.zeros(2, getattr(need("ml_dtypes"), dtype))
    with pytest.raises(ExchangeError, match=f"cannot cast dtype {dtype}"):
        to([x], dtype={"floating": "float32", "integer": "int8"})


def test_what_an_own_method_makes_of_an_array_is_given_to_no_other():
    class Own:
        def __init__(self, x):
            self.x = x

        def to(self, device):
            return Own(self.x.to(device) / 2)

    x = torch.ones(1)
    first, own, last = to([x, Own(x), x.detach()], device="cpu")
    assert (first.item(), own.x.item(), last.item()) == (1, 0.5, 1)


@pytest.mark.parametrize("framework", [None, "numpy"])
def test_with_copy_each_place_gets_its_own(framework):
    ids = torch.zeros(2)
    inner = [ids]
    batch = to(
        {"a": ids, "b": ids.detach(), "c": ids, "d": inner, "e": inner}, framework, copy=True
    )
    places = [batch["a"], batch["b"], batch["c"], batch["d"][0], batch["e"][0], ids]
    assert len(set(map(address, places))) == 6
    tied = to([ids, ids.detach()], framework, dtype="float64")
    assert tied[0] is tied[1]


def test_copies_of_containers_that_repeat_without_end_are_refused():
    node = [numpy.zeros(0)]
    for _ in range(60):
        node = [node, node]
    with pytest.raises(ExchangeError, match="over 100,000 items"):
        to(node, copy=True)


@dataclasses.dataclass
class Inner:
    x: object


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


@dataclasses.dataclass
class Outer:
    parts: object

    def to(self, device):
        for part in self.parts:
            part.x = part.x.to(device)
        return self


@pytest.mark.parametrize("part", [Inner, Slotted, Box])
@pytest.mark.parametrize(
    "hold", [list, tuple, collections.deque, lambda xs: collections.namedtuple("Pair", "a")(*xs)]
)
def test_an_own_method_that_moves_a_part_in_place_leaves_the_original_alone(part, hold):
    original = Outer(hold([part(x := torch.ones(1))]))
    moved = to(original, device="meta")
    assert moved.parts[0].x.is_meta and type(moved.parts) is type(original.parts)
    assert original.parts[0].x is x


def test_where_the_original_would_change_it_is_put_back_and_to_raises():
    class Closing(Box):
        def __del__(self):
            pass

    class WithAModule(Box):
        def to(self, device):
            self.x.double()  # As a move to a GPU does, this sets each parameter's data.

    class WithALabel(Box):
        def to(self, device):
            self.label.device = device

    closing, layer = Closing(torch.ones(1)), torch.nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    labelled = WithALabel(torch.ones(1))
    labelled.label = Box("text")
    for original in (Outer([closing]), WithAModule(layer), labelled):
        with pytest.raises(ExchangeError, match="changes a part of the original"):
            to(original, device="meta")
    assert closing.x.is_cpu and vars(labelled.label) == {"x": "text"}
    assert layer.weight.dtype == layer.weight.grad.dtype == torch.float32


def test_a_method_that_needs_more_than_a_device_is_not_used():
    @dataclasses.dataclass
    class Batch:
        x: object

        def to(self, device, dtype):
            pytest.fail("it was called")

    assert to(Batch(torch.ones(1)), device="meta").x.is_meta


def test_views_stay_tied_however_many_start_at_one_address():
    x = torch.ones(100)
    found = to([x[:n] for n in range(1, 101)] + [x[:n] for n in range(1, 101)], dtype="float64")
    assert len(set(map(id, found))) == 100 and found[99] is found[199]
    z = torch.ones(2, dtype=torch.complex64) * 1j
    assert [each[0].item() for each in to([z, z.conj()], dtype="complex128")] == [1j, -1j]


def test_an_own_method_is_used_however_far_away_the_tensors_are():
    class Far(Box):
        def to(self, device):
            self.x.x.x.x = self.x.x.x.x.to(device)

    original = Far(Box(Box(Box(torch.ones(1)))))
    original.labels = [Box(n) for n in range(20_000)]
    moved = to(original, device="meta")
    assert moved.x.x.x.x.is_meta and original.x.x.x.x.is_cpu
    assert moved.labels[-1] is original.labels[-1]


def test_the_parts_of_a_twin_link_back_to_the_twin():
    def family(count):
        parent = Outer([])
        parent.parts += [
            types.SimpleNamespace(x=torch.ones(1), parent=parent) for _ in range(count)
        ]
        return parent

    original = family(3)
    moved = to(original, device="meta")
    assert all(part.parent is moved and part.x.is_meta for part in moved.parts)
    assert all(part.parent is original and part.x.is_cpu for part in original.parts)
    few, many = family(100), family(1000)
    assert count_calls(lambda: to(many, device="meta")) < 12 * count_calls(
        lambda: to(few, device="meta")
    )


def test_skip_sets_back_a_slot_and_a_property_or_says_that_it_cannot():
    class Hidden:
        __slots__ = ("_y", "_z", "x")
        y = property(lambda self: self._y, lambda self, y: setattr(self, "_y", y))
        z = property(lambda self: self._z)

        def to(self, device):
            for name in self.__slots__:
                setattr(self, name, getattr(self, name).to(device))

    original = Hidden()
    original.x, original._y, original._z = torch.ones(3, 1).clone()
    moved = to(original, device="meta", skip=["x", "y"])
    assert moved.x is original.x and moved.y is original.y and moved.z.is_meta
    with pytest.raises(ExchangeError, match="its z cannot be set back"):
        to(original, device="meta", skip="z")


def test_a_long_ring_of_labels_passes_unless_any_part_of_it_would_change():
    ring = [Label(None) for _ in range(500)]
    for label, parent in zip(ring, ring[1:] + ring[:1], strict=True):
        label.parent = [parent]
    assert to([torch.ones(1), ring[0]], "numpy")[1] is ring[0]
    for far in (torch.ones(1), need("pandas").Series([1.0])):
        ring[250].parent[1:] = [far]
        with pytest.raises(ExchangeError, match=r"cyclic|deep"):
            to([ring[0]], "numpy")


@pytest.mark.parametrize("framework", [None, "torch"])
@pytest.mark.parametrize("dtype", ["U4", "S4", "O", "T", "datetime64[Y]"])
def test_a_copy_of_a_batch_has_its_own_arrays_of_labels(dtype, framework):
    years = numpy.array(["2001", "2002"], dtype)
    batch = {"x": numpy.ones(2), "years": years}
    assert to(batch, framework)["years"] is years
    copied = to(batch, framework, copy=True)["years"]
    assert copied.dtype == years.dtype and (copied == years).all()
    years[0] = years[1]
    assert copied[0] != copied[1]
