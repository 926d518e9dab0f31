"""`bridge` between every caller and callee on the host."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy
import pytest
from numpy.testing import assert_allclose

import devctx
from devctx import DevctxError, bridge

from ..support import eventually, need, paddle_or_none
from ..support.arrays import address, framework_of, make, read, sample

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
jnp = jax.numpy
XP = {"torch": torch, "jax": jnp, "paddle": paddle, "numpy": numpy}
PAIRS = [(a, b) for a, b in itertools.product(["torch", "jax", "paddle"], XP) if a != b]
X = numpy.array([0.5, -1.0, 2.0], "f")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def gradients(caller, loss, *values):
    """The gradient of ``loss`` for each of the values, by the caller's own autodiff."""
    arrays = [make(caller, value.copy()) for value in values]
    if caller == "jax":
        return list(map(read, jax.grad(loss, range(len(arrays)))(*arrays)))
    for array in arrays:
        array.requires_grad_() if caller == "torch" else setattr(array, "stop_gradient", False)
    loss(*arrays).backward()
    return [0 * v if x.grad is None else read(x.grad) for x, v in zip(arrays, values, strict=True)]


def square(callee, **options):
    backward = (lambda grad, x: 2 * x * grad) if callee == "numpy" else None
    return bridge(lambda x: x * x, callee, **{"backward": backward} | options)


@pytest.mark.parametrize(("caller", "callee"), PAIRS)
def test_several_inputs_and_outputs_of_every_sort(caller, callee):
    def fn(x, index, y, unused, power, *, label):
        assert (framework_of(x), framework_of(index), power, label) == (callee, callee, 3, "text")
        return {"picked": x[index] ** power, "pair": ((x * y).sum(), x + y), "best": x.argmax()}

    def backward(grad, x, index, y, unused, power, *, label):
        assert grad["best"] is None and not grad["pair"][1].any()
        for_x = grad["pair"][0] * y
        numpy.add.at(for_x, index, grad["picked"] * power * x[index] ** (power - 1))
        return for_x, None, grad["pair"][0] * x, None, None

    bridged = bridge(fn, callee, backward=backward if callee == "numpy" else None)

    def loss(x, y, unused):
        out = bridged(x, make(caller, numpy.array([2, 0])), y, unused, 3, label="text")
        assert int(out["best"]) == 2
        return out["picked"].sum() + 10 * out["pair"][0]

    for_x, for_y, for_unused = gradients(caller, loss, X, X + 1, X)
    assert_allclose(for_x, 3 * X**2 * [1, 0, 1] + 10 * (X + 1))
    assert_allclose(for_y, 10 * X)
    assert not for_unused.any()


@pytest.mark.parametrize(("caller", "callee"), PAIRS)
def test_complex_gradients_follow_the_callers_convention(caller, callee):
    z = numpy.array([1 + 2j, -0.5j], "F")
    backward = (lambda grad, z: grad * (2 * z).conj()) if callee == "numpy" else None
    xp = XP[caller]

    def through(fn):
        return gradients(caller, lambda z: (xp.real(fn(z)) + 3 * xp.imag(fn(z))).sum(), z)

    assert_allclose(through(square(callee, backward=backward)), through(lambda z: z * z))


@pytest.mark.parametrize(("caller", "callee"), [pair for pair in PAIRS if pair[1] != "jax"])
def test_a_write_to_an_argument_raises_and_corrupts_nothing(caller, callee):
    def fn(x):
        x[:] = x * 2
        return x * 1

    bridged = bridge(fn, callee, backward=(lambda g, x: 2 * g) if callee == "numpy" else None)

    def loss(x):
        with pytest.raises(Exception, match=r"read-only|wrote to one of its arguments"):
            bridged(x)
        return (x * x).sum()

    assert_allclose(gradients(caller, loss, X)[0], 2 * X)


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize(("caller", "callee"), [pair for pair in PAIRS if pair[0] != "jax"])
def test_outputs_alias_neither_an_input_nor_each_other(caller, callee, readonly):
    def fn(x):
        y = x + 1
        return x, x[1:], y, y

    x = make(caller, sample("float32", (16,)))
    outputs = bridge(fn, callee, readonly=readonly)(x)
    for position, output in enumerate(outputs):
        output[:] = -position - 1
    assert_allclose(read(x), sample("float32", (16,)))
    assert [read(y)[0] for y in outputs] == [-1, -2, -3, -4]


