"""What real training code does to a bridge: buffers, checkpoints, parameters and plain values."""

import enum
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from devctx import DevctxError, bridge

from ..support import need, paddle_or_none, python
from ..support.arrays import make, read
from .test_bridge import XP, X, gradients

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
checkpoint = need("torch.utils.checkpoint").checkpoint
jnp, nn = jax.numpy, torch.nn


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def same(x, *_):
    return x


# What a bridge keeps and gives


@pytest.mark.parametrize("readonly", [False, True])
def test_a_graph_does_not_read_a_buffer_that_the_compiler_reuses(readonly):
    f = bridge(lambda x: jnp.sin(x) * x, "jax", out_like=same, readonly=readonly)

    def loss(x):
        return (f(checkpoint(lambda x: (x * 2).cos(), x, use_reentrant=False)) * 3).exp().sum()

    values = numpy.linspace(-1, 1, 64, dtype="f")
    assert_allclose(*(gradients("torch", g, values) for g in (torch.compile(loss), loss)), 1e-4)


def test_the_compiler_does_not_write_into_the_callees_table():
    table = torch.ones(64).numpy()
    f = bridge(lambda x: table, "numpy", out_like=same)
    step = torch.compile(lambda x: x + f(x))
    assert [step(torch.ones(64))[0].item() for _ in range(3)] == [2, 2, 2]


@pytest.mark.parametrize("caller", ["torch", "jax", "paddle"])
def test_a_buffer_that_the_callee_fills_again(caller):
    buffer = torch.ones(3).numpy()
    f = bridge(
        lambda x: numpy.multiply(x, 2, out=buffer),
        "numpy",
        backward=lambda grad, x: numpy.multiply(grad, 2, out=buffer),
    )
    first, _ = f(make(caller, X)), f(make(caller, X + 1))
    assert_array_equal(read(first), 2 * X)
    found = gradients(caller, lambda x, y: (f(x) + 5 * f(y)).sum(), X, X)
    assert_array_equal(found, [[2] * 3, [10] * 3])


# A second run


def random_numpy(draw):
    masks = []

    def fn(x):
        masks.append(2 * (draw(x.shape) < 0.5).astype("f"))
        return x * masks[-1]

    return bridge(fn, "numpy", backward=lambda grad, x: grad * masks[-1], out_like=same)


DROPOUTS = {
    "paddle": lambda: bridge(paddle.nn.functional.dropout, "paddle", out_like=same),
    "torch": lambda: bridge(nn.functional.dropout, "torch", out_like=same),
    "numpy": lambda: random_numpy(numpy.random.random),
    "own generator": lambda: random_numpy(numpy.random.default_rng(0).random),
}


def recompute(function, x, **how):
    return need("paddle.distributed.fleet.utils").recompute(function, x, **how)


CHECKPOINTS = {
    "torch": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "torch reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "paddle": lambda f, x: recompute(f, x, preserve_rng_state=False),
}


@pytest.mark.parametrize("callee", DROPOUTS)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_an_eager_checkpoint_gets_the_first_runs_mask_or_an_error(kind, callee):
    caller, dropout, outputs = kind.split()[0], DROPOUTS[callee](), []
    if caller == callee:
        pytest.skip("the function is called as it is")

    def loss(x):
        outputs.append(CHECKPOINTS[kind](lambda x: dropout(x) ** 2, x))
        return outputs[-1].sum()

    for _ in range(3):  # The same input each time, and a new mask.
        if callee == "own generator":
            with pytest.raises(Exception, match="run a second time"):
                gradients(caller, loss, numpy.ones(256, "f"))
        else:
            assert_array_equal(
                gradients(caller, loss, numpy.ones(256, "f"))[0], 2 * read(outputs[-1])
            )
    assert not numpy.array_equal(read(outputs[0]), read(outputs[1]))


def test_the_same_input_twice_in_a_checkpoint_is_right_or_raises():
    dropout, double = DROPOUTS["numpy"](), bridge(lambda x, n: n * x, "jax")
    run = CHECKPOINTS["torch"]
    with pytest.raises(DevctxError, match="for the same inputs"):
        gradients(
            "torch", lambda x: run(lambda x: dropout(x) * dropout(x), x).sum(), numpy.ones(64, "f")
        )
    (found,) = gradients("torch", lambda x: run(lambda x: double(x, 2) * double(x, 3), x).sum(), X)
    assert_allclose(found, 12 * X)


