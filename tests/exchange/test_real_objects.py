"""`to` on what other libraries give their users, and into modules that devctx does not know."""

import array
import datetime
import types

import numpy
import pytest

import devctx
from devctx import DevctxWarning, ExchangeError, to

from ..support import need
from ..support.arrays import (
    HOST_FRAMEWORKS,
    address,
    aligned,
    assert_same,
    framework_of,
    read,
    sample,
)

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
    data.lock_()
    alone = to(data, device="meta")
    assert alone.is_locked and alone.device == torch.device("meta") and data["a"].is_cpu
    moved = to([data], device="meta", dtype="float16")[0]
    assert type(moved) is type(data) and moved.batch_size == (3,) and moved["label"] == "cat"
    assert (moved["in", "b"].device.type, moved["a"].dtype) == ("meta", torch.float16)
    assert moved.is_locked and moved["in"].is_locked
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


def nnx_with_pytrees():
    nnx = need("flax.nnx")
    if jax.tree_util.all_leaves([nnx.Dropout(0.5)]):
        pytest.skip("this flax's modules are not pytrees")
    return nnx


def test_a_flax_module_with_dropout_gives_no_warning():
    nnx = nnx_with_pytrees()
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    moved = to(model, device="cpu:1")
    assert devctx.device_of(moved) == "cpu:1" and devctx.device_of(model) == "cpu"
    assert moved(jax.numpy.ones(2)).shape == (2,)
    halved = to(model, dtype={"floating": "bfloat16"})
    assert halved.layers[0].kernel.dtype == "bfloat16"


def test_a_flax_module_keeps_its_variables():
    nnx = nnx_with_pytrees()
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
def test_host_data_is_converted_alone_and_in_a_container(source, target):
    x = SOURCES[source]()
    assert_same(to(x, target), VALUES)
    assert_same(to(x, target, dtype="float32"), VALUES.astype("f"))
    assert_same(to({"x": [x]}, target)["x"][0], VALUES)
    assert to([x])[0] is x and devctx.device_of(x) == devctx.device_of([x]) == "cpu"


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


def test_gaps_and_rounded_integers_are_refused_alone_and_in_a_container():
    polars, gap = need("polars"), [1, None, 2**53 + 1]
    for x, message in [
        (pandas.Series(gap, dtype="Int64"), "null"),
        (pandas.Series(gap, dtype="int64[pyarrow]"), "null"),
        (pandas.Series([True, None], dtype="boolean"), "null"),
        (pandas.Series([1, None], dtype="Int8").astype("category"), "null"),
        (pandas.DataFrame({"a": pandas.array([1, None], "Int8"), "b": 0.5}), "null"),
        (pyarrow.array(gap), "null"),
        (pyarrow.chunked_array([gap]), "null"),
        (pyarrow.table({"a": [1, None]}), "null"),
        (polars.Series(gap), "null"),
        (polars.Series([True, None]), "null"),
        (polars.Series([[1, None]], dtype=polars.Array(polars.Int64, 2)), "null"),
        (polars.DataFrame({"a": [1, None]}), "null"),
        (pandas.DataFrame({"a": [2**60 + 1], "b": [0.5]}), "rounded"),
        (polars.DataFrame({"a": [2**60 + 1], "b": [0.5]}), "rounded"),
    ]:
        for given in (x, {"x": x}):
            with pytest.raises(ExchangeError, match=message):
                to(given, "torch")


def test_columns_and_tables_of_text_dates_or_objects_are_labels():
    polars, dates = need("polars"), pandas.date_range("2020", periods=2)
    labels = [numpy.array(["a"]), numpy.array([None]), numpy.zeros(1, "U1,f"), dates.to_numpy()]
    labels += [dates, pandas.Series(["a", None]), pandas.Series(["a"], dtype="category")]
    labels += [pandas.DataFrame({"a": ["x"], "b": [1]}), pandas.Series(dates), dates[0]]
    labels += [pyarrow.array(["a", None]), pyarrow.table({"a": ["x"]}), pyarrow.scalar(1)]
    labels += [polars.Series(["a", None]), polars.DataFrame({"a": ["x"], "b": [1]})]
    for options in ({}, {"dtype": "float32"}, {"copy": False}):
        x, *passed = to([sample("float32"), *labels], "torch", **options)
        assert torch.is_tensor(x) and list(map(id, passed)) == list(map(id, labels))
    assert devctx.device_of([torch.ones(1, device="meta"), *labels]) == "meta"
    with pytest.raises(ExchangeError, match="dtype"):
        to(pandas.Series(["a"]), "torch")