@pytest.mark.parametrize("callee", ["jax", "paddle"])
def test_writing_to_an_output_does_not_corrupt_the_gradient(callee):
    exp = bridge(XP[callee].exp, callee)
    assert_allclose(
        gradients("torch", lambda x: exp(x).mul_(2).sum(), X)[0], 2 * numpy.exp(X), 1e-6
    )


@pytest.mark.parametrize("caller", ["torch", "paddle"])
def test_an_input_changed_before_the_backward_pass_is_an_error(caller):
    def loss(x):
        h = x * 1
        y = square("numpy")(h)
        h.add_(h)
        return y.sum()

    with pytest.raises(Exception, match=r"in.?place"):
        gradients(caller, loss, X)


@pytest.mark.parametrize("callee", ["numpy", "jax", "paddle"])
def test_an_input_is_shared_where_that_is_safe_and_an_output_never(callee):
    seen = []

    def fn(x):
        seen.extend([x, x + 1])
        return seen[-1]

    x = torch.from_numpy(sample("float32"))
    y = bridge(fn, callee, readonly=callee == "paddle")(x)
    assert address(seen[0]) == x.data_ptr()
    assert address(seen[1]) != y.data_ptr()


@pytest.mark.parametrize("caller", ["torch", "jax"])
def test_a_random_paddle_callee_runs_once_in_eager_code(caller):
    dropped = []

    def fn(x):
        dropped.append(paddle.rand([3]))
        return x * dropped[-1]

    (grad,) = gradients(caller, lambda x: bridge(fn, "paddle")(x).sum(), X)
    assert len(dropped) == 1
    assert_allclose(grad, read(dropped[0]))


def test_the_callees_graph_is_freed_with_torchs():
    values = sample("float32")
    alive = weakref.ref(values.base)
    constant = [devctx.to(values, "jax", readonly=True)]
    loss = bridge(lambda x: x * constant.pop(), "jax")(torch.ones(4, 6, requires_grad=True)).sum()
    del values
    gc.collect()
    assert alive() is not None
    loss.backward()
    assert eventually(lambda: alive() is None)


def test_integers_are_narrowed_for_jax_only_when_nothing_is_lost():
    double = bridge(lambda n: n * 2, "jax")
    assert double(torch.tensor([3])).tolist() == [6]
    with pytest.raises(devctx.ExchangeError, match="jax_enable_x64"):
        double(torch.tensor([2**40 + 1]))
    with pytest.raises(devctx.ExchangeError, match="jax_enable_x64"):
        double(torch.ones(1, dtype=torch.float64))


def test_calls_that_need_no_bridge_or_no_gradient():
    x = torch.ones(2, requires_grad=True)
    assert square("torch")(x).grad_fn.name() == "MulBackward0"
    square("torch", backward=lambda g, x: 7 * g)(x).sum().backward()
    assert x.grad.tolist() == [7, 7]
    assert type(square("torch")(X)) is numpy.ndarray
    with torch.no_grad():
        assert not square("jax")(x).requires_grad
    with torch.inference_mode():
        assert square("jax")(torch.ones(1)).tolist() == [1]
    assert bridge(lambda x, c: x * c, "jax")(x, X[:2]).tolist() == [0.5, -1]


def test_a_bridge_can_be_copied_and_pickled():
    bridged = bridge(numpy.negative, "numpy")
    for twin in (copy.deepcopy(bridged), pickle.loads(pickle.dumps(bridged))):
        assert twin(torch.ones(1)).tolist() == [-1]


def jax_fn(x, scale):
    return jnp.tanh(x) * scale, x.argmax()