@pytest.mark.parametrize("callee", ["paddle", "numpy", "own generator"])
@pytest.mark.parametrize("wrap", [same, jax.jit], ids=["eager", "jit"])
def test_jaxs_checkpoint_of_a_random_function_is_right(wrap, callee):
    dropout = DROPOUTS[callee]()
    f = jax.checkpoint(lambda x: dropout(x) ** 2)
    grad, y = wrap(jax.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True))(jnp.ones(256))
    assert_array_equal(grad, 2 * y)


@pytest.mark.parametrize("callee", ["paddle", "numpy", "own generator"])
def test_torchs_compiled_checkpoint_of_a_random_function_raises(callee):
    dropout, x = DROPOUTS[callee](), torch.ones(256, requires_grad=True)
    f = torch.compile(
        lambda x: CHECKPOINTS["torch"](lambda x: dropout(x) ** 2, x), backend="aot_eager"
    )
    with pytest.raises(DevctxError, match="run a second time"):
        f(x).sum().backward()


@pytest.mark.parametrize("data", [jnp.ones(64), numpy.ones(64, "f")], ids=["jax", "numpy"])
def test_a_call_is_staged_though_no_argument_is_traced(data):
    dropout = bridge(nn.Dropout(), "torch")
    step = jax.jit(lambda w: w * dropout(data))
    assert (step(1.0) != step(1.0)).any()


@pytest.mark.parametrize("wrap", [same, jax.checkpoint], ids=["plain", "checkpoint"])
def test_each_step_of_a_differentiated_loop_draws_afresh(wrap):
    dropout = bridge(nn.Dropout(), "torch")

    @wrap
    def loss(w, x):
        masks = jax.lax.scan(lambda c, _: (c, c * dropout(x)), w, length=20)[1]
        return masks.sum(), masks

    (_, grad), masks = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(1.0, jnp.ones(64))
    assert len(numpy.unique(masks, axis=0)) == 20
    assert_array_equal(grad, masks.sum(0))
    assert (
        len(numpy.unique(jax.jit(jax.grad(loss, has_aux=True))(1.0, jnp.ones(64))[1], axis=0)) == 20
    )


# Nothing is dropped


@pytest.mark.parametrize("input_has_gradient", [False, True])
def test_paddles_parameters_get_their_gradients_from_torch(input_has_gradient):
    layer = paddle.nn.Linear(3, 2)
    f, x = bridge(layer, "paddle"), torch.tensor(X, requires_grad=input_has_gradient)
    if input_has_gradient:
        torch.autograd.grad(f(x).sum(), x)
    with torch.no_grad():
        assert layer.weight.grad is None and not f(x).requires_grad
    for count in (1, 2):
        (3 * f(x)).sum().backward()
        assert_allclose(layer.weight.grad.numpy(), 3 * count * numpy.stack([X, X], 1))
    layer.weight.stop_gradient = layer.bias.stop_gradient = True
    assert f(x).requires_grad == input_has_gradient


@pytest.mark.parametrize("input_has_gradient", [False, True])
def test_torchs_parameters_get_their_gradients_from_paddle(input_has_gradient):
    layer = nn.Linear(3, 2)
    f, x = bridge(layer, "torch"), paddle.to_tensor(X, stop_gradient=not input_has_gradient)
    if input_has_gradient:
        paddle.grad(f(x).sum(), x)
    assert layer.weight.grad is None
    (3 * f(x)).sum().backward()
    assert_allclose(layer.weight.grad, 3 * numpy.stack([X, X]))
    assert not input_has_gradient or numpy.allclose(x.grad, 3 * read(layer.weight).sum(0))


def test_paddles_parameters_get_the_gradient_of_a_slope():
    w = paddle.to_tensor([2.0], stop_gradient=False)
    x = torch.tensor([3.0], requires_grad=True)
    (slope,) = torch.autograd.grad(bridge(lambda x: w * x * x, "paddle")(x), x, create_graph=True)
    slope.backward()
    assert (w.grad.item(), x.grad.item()) == (6, 4)


