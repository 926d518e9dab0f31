"""Transformations and callees that need more than one rule of a bridge's at once."""

import functools

import pytest

import devctx

from ..support import need, python

numpy, torch, jax = need("numpy"), need("torch"), need("jax")
jnp = jax.numpy
need("torch.utils.checkpoint")


def share(v):
    return v / v.sum()


@pytest.mark.parametrize(("inner", "outer"), [(0, 0), (1, 0), (0, 2)])
def test_nested_vmaps_of_a_vectorised_bridge(inner, outer):
    x = numpy.arange(1, 25, dtype="f").reshape(2, 3, 4)

    def from_jax(f):
        mapped = jax.vmap(jax.vmap(f, inner), outer)
        return mapped(x), jax.grad(lambda x: (mapped(x) ** 2).sum())(x)

    expected = from_jax(share)
    t = torch.tensor(x, requires_grad=True)
    y = torch.vmap(torch.vmap(devctx.bridge(share, "jax", vectorize=True), inner), outer)(t)
    (y**2).sum().backward()
    for found in ((y.detach(), t.grad), from_jax(devctx.bridge(share, "torch", vectorize=True))):
        for one, right in zip(found, expected, strict=True):
            numpy.testing.assert_allclose(one, right, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("other", ["plain", "another bridge", "the same bridge"])
@pytest.mark.parametrize("xs", [(-1.0, 4.0, -2.0), (4.0, -1.0, 3.0), (-1.0, -2.0, -3.0)], ids=str)
def test_a_gradient_for_each_example_through_a_branch(compile_, vectorize, other, xs):
    def slopes(sin, exp):
        sin = jax.jit(sin)  # Both branches then have the same place in a program.
        second = {"plain": jnp.cos, "another bridge": exp}.get(other, lambda x: sin(2 * x))
        each = jax.vmap(jax.grad(lambda x: jax.lax.cond(x > 0, sin, second, x)))
        return compile_(each)(jnp.array(xs))

    bridges = [devctx.bridge(f, "torch", vectorize=vectorize) for f in (torch.sin, torch.exp)]
    if vectorize and other == "the same bridge" and max(xs) > 0:
        with pytest.raises(Exception, match="two branches of a cond"):
            slopes(*bridges).block_until_ready()
    elif other == "the same bridge" and compile_ is not jax.jit and jax.__version_info__ > (0, 12):
        # Each branch is a run of its own, and one is given its own input with the other's output.
        with pytest.raises(Exception, match="run a second time"):
            slopes(*bridges).block_until_ready()
    else:
        numpy.testing.assert_allclose(slopes(*bridges), slopes(jnp.sin, jnp.exp), rtol=1e-5)


def test_a_mixed_second_derivative_for_each_example():
    def mixed(f):
        inner = jax.grad(lambda w, x: f(w, x).sum(), 1)
        each = jax.vmap(jax.grad(lambda w, x: inner(w, x).sum()), (None, 0))
        return each(jnp.array([0.5, 2.0]), jnp.arange(6.0).reshape(3, 2))

    bridged = devctx.bridge(lambda w, x: torch.sin(w * x), "torch", vectorize=True)
    numpy.testing.assert_allclose(mixed(bridged), mixed(lambda w, x: jnp.sin(w * x)), rtol=1e-4)


@pytest.mark.parametrize("backward", ["once_differentiable", "in numpy", "differentiable"])
def test_a_custom_function_is_differentiated_again_or_refused(backward):
    def slope(ctx, grad):
        (x,) = ctx.saved_tensors
        if backward == "in numpy":
            return torch.as_tensor(2 * x.detach().numpy() * grad.detach().numpy())
        return 2 * x * grad

    class Square(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)

    if backward == "once_differentiable":
        slope = torch.autograd.function.once_differentiable(slope)
    Square.backward = staticmethod(slope)
    f = devctx.bridge(lambda x: Square.apply(x) + x, "torch")
    assert jax.grad(f)(3.0) == 7
    for derivative, right in (
        (lambda: jax.jvp(f, (3.0,), (1.0,))[1], 7),
        (lambda: jax.grad(jax.grad(f))(3.0), 2),
    ):
        if backward == "differentiable":
            assert derivative() == right
        else:
            with pytest.raises(devctx.DevctxError, match="through SquareBackward"):
                derivative()


@pytest.mark.parametrize("second", ["zeros", "cut"])
def test_each_gradient_of_a_custom_function_is_judged_by_itself(second):
    class Sum(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b * (second == "cut"))
        backward = staticmethod(lambda ctx, g: (g, g.detach() * (second == "cut")))

    slope = jax.jacfwd(devctx.bridge(lambda x: Sum.apply(x * x, x), "torch"))
    if second == "zeros":
        assert slope(3.0) == 6
    else:
        with pytest.raises(devctx.DevctxError, match="through SumBackward"):
            slope(3.0)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_paddle_layer_is_differentiated_again_or_refused(is_cut, dtype):
    paddle = need("paddle")

    class Triple(paddle.autograd.PyLayer):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, g: 3 * (g.detach() if is_cut else g))

    f, x = devctx.bridge(lambda x: Triple.apply(x) + x * x, "paddle"), jnp.array([1, 2], dtype)
    if is_cut:
        with pytest.raises(devctx.DevctxError, match="through a PyLayer"):
            jax.jvp(f, (x,), (x,))
    else:
        assert jax.jvp(f, (x,), (x,))[1].tolist() == [5, 14]


