"""`to` on what other libraries give their users, and into modules that devctx does not know."""

import array
import types

import numpy
import pytest

import devctx
from devctx import DevctxWarning, ExchangeError, to

from ..support import need
from ..support.arrays import HOST_FRAMEWORKS, address, aligned, assert_same, read, sample

torch, jax, pandas, pyarrow = map(need, ("torch", "jax", "pandas", "pyarrow"))
transformers, strict = need("transformers"), need("array_api_strict")


def test_a_tokenizers_batch():
    tokenizers = need("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    batch = tokenizer(["b a"], return_tensors="pt")
    for moved in (to(batch, device="meta"), to({"enc": batch}, device="meta")["enc"]):
        assert type(moved) is type(batch) and moved.tokens() == ["b", "a"]
        assert all(x.is_meta for x in moved.values()) and batch.input_ids.is_cpu
    assert to(batch, "jax", dtype={"int64": "int32"}).input_ids.tolist() == [[2, 1]]
    assert to(lists := tokenizer("a"), device="meta") is lists


def test_a_models_output_with_its_cache():
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "vocab_size": 8, "n_positions": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).requires_grad_(False)
    output = model(torch.tensor([[1, 2]]), output_hidden_states=True)
    with pytest.warns(DevctxWarning, match=r"Cache at \['\w+'\]") as caught:
        moved = to(output, device="meta")
    assert len(caught) == 1 and type(moved) is type(output) and output.logits.is_cpu
    assert moved.logits.is_meta and moved["logits"].is_meta and moved.hidden_states[0].is_meta
    assert sum(moved[key] is output[key] for key in output) == 1


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_tensordict(device):
    tensordict = need("tensordict")
    data = tensordict.TensorDict({"a": torch.ones(3), "in": {"b": torch.ones(3, 2)}}, [3], device)
    data["label"] = "cat"
    moved = to([data], device="meta", dtype="float16")[0]
    assert type(moved) is type(data) and moved.batch_size == (3,) and moved["label"] == "cat"
    assert (moved["in", "b"].device.type, moved["a"].dtype) == ("meta", torch.float16)
    assert moved.device in (None, torch.device("meta")) and data["a"].is_cpu
    assert devctx.device_of(moved) == "meta"
    assert address(to(data, "numpy")["in"]["b"]) == data["in", "b"].data_ptr()


def test_a_flax_state():
    linen, optax, training = map(need, ("flax.linen", "optax", "flax.training.train_state"))
    layer = linen.Dense(2)
    params = need("flax.core").freeze(layer.init(jax.random.key(0), numpy.ones(3, "f")))
    state = training.TrainState.create(apply_fn=layer.apply, params=params, tx=optax.adam(0.1))
    moved = to(state, "torch")
    assert jax.tree.structure(moved) == jax.tree.structure(state) and moved.tx is state.tx
    assert {type(x) for x in jax.tree.leaves(moved)} <= {torch.Tensor, int}
    assert_same(moved.params["params"]["kernel"], read(params["params"]["kernel"]))


def test_a_flax_module_keeps_its_variables():
    nnx = need("flax.nnx")
    (moved,) = to([nnx.Linear(2, 2, rngs=nnx.Rngs(0))], "torch")
    assert type(moved.kernel) is nnx.Param and torch.is_tensor(*jax.tree.leaves(moved.kernel))
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    devctx.bridge(lambda module, x: module(x), "jax")(norm, torch.ones(4, 2))
    assert norm.mean[0] > 0


VALUES = aligned(numpy.array([1, 2, 3], "i4"))
SOURCES = {
    "series": lambda: pandas.Series(VALUES),
    "index": lambda: pandas.Index(VALUES),
    "nullable": lambda: pandas.Series(VALUES, dtype="Int32"),
    "chunked": lambda: pyarrow.chunked_array([VALUES[:1], VALUES[1:]]),
    "array": lambda: array.array("i", VALUES),
    "memoryview": lambda: memoryview(VALUES),
    "interface": lambda: types.SimpleNamespace(__array_interface__=VALUES.__array_interface__),
}