@pytest.mark.parametrize("framework", [None, "torch"])
def test_a_copy_of_a_batch_has_its_own_tables_and_columns_of_text(framework):
    polars, columns = need("polars"), {"a": ["x"], "b": [1]}
    labels = [pandas.DataFrame(columns), pandas.Series(["x"]), polars.DataFrame(columns)]
    labels += [polars.Series(["x"]), pyarrow.table(columns), pyarrow.array(["x"])]
    copies = to(labels, framework, copy=True)
    assert [x.equals(y) for x, y in zip(copies, labels, strict=True)] == [True] * 6
    labels[0].loc[0, "b"], labels[1][0], labels[2][0, "b"], labels[3][0] = 2, "y", 2, "y"
    assert [x.equals(y) for x, y in zip(copies[:4], labels, strict=False)] == [False] * 4


def test_a_copy_of_a_batch_has_its_own_categories_and_passes_what_cannot_be_copied():
    labels = [pandas.Categorical(["a", "b"]), memoryview(b"ab").cast("c")]
    categories, view = to(labels, copy=True)
    labels[0][0] = "b"
    assert list(categories) == ["a", "b"] and view is labels[1]


def test_numeric_tables_convert():
    polars, columns = need("polars"), {"a": [1, 2], "b": [0.5, 1.5], "c": [True, False]}
    tables = [pandas.DataFrame(columns), polars.DataFrame(columns), pyarrow.table(columns)]
    tables.append(pandas.DataFrame(columns).convert_dtypes())
    for each in to(tuple(tables), "torch"):
        assert each.tolist() == [[1, 0.5, 1], [2, 1.5, 0]]
    assert to(polars.Series([0.5, None]), "torch").isnan().tolist() == [False, True]


def test_a_graph_batch_is_moved_by_its_own_method():
    data = need("torch_geometric.data")
    graph = data.Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]]))
    batch = data.Batch.from_data_list([graph, graph])
    for moved in (to(batch, device="meta"), to({"g": batch}, "torch", device="meta")["g"]):
        assert type(moved) is type(batch) and moved.num_graphs == 2
        assert moved.x.is_meta and moved.edge_index.is_meta and devctx.device_of(moved) == "meta"
    assert batch.x.is_cpu and devctx.device_of(batch) == "cpu"


def test_a_vector_environments_step():
    environments = need("gymnasium").make_vec("CartPole-v1", 2, vectorization_mode="sync")
    environments.reset(seed=0)
    step = environments.step(numpy.array([0, 1]))
    step[4]["names"] = numpy.array(["a", None])
    *found, info = to(step, "torch", dtype={"floating": "float32"})
    assert [x.dtype for x in found] == [torch.float32] * 2 + [torch.bool] * 2
    assert found[0].tolist() == step[0].tolist() and info["names"] is step[4]["names"]


def test_an_optimizers_state_without_its_steps():
    net = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    moved = to(optimizer.state_dict(), device="meta", dtype={"floating": "bfloat16"}, skip="step")
    first = moved["state"][0]
    assert (first["exp_avg"].dtype, first["exp_avg"].is_meta) == (torch.bfloat16, True)
    assert first["step"] is optimizer.state[net.weight]["step"]


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_data_set_of_scikit_learns(as_frame):
    iris = need("sklearn.datasets").load_iris(as_frame=as_frame)
    moved = to(iris, "torch", dtype={"floating": "float32"})
    assert type(moved) is type(iris) and moved.target_names is iris.target_names
    assert (moved.data.shape, moved.data.dtype) == ((150, 4), torch.float32)
    assert moved.target.tolist() == iris.target.tolist() and not torch.is_tensor(iris.data)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_anndatas_sparse_layer():
    counts = need("scipy.sparse").random(4, 6, 0.5, "csr", "float32", random_state=0)
    data = need("anndata").AnnData(counts, layers={"counts": counts})
    moved = to(dict(data.layers), "torch")["counts"]
    assert (
        moved.layout == torch.sparse_csr and moved.to_dense().tolist() == counts.toarray().tolist()
    )
    assert data.layers["counts"] is counts


@pytest.mark.filterwarnings("ignore")
def test_a_meta_tensor_of_monais_keeps_its_class_and_its_facts():
    x = need("monai.data").MetaTensor(torch.ones(2, dtype=torch.float64), meta={"name": "scan"})
    for options in ({"copy": True}, {"dtype": "float32"}, {"dtype": "float16"}, {"dtype": "int8"}):
        y = to({"x": x}, **options)["x"]
        assert type(y) is type(x) and y.meta["name"] == "scan" and y.tolist() == [1, 1]
        assert y.data_ptr() != x.data_ptr()
    assert address(to(x, "numpy")) == x.data_ptr()