TRANSFORMS = {
    "grad": jax.grad,
    "vmap": jax.vmap,
    "vmap grad": lambda f: jax.vmap(jax.grad(f)),
    "grad vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
    "jacrev": lambda f: jax.jacrev(lambda x: jnp.stack([f(x), 2 * f(x)])),
    "jit": jax.jit,
    "jit grad": lambda f: jax.jit(jax.grad(f)),
    "grad jit": lambda f: jax.grad(jax.jit(f)),
    "jit vmap grad": lambda f: jax.jit(jax.vmap(jax.grad(f))),
    "jit scan grad": lambda f: jax.grad(
        lambda x: jax.lax.scan(lambda c, r: (c + f(r), 0), 0.0, x)[0]
    ),
}


@pytest.mark.parametrize("callee", ["torch", "paddle"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_jaxs_transforms(name, callee):
    def fn(x, scale):
        return XP[callee].tanh(x) * scale, x.argmax()

    bridged = bridge(fn, callee, out_like=jax_fn if "jit" in name else None)

    def through(fn):
        return TRANSFORMS[name](lambda x: fn(x, 2.0)[0].sum() + fn(x, 2.0)[1])(jnp.stack([X, -X]))

    assert_allclose(through(bridged), through(jax_fn), rtol=1e-5)


def test_the_callee_is_on_the_device_again_in_jaxs_thread():
    seen = []

    def fn(x):
        seen.append(str(devctx.current_device()))
        return x

    with devctx.device("cpu:1"):
        f = jax.jit(jax.grad(bridge(fn, "torch", out_like=lambda x: x)))
        assert f(1.0) == 1
    assert set(seen) == {"cpu:1"}


def compiled(function, **options):
    return torch.compile(lambda *args: function(*args), **{"backend": "aot_eager"} | options)


@pytest.mark.parametrize("caller", ["torch", "jax", "paddle"])
@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (None, "needs backward="),
        (lambda g, x, y: g, "backward has the wrong count: 1, against 2 for the inputs"),
        (lambda g, x, y: (g, g, g), "backward has the wrong count: 3, against 2"),
        (lambda g, x, y: (g, g[:2]), r"input 1 has the wrong shape: \(2,\), where .* \(3,\)"),
        (lambda g, x, y: (g.astype("i"), g), "input 0 has the wrong dtype: int32"),
        (lambda g, x, y: (g, 1.0), "input 1 holds 1.0, which is not an array"),
    ],
)
def test_a_wrong_backward(caller, backward, message):
    add = bridge(numpy.add, "numpy", backward=backward)
    with pytest.raises(Exception, match=message):
        gradients(caller, lambda x, y: add(x, y).sum(), X, X)


@pytest.mark.parametrize("caller", ["torch", "jax"])
@pytest.mark.parametrize(
    ("out_like", "message"),
    [
        (lambda x: (x, x), "wrong count: a single value, against 2 for out_like"),
        (lambda x: x[1:], r"wrong shape: \(2,\), where the output has \(3,\)"),
        (lambda x: x > 0, "wrong dtype: bool, where the output has float32"),
    ],
)
def test_a_wrong_out_like(caller, out_like, message):
    f = square("numpy", out_like=out_like)
    f = compiled(f, fullgraph=True) if caller == "torch" else jax.jit(f)
    with pytest.raises(Exception, match=message):
        read(f(make(caller, X)))


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be callable"):
        bridge("jax", numpy.add)
    with pytest.raises(ValueError, match="Did you mean 'jax'"):
        bridge(numpy.add, "jaks")
    with pytest.raises(TypeError, match="needs an array"):
        square("jax")(2.0)
    by_name = bridge(lambda x, y: x * y, "numpy", backward=lambda g, x, y: g * y)
    with pytest.raises(DevctxError, match="keyword"):
        gradients("torch", lambda x: by_name(x, y=x).sum(), X)


def test_nested_inputs_with_a_hand_written_backward():
    def backward(grad, pair, scale):
        return {"b": grad * pair["a"] * scale, "a": grad * pair["b"] * scale}, None

    product = bridge(lambda pair, scale: pair["a"] * pair["b"] * scale, "numpy", backward=backward)
    found = gradients("torch", lambda a, b: product({"a": a, "b": b}, 2).sum(), X, X + 1)
    assert_allclose(found, [2 * (X + 1), 2 * X])