@pytest.mark.isolated
@pytest.mark.parametrize("between", ["torch", "jax"])
def test_paddle_calls_paddle_through_another_framework(between):
    paddle = need("paddle")
    inner = devctx.bridge(paddle.square, "paddle")
    outer = devctx.bridge(lambda x: inner(x) * x, between)
    x = paddle.to_tensor([2.0], stop_gradient=False)
    outer(x).backward()
    assert x.grad.tolist() == [12]
    with pytest.raises(Exception, match="calls back into Paddle"):
        paddle.grad(outer(x), x)


def test_an_embeddings_sparse_gradient_arrives_dense():
    embed = devctx.bridge(lambda w, i: torch.nn.functional.embedding(i, w, sparse=True), "torch")
    grad = jax.grad(lambda w: embed(w, jnp.array([1, 1])).sum())(jnp.ones((3, 1)))
    assert grad.tolist() == [[0], [2], [0]]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_sparse_tensor_reaches_numpy_as_scipys(checkpointed):
    need("scipy.sparse")
    product = devctx.bridge(lambda a, x: a @ x, "numpy", backward=lambda g, a, x: (None, a.T @ g))
    if checkpointed:
        product = functools.partial(torch.utils.checkpoint.checkpoint, product, use_reentrant=False)
    x = torch.ones(2, requires_grad=True)
    product(torch.tensor([[0.0, 3], [2, 0]]).to_sparse_csr(), x).sum().backward()
    assert x.grad.tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore:Changing the sparsity")
@pytest.mark.parametrize("options", [{}, {"backward": lambda g, x, a: (g, None)}])
@pytest.mark.parametrize(
    "write", ["a.data *= 2", "a.data = -a.data", "a[0, 0] = 1", "a.resize(2, 5)"]
)
def test_a_write_to_a_sparse_argument_raises(write, options):
    need("scipy.sparse")
    matrix = torch.tensor([[0.0, 3], [2, 0]]).to_sparse_csr()
    writing = devctx.bridge(lambda x, a: exec(write, {"a": a}) or -x, "numpy", **options)
    with pytest.raises(devctx.DevctxError, match="wrote to one of its arguments"):
        writing(torch.ones(2), matrix)
    assert matrix.to_dense().tolist() == [[0, 3], [2, 0]]


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_scipy_may_tidy_a_sparse_argument_to_read_it(layout):
    need("scipy.sparse")
    torch.manual_seed(0)
    values, indices = torch.randn(400).relu(), torch.randint(4, (2, 400))
    a = torch.sparse_coo_tensor(indices, values, check_invariants=False)
    if layout == "csr":
        a = torch.sparse_csr_tensor([0, 400], indices[0], values, check_invariants=False)
    product = devctx.bridge(lambda a, x: abs(a) @ x, "numpy")
    assert product(a, torch.ones(4)).sum().item() == pytest.approx(values.sum().item(), rel=1e-5)


def test_out_like_may_give_a_parameter_of_another_frameworks():
    weight = torch.ones(2, requires_grad=True)
    double = devctx.bridge(lambda x: 2 * x, "numpy", out_like=lambda x: weight)
    assert jax.jit(double)(jnp.ones(2)).tolist() == [2, 2]