@pytest.mark.parametrize("input_has_gradient", [False, True])
def test_in_compiled_code_paddles_parameters_get_their_gradients_or_it_raises(input_has_gradient):
    layer = paddle.nn.Linear(3, 3)
    f, x = bridge(layer, "paddle", out_like=same), torch.tensor(X, requires_grad=input_has_gradient)
    step = torch.compile(lambda x: 3 * f(x), backend="aot_eager", fullgraph=True)
    if input_has_gradient:
        step(x).sum().backward()
        assert_allclose(layer.weight.grad.numpy(), 3 * numpy.stack([X] * 3, 1))
    else:
        with pytest.raises(DevctxError, match="trainable parameters of its own"):
            step(x)
    with torch.no_grad():
        assert_allclose(step(x), 3 * read(layer(paddle.to_tensor(X)).detach()))


TWO_RANKS = """
import sys, paddle, torch, devctx
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
layer = torch.nn.Linear(1, 1)
f = devctx.bridge(torch.nn.parallel.DistributedDataParallel(layer), "torch")
x = paddle.full([1], rank + 1.0)
for _ in range(2):
    f(x).backward()
print(layer.weight.grad.item())
try:
    (f(x) + f(10 * x)).backward()
except Exception as error:
    print("second backward pass" in str(error))
"""


def test_from_paddle_a_distributed_callee_is_averaged_and_a_second_pass_raises(tmp_path):
    def run(rank):
        return python("-c", TWO_RANKS, str(rank), str(tmp_path / "store")).stdout.split()[-2:]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(2))) == [["3.0", "True"]] * 2


UNDER_TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "vmap grad": lambda f, x: torch.vmap(torch.func.grad(f))(x),
    "jvp": lambda f, x: sum(torch.func.jvp(f, (x,), (x,))),
}


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("name", UNDER_TRANSFORMS)
def test_paddles_parameters_get_their_gradients_beneath_a_transform(name, vectorize):
    w, own = paddle.to_tensor(2.0, stop_gradient=False), torch.tensor(2.0, requires_grad=True)
    for f in (bridge(lambda x: w * x * x, "paddle", vectorize=vectorize), lambda x: own * x * x):
        UNDER_TRANSFORMS[name](f, torch.tensor(X)).square().sum().backward()
    assert_allclose(w.grad.item(), own.grad, 1e-6)


def test_statistics_that_are_passed_as_arguments_are_not_lost_in_silence():
    f = bridge(lambda x, mean, var: nn.functional.batch_norm(x, mean, var, training=True), "torch")
    with pytest.raises(DevctxError, match="wrote to one of its arguments"):
        f(jnp.arange(6.0).reshape(3, 2), jnp.zeros(2), jnp.ones(2))


@pytest.mark.parametrize(
    ("caller", "callee", "wrap"),
    [
        ("torch", "jax", same),
        ("paddle", "jax", same),
        ("paddle", "torch", same),
        ("jax", "torch", jax.jit),
        ("torch", "jax", lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)),
    ],
)
def test_an_unused_output_adds_nothing(caller, callee, wrap):
    both = bridge(lambda x: (x * 2, XP[callee].sqrt(x)), callee)
    assert gradients(caller, wrap(lambda x: both(x)[0].sum()), numpy.zeros(1, "f"))[0] == 2


def test_paddles_second_backward_is_an_error_and_no_crash():
    x = paddle.to_tensor(X, stop_gradient=False)
    loss = bridge(torch.square, "torch")(x).sum()
    for _ in range(2):
        assert_allclose(paddle.grad(loss, x, retain_graph=True)[0], 2 * X)
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="through a bridge twice"):
        loss.backward(retain_graph=True)


# Plain values


class Mode(str, enum.Enum):
    SUM = "sum"


class Level(enum.IntEnum):
    HIGH = 2


def test_enums_arrive_as_themselves_in_compiled_code():
    seen = []
    f = bridge(lambda x, *plain: seen.extend(plain) or x * 2, "numpy", out_like=same)
    step = torch.compile(lambda x: f(x, Mode.SUM, Level.HIGH), backend="aot_eager", fullgraph=True)
    assert step(torch.ones(1)) == 2 and list(map(id, seen)) == [id(Mode.SUM), id(Level.HIGH)]