@pytest.mark.parametrize("target", HOST_FRAMEWORKS)
@pytest.mark.parametrize("source", SOURCES)
def test_host_data_is_converted_alone_and_is_a_label_in_a_container(source, target):
    x = SOURCES[source]()
    assert_same(to(x, target), VALUES)
    assert_same(to(x, target, dtype="float32"), VALUES.astype("f"))
    assert to([x], target)[0] is x and devctx.device_of(x) == "cpu"


@pytest.mark.parametrize("target", HOST_FRAMEWORKS)
def test_scalars_bytes_frames_and_booleans(target):
    assert_same(to(sample("float32").sum(), target), numpy.array(300, "f"))
    assert_same(to(b"ab", target), numpy.array([97, 98], "u1"))
    assert_same(to(pandas.DataFrame(sample("float32")), target), sample("float32"))
    assert_same(to(pyarrow.array([True, False]), target), numpy.array([True, False]))


def test_host_data_is_shared_only_where_that_is_safe():
    raw, text = bytearray(b"ab"), b"ab" + b"c"
    to(raw, "torch", copy=False)[0], to(text, "torch")[0] = 0, 0
    assert (raw, text[0]) == (b"\0b", 97)
    for copied in (text, numpy.float32(1), SOURCES["chunked"]()):
        with pytest.raises(ExchangeError, match="copy=None"):
            to(copied, "torch", copy=False)


def test_gaps_text_and_sparse_data_are_refused():
    sparse = need("scipy.sparse")
    for x, message in [
        (pandas.Series([2**60 + 1, None], dtype="Int64"), "null"),
        (pyarrow.chunked_array([[2**60 + 1, None]]), "null"),
        (pyarrow.table({"a": [2**60 + 1, None]}), "rounded"),
        (pandas.DataFrame({"a": [2**60 + 1], "b": [0.5]}), "rounded"),
        (pandas.Series([2**60 + 1, None], dtype="Int64").astype("category"), "rounded|dtype"),
        (pandas.Series(["a"]), "dtype"),
        (sparse.dok_array(numpy.eye(2)), "sparse"),
        (sparse.csr_array(numpy.eye(2)), "sparse"),
    ]:
        with pytest.raises(ExchangeError, match=message):
            to(x, "torch")
    for kind in (sparse.dok_array, sparse.csr_array):
        with pytest.warns(DevctxWarning, match=kind.__name__):
            to([kind(numpy.eye(2))], "torch")


def test_any_module_with_from_dlpack_is_a_target():
    x = torch.from_numpy(values := sample("float32"))
    result = to({"x": x.T}, strict)["x"]
    assert result.__array_namespace__() is strict
    assert address(numpy.from_dlpack(result)) == address(values)
    assert type(to(values, like=result)) is type(to(values, "array_api_strict")) is type(result)
    assert to(x, strict, dtype="int8").dtype == strict.int8
    assert address(numpy.from_dlpack(to(x, strict, copy=True))) != address(values)
    with pytest.raises(ExchangeError, match="requires gradients"):
        to(x.clone().requires_grad_(), strict)


def module_with(from_dlpack):
    module = types.ModuleType("consumer")
    module.from_dlpack = from_dlpack
    return module


def test_such_a_module_is_behind_the_same_checks():
    values, torchs = sample("float32"), module_with(torch.from_dlpack)
    for x in (values[::-1], aligned(values, 1), numpy.broadcast_to(values, (4, 6))):
        assert_same(y := to(x, torchs), x)
        assert address(y) != address(x)
        with pytest.raises(ExchangeError, match="copy=None"):
            to(x, torchs, copy=False)
    jaxs = module_with(jax.numpy.from_dlpack)
    assert_same(to(values[:, ::2], jaxs), values[:, ::2])
    with pytest.raises(ExchangeError, match="int64"):
        to(sample("int64"), jaxs)