def test_compiled_with_python_arguments_and_several_outputs():
    def fn(x, count, scale, mode, extra):
        assert (mode, extra) == ("it's", {"k": (None, True)})
        return {"head": x[:count].T * scale, "best": x.argmax(), "same": x}

    def out_like(x, count, *_):
        return {"head": x[:count].T, "best": x.new_empty((), dtype=torch.int32), "same": x}

    bridged = bridge(fn, "jax", out_like=out_like)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def f(x):
        out = bridged(x, x.shape[0] - 1, 0.5, "it's", {"k": (None, True)})
        return out["head"].sum() + out["best"]

    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (4, 7):
            x = torch.ones(rows, 3, requires_grad=True)
            f(x).backward()
            assert x.grad[:, 0].tolist() == [0.5] * (rows - 1) + [0]


def test_compiled_without_out_like_runs_eagerly_or_says_so():
    f = square("numpy")
    assert_allclose(gradients("torch", lambda x: compiled(f)(x).sum(), X)[0], 2 * X)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="out_like"):
        compiled(f, fullgraph=True)(torch.ones(2))


@pytest.mark.parametrize("caller", ["torch", "jax"])
@pytest.mark.parametrize("callee", ["paddle", "numpy"])
def test_out_like_is_matched_by_key_and_not_by_order(caller, callee):
    backward = (lambda g, x: 2 * g["a"] + 100 * g["b"]) if callee == "numpy" else None

    def run(out_like):
        f = bridge(
            lambda x: {"b": x * 100, "a": x * 2}, callee, backward=backward, out_like=out_like
        )
        return compiled(f, fullgraph=True) if caller == "torch" else jax.jit(f)

    f = run(lambda x: {"a": x, "b": x})
    assert_allclose(read(f(make(caller, X))["a"]), 2 * X)
    assert_allclose(gradients(caller, lambda x: f(x)["a"].sum(), X)[0], 2)
    for wrong, message in [
        (lambda x: {"a": x, "c": x}, "wrong keys"),
        (lambda x: {"a": x, "b": None}, "None"),
    ]:
        with pytest.raises(Exception, match=message):
            read(run(wrong)(make(caller, X))["a"])