def test_a_namespace_of_array_api_compats_means_its_framework():
    for name in ("numpy", "torch"):
        namespace = need(f"array_api_compat.{name}")
        assert framework_of(to(jax.numpy.ones(2), namespace)) == name
    assert torch.is_tensor(to(sample("bfloat16")[::-1], namespace))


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


def test_skip_reaches_inside_a_graph_of_several_node_types():
    graph = need("torch_geometric").data.HeteroData()
    graph["user"].x, graph["user"].y, graph["item"].x = torch.ones(3, 2).clone()
    moved = to(graph, device="meta", skip="y")
    assert moved["user"].x.is_meta and moved["user"].y is graph["user"].y
    moved = to(graph, device="meta", skip="user")
    assert moved["item"].x.is_meta and moved["user"].x.is_cpu and graph["item"].x.is_cpu


def test_a_graph_says_that_it_leaves_numpys_arrays_behind():
    graph = need("torch_geometric").data.Data(x=torch.ones(2), pos=numpy.ones(2))
    with pytest.warns(DevctxWarning, match="not torch's"):
        assert to(graph, device="meta").x.is_meta


def test_what_a_graph_holds_stays_where_it_is_and_keeps_its_lock():
    data = need("torch_geometric").data.Data
    locked = need("tensordict").TensorDict({"a": torch.ones(1)}).lock_()
    graph = data(x=torch.ones(1), parts=(data(x=torch.ones(1), y=torch.ones(1)),))
    moved = to(graph, device="meta", skip="y")
    assert moved.parts[0].x.is_meta and moved.parts[0].y.is_cpu and graph.parts[0].x.is_cpu

    class Own(types.SimpleNamespace):
        def to(self, device):
            return Own(inner=self.inner.to(device))

    assert to(Own(inner=locked), device="meta").inner.is_locked


@pytest.mark.parametrize("values", [[1, None, 7], [True, None, False]])
def test_gaps_in_arrows_dictionary_columns_are_refused(values):
    table = pyarrow.table({"a": pyarrow.array(values).dictionary_encode()})
    for source in (table, table["a"], {"column": table["a"]}):
        with pytest.raises(ExchangeError, match="null values"):
            to(source, "torch")


def test_arrows_scalars_and_lists_and_a_table_with_text_are_labels():
    labels = [pyarrow.array(["cat"])[0], pyarrow.scalar(b"ab"), pyarrow.array([[1, 2], [3]])]
    labels.append(pyarrow.table({"n": [1, None], "name": ["a", "b"]}))
    assert to(labels, "torch") is labels


def test_a_struct_of_integers_and_floats_converts_unless_that_rounds():
    polars = need("polars")
    assert to(polars.Series([{"a": 1, "b": 0.5}]), "torch").tolist() == [[1, 0.5]]
    with pytest.raises(ExchangeError, match="rounded"):
        to(polars.Series([{"a": 2**53 + 1, "b": 0.5}]), "torch")


def test_an_arrow_column_is_an_index_too():
    with pytest.raises(ExchangeError, match="is an index"):
        to({"edge_index": pyarrow.array([3])}, "torch", dtype="float32")


@pytest.mark.parametrize("column", [["x", "y"], [datetime.date(2020, 1, 1)] * 2])
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("asked", [{"framework": "numpy"}, {"device": "cpu"}, {"copy": True}])
def test_a_table_with_labels_is_refused_by_itself_and_passes_in_a_batch(library, column, asked):
    make = getattr(need(library), "table" if library == "pyarrow" else "DataFrame")
    table = make({"a": [1.0, 2.0], "b": column})
    with pytest.raises(ExchangeError, match="Select its numeric columns"):
        to(table, **asked)
    (passed,) = to([table], **asked)
    assert passed.equals(table) and (passed is table) != ("copy" in asked and library != "pyarrow")


@pytest.mark.parametrize("asked", [{"detach": True}, {"dtype": {"floating": "float16"}}])
def test_a_table_in_a_batch_stays_one_if_nothing_in_it_changes(asked):
    table = pandas.DataFrame({"id": [1], "n": [2]})
    assert to({"table": table}, **asked)["table"] is table


def test_each_column_of_a_table_in_a_batch_is_cast():
    table = pandas.DataFrame({"a": numpy.float32([1]), "b": numpy.int16([30000])})
    assert (2 * to([table], dtype="float32")[0]).tolist() == [[2, 60000]]