@pytest.mark.parametrize("wrap", [same, jax.jit], ids=["eager", "jit"])
def test_plain_values_may_be_part_of_a_result(wrap):
    label = object()
    f = bridge(lambda x, label: {"y": 2 * x, "label": label, "mode": Mode.SUM, "n": 3}, "torch")

    def loss(x):
        out = f(x, label)
        assert (out["label"], out["mode"], out["n"]) == (label, Mode.SUM, 3)
        return out["y"].sum()

    assert wrap(jax.grad(loss))(1.0) == 2


@pytest.mark.parametrize("wrap", [same, jax.jit], ids=["eager", "jit"])
def test_jaxs_integer_labels_serve_torch(wrap):
    logits, labels = jnp.array([[0.0, 1.0]]), jnp.array([1])
    found = wrap(jax.grad(bridge(nn.functional.cross_entropy, "torch")))(logits, labels)
    assert_allclose(found, jax.nn.softmax(logits) - jnp.array([0, 1]), 1e-6)


@pytest.mark.parametrize("caller", ["torch", "jax", "paddle"])
def test_a_hand_written_gradient_is_cast_to_its_inputs_dtype(caller):
    f = bridge(numpy.negative, "numpy", backward=lambda grad, x: -grad * numpy.ones(3))
    assert_array_equal(gradients(caller, lambda x: f(x).sum(), X)[0], -1)


@pytest.mark.parametrize("wrap", [same, jax.jit], ids=["eager", "jit"])
def test_a_hugging_face_model_with_its_default_output(wrap):
    transformers = need("transformers")
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "vocab_size": 8, "n_positions": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    ids = torch.tensor([[1, 2, 3]])
    model(ids, labels=ids).loss.backward()
    f = bridge(lambda p, ids: torch.func.functional_call(model, p, ids, {"labels": ids}), "torch")
    params = {name: jnp.array(read(x)) for name, x in model.named_parameters()}
    found = wrap(jax.grad(lambda p, ids: f(p, ids).loss))(params, jnp.array([[1, 2, 3]]))
    for name, x in model.named_parameters():
        assert_allclose(found[name], x.grad, atol=1e-5)


# One call for a batch

ROWS = numpy.stack([X, -X, 2 * X, X / 2])
IN_BATCHES = {
    "vmap": (1, lambda t, f: t.vmap(f, (0, None))),
    "grad vmap": (1, lambda t, f: t.grad(lambda x, w: t.vmap(f, (0, None))(x, w).sum())),
    "vmap grad": (1, lambda t, f: t.vmap(t.grad(lambda x, w: f(x, w).sum()), (0, None))),
    "shared, vmap grad": (4, lambda t, f: t.vmap(t.grad(lambda x, w: f(x, w).sum(), 1), (0, None))),
}


@pytest.mark.parametrize("name", IN_BATCHES)
@pytest.mark.parametrize(
    ("caller", "callee"),
    [("jax", "torch"), ("jit", "torch"), ("jax", "numpy"), ("torch", "jax"), ("torch", "paddle")],
)
def test_a_vectorized_bridge_makes_one_call(caller, callee, name):
    shapes, (calls, transform) = [], IN_BATCHES[name]

    def fn(x, w):
        shapes.extend([] if getattr(x, "is_meta", False) else [tuple(x.shape)])
        return x * x * w

    backward = (lambda g, x, w: (2 * g * x * w, g * x * x)) if callee == "numpy" else None
    f = bridge(fn, callee, backward=backward, vectorize=True)
    tools, own = (torch.func, "torch") if caller == "torch" else (jax, "jax")
    step = jax.jit(transform(tools, f)) if caller == "jit" else transform(tools, f)
    arguments = make(own, ROWS), make(own, X)
    expected = transform(tools, lambda x, w: x * x * w)(*arguments)
    assert_allclose(read(step(*arguments)), read(expected), 1e-6)
    has_own_vmap = callee in ("torch", "jax")
    assert shapes == [(3,) if has_own_vmap or calls > 1 else (4, 3)] * calls