def test_saved_tensor_hooks_do_not_make_a_paddle_callee_run_again():
    x = torch.ones(64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        y = bridge(paddle.nn.functional.dropout, "paddle")(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("callee", ["numpy", "jax"])
def test_another_frameworks_argument_may_change_before_the_backward_pass(callee):
    backward = (lambda g, x, w: (g * w, None)) if callee == "numpy" else None
    x, weights = torch.ones(16, requires_grad=True), sample("float32", (16,))
    y = bridge(lambda x, w: x * w, callee, backward=backward)(x, weights)
    weights[:] = 0
    y.sum().backward()
    assert_allclose(x.grad, sample("float32", (16,)))


def test_a_backward_pass_that_compiled_code_starts_is_not_compiled():
    compiled = []

    def backward(grad, x):
        compiled.append(torch.compiler.is_compiling())
        return 2 * x * grad

    x = torch.full([1], 3.0, requires_grad=True)
    y = square("numpy", backward=backward)(x)
    torch.compile(lambda y: y.backward(), backend="eager")(y)
    assert (x.grad.item(), compiled) == (6, [False])


def test_a_broadcast_gradient_is_made_dense_for_paddle():
    x = paddle.to_tensor(X, stop_gradient=False)
    bridge(lambda x: x.sum(), "torch")(x).backward()
    assert x.grad.strides == [1]


def test_jax_differentiates_python_and_numpy_inputs_also_in_inference_mode():
    sin = bridge(torch.sin, "torch")
    with torch.inference_mode():
        assert jax.grad(sin)(0.0) == 1
    assert_allclose(jax.grad(lambda x: sin(x).sum())(X), numpy.cos(X), 1e-6)
    assert jax.vmap(sin)(jnp.zeros((0, 2))).shape == (0, 2)


@pytest.mark.filterwarnings("ignore")
def test_torchs_other_tracers_never_record_a_constant():
    from torch.fx.experimental.proxy_tensor import make_fx

    class Model(torch.nn.Module):
        def forward(self, x):
            return f(x)

    f, one = square("numpy", out_like=lambda x: x), torch.ones(1)
    for traced in (make_fx(Model())(one), torch.export.export(Model(), (one,)).module()):
        assert traced(3 * one).tolist() == [9]
    if hasattr(torch.jit, "trace"):
        with pytest.raises(DevctxError, match=r"torch\.jit"):
            torch.jit.trace(Model(), one)
    f = square("numpy")
    with pytest.raises(DevctxError, match="out_like"):
        make_fx(Model())(one)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("readonly", [False, True])
def test_the_direct_way_gives_what_the_general_one_does(readonly, several, create_graph):
    def fn(x, scale, index, w):
        assert not x.flags.writeable
        y = x[index] * w * scale
        return {"y": y, "best": y.argmax()} if several else y

    def backward(grad, x, scale, index, w):
        if several:
            assert grad["best"] is None
            grad = grad["y"]
        return (grad * w * scale)[index], 0, None, (grad * x[index] * scale).sum(dtype="d")

    def run(index):
        x, w = torch.tensor(X, requires_grad=True), torch.nn.Parameter(torch.tensor(3.0))
        y = bridge(fn, "xp", backward=backward, readonly=readonly)(x, 2, index, w)
        y = y["y"] if several else y
        found = torch.autograd.grad(y.sum(), (x, w), create_graph=create_graph)
        return y.grad_fn.name(), [(each.tolist(), each.dtype) for each in (y, *found)]

    (direct, ours), (general, theirs) = run(torch.tensor([2, 1, 0])), run([2, 1, 0])
    assert (direct, general) == ("_WithBackwardBackward", "_PlainNodeBackward") and ours == theirs


@pytest.mark.parametrize("caller", ["torch", "jax", "paddle"])
def test_a_python_number_cannot_carry_a_hand_written_gradient(caller):
    loss = bridge(lambda x: float((x**2).sum()), "numpy", backward=lambda g, x: 2 * g * x)
    with pytest.raises(DevctxError, match=r"returns an array, not 5\.25"):
        gradients(caller, lambda x: loss(x) + x.sum(), X)


RULES = {
    "autodiff": ("jax", {}),
    "adjoint": ("numpy", {"adjoint": lambda y: y}),
    "backward": ("numpy", {"backward": lambda g, x: g}),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("way", ["torch", "paddle", "torch.func", "torch.compile"])
def test_a_parameter_of_the_callers_does_not_lose_its_gradient_in_the_function(way, rule):
    (callee, options), caller = RULES[rule], way.partition(".")[0]
    weight = make(caller, X).requires_grad_()
    scale = bridge(lambda x: x * devctx.to(weight, callee), callee, out_like=lambda x: x, **options)
    call = scale
    if way == "torch.func":
        call = torch.func.grad(lambda x: scale(x).sum())
    elif way == "torch.compile":
        call = torch.compile(scale, backend="aot_eager", fullgraph=True)
    with pytest.raises(devctx.ExchangeError, match="requires gradients"):
        call(make(caller, X).requires_grad_())
    with XP[caller].no_grad():
        assert_allclose(read(scale(make(caller, X))), X * X)


@pytest.mark.parametrize("options", [{}, RULES["adjoint"][1], RULES["backward"][1]])
@pytest.mark.parametrize("caller", ["torch", "paddle"])
def test_a_result_that_is_in_the_callers_graph_is_not_cut_from_it(caller, options):
    weight = make(caller, X).requires_grad_()
    scale = bridge(lambda x: make(caller, x.copy()) * weight, "numpy", **options)
    with pytest.raises(devctx.ExchangeError, match="gradients, which would be lost"):
        scale(make(caller, X))
    with XP[caller].no_grad():
        assert_allclose(read(scale(make(caller, X))), X * X)


@pytest.mark.parametrize("caller", ["torch", "jax", "paddle"])
def test_a_python_number_beside_an_array_is_not_taken_for_its_own_cotangent(caller):
    seen = []

    def backward(grad_out, x):
        seen.append(grad_out[1:])
        return 2 * grad_out[0]

    both = bridge(lambda x: (2 * x, float(x @ x), "text"), "numpy", backward=backward)
    assert_allclose(gradients(caller, lambda x: both(x)[0].sum(), X)[0], 2)
    assert seen == [(None, "text")]