def test_a_typed_key_is_an_argument_in_a_checkpoint():
    drop = devctx.bridge(lambda x, key: x * jax.random.bernoulli(key, shape=x.shape), "jax")
    x = torch.ones(64, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(
        lambda x: drop(x, jax.random.key(0)) ** 2, x, use_reentrant=False
    )
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 0 < y.sum() < 64


def test_a_gradient_penalty_from_paddle_with_two_tracked_arguments():
    paddle = need("paddle")

    def penalty_gradient(f):
        w, x = (paddle.to_tensor(each, stop_gradient=False) for each in ([0.3, 0.4], [1.0, 2.0]))
        (slope,) = paddle.grad(f(w, x).sum(), x, create_graph=True)
        (slope**2).sum().backward()
        return w.grad.tolist()

    bridged = devctx.bridge(lambda w, x: jnp.tanh(w * x), "jax")
    native = penalty_gradient(lambda w, x: paddle.tanh(w * x))
    assert penalty_gradient(bridged) == pytest.approx(native, abs=1e-6)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_paddle_callee_that_recomputes_gets_its_gradients_once(is_reentrant):
    paddle, recompute = need("paddle"), need("paddle.distributed.fleet.utils").recompute
    first, second = paddle.nn.Linear(1, 1), paddle.nn.Linear(1, 1)
    options = {"preserve_rng_state": False, "use_reentrant": is_reentrant}
    f = devctx.bridge(lambda x: second(recompute(first, x, **options)), "paddle")
    x = torch.ones(1, 1, requires_grad=True)
    f(x).sum().backward()
    assert first.bias.grad.item() == second.weight.item()
    assert x.grad.item() == pytest.approx(first.weight.item() * second.weight.item())


def test_a_reentrant_checkpoint_in_a_torch_callee_is_refused_by_name():
    inner = functools.partial(torch.utils.checkpoint.checkpoint, torch.sin, use_reentrant=True)
    with pytest.raises(devctx.DevctxError, match="use_reentrant=False"):
        jax.grad(devctx.bridge(inner, "torch"))(1.0)


def test_a_vectorised_bridge_in_jit_takes_a_second_size_of_batch():
    jitted = jax.jit(devctx.bridge(torch.neg, "torch", vectorize=True))
    for size in (4, 2):
        assert jax.vmap(jitted)(jnp.ones((size, 1))).tolist() == [[-1]] * size


@pytest.mark.parametrize("caller", ["jax", "torch"])
def test_a_vectorised_output_without_the_batchs_axis_is_refused(caller):
    f = devctx.bridge(lambda x, w: (x * w, w * 2), "numpy", vectorize=True)
    vmap, ones = (jax.vmap, jnp.ones) if caller == "jax" else (torch.vmap, torch.ones)
    with pytest.raises(devctx.DevctxError, match=r"4 examples .* shape \(3,\)"):
        vmap(f, (0, None))(ones((4, 3)), ones(3))


def test_an_array_that_is_put_into_a_rebuilt_container_is_not_lost_in_silence():
    def count(state, x):
        state["totals"].append(x + 1)
        return x

    x = torch.ones(1)
    with pytest.raises(devctx.DevctxError, match="put an array into"):
        devctx.bridge(count, "numpy")({"totals": [x]}, x)
    assert devctx.bridge(lambda batch: batch.pop("x"), "numpy")({"x": x}).tolist() == [1]


@pytest.mark.parametrize(
    "functions",
    ["lambda x: x * 2, lambda x: x + 100", "*[(lambda n: lambda x: x * n)(n) for n in (2, 100)]"],
    ids=["other code", "one factory"],
)
def test_an_exported_program_does_not_run_another_bridge_of_the_same_name(functions, tmp_path):
    script = f"""
import sys, torch, devctx
functions = [{functions}][:: int(sys.argv[2])]
bridges = [devctx.bridge(each, "numpy", out_like=abs) for each in functions]
class Model(torch.nn.Module):
    def forward(self, x): return bridges[0](x)
if sys.argv[1] == "save":
    torch.export.save(torch.export.export(Model(), (torch.ones(1),)), "program.pt2")
print(torch.export.load("program.pt2").module()(torch.ones(1)).item())
"""
    assert python("-c", script, "save", "1", cwd=tmp_path).stdout == "2.0\n"
    assert python("-c", script, "load", "1", cwd=tmp_path).stdout == "2.0\n"
    other = python("-c", script, "load", "-1", cwd=tmp_path, check=False)
    assert "in the same order" in other.stderr


def test_a_program_that_another_release_exported_is_refused():
    f = devctx.bridge(numpy.negative, "numpy", out_like=abs)
    call = repr((f.key, ((b"tensor",), {}), b"tensor", [(1, "torch.float32")], [], 2))
    with pytest.raises(devctx.DevctxError, match="Export it again"):
        torch.ops.devctx.bridge([torch.ones(1)], [], [], [1], call, torch.empty(0))
