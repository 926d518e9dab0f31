"""Bridges to functions that draw random numbers, have state, or take whole trees of parameters."""

import copy
import dataclasses
import functools
import sys

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devctx
from devctx import DevctxError, bridge

from ..support import need, paddle_or_none

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
jnp, nn = jax.numpy, torch.nn
ONES = jnp.ones((4, 64))


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def with_gradient(f):
    """For dropout of ones, the gradient of the sum is the output itself."""
    return jax.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True)


def scanned(f):
    return lambda x: jax.lax.scan(lambda _, row: (0, f(row)), 0, x)[1]


IN_JAX = {
    "jit": (1, lambda f: jax.jit(with_gradient(f))),
    "grad jit": (1, lambda f: with_gradient(jax.jit(f))),
    "vmap": (4, lambda f: jax.vmap(with_gradient(f))),
    "grad vmap": (4, lambda f: with_gradient(jax.vmap(f))),
    "jit vmap": (4, lambda f: jax.jit(jax.vmap(with_gradient(f)))),
    "scan": (4, lambda f: jax.jit(with_gradient(scanned(f)))),
    "twice": (2, lambda f: jax.jit(with_gradient(lambda x: f(x) + 3 * f(x)))),
}


@pytest.mark.parametrize("callee", ["torch", "paddle"])
@pytest.mark.parametrize("name", IN_JAX)
def test_the_gradient_has_the_mask_of_the_one_run_in_jax(name, callee):
    runs, (count, transform) = [], IN_JAX[name]

    def dropout(x):
        runs.extend([] if getattr(x, "is_meta", False) else [1])
        return (nn if callee == "torch" else paddle.nn).functional.dropout(x, 0.5)

    out_like = (lambda x: x) if callee == "paddle" and name not in ("vmap", "grad vmap") else None
    step = transform(bridge(dropout, callee, out_like=out_like))
    (grad, y), (_, later) = step(ONES), step(ONES)
    assert_array_equal(grad, y)
    assert len(runs) == 2 * count and (y != later).any() and (y[0] != y[1]).any()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_the_gradient_has_the_mask_of_paddles_one_run_under_torch_compile(backend):
    runs = []
    dropout = bridge(
        lambda x: runs.append(1) or paddle.nn.functional.dropout(x), "paddle", out_like=lambda x: x
    )
    f = torch.compile(lambda x: dropout(x) + 3 * dropout(x), backend=backend, fullgraph=True)
    x = torch.ones(256, requires_grad=True)
    y = f(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and len(runs) == 2 and set(y.tolist()) == {0, 2, 6, 8}


def test_the_gradient_has_paddles_mask_for_each_example_under_torchs_vmap():
    dropout = bridge(paddle.nn.functional.dropout, "paddle")
    grad = torch.func.grad(lambda x: ((y := dropout(x)).sum(), y), has_aux=True)
    found, y = torch.func.vmap(grad, randomness="different")(torch.ones(4, 64))
    assert torch.equal(found, y) and not torch.equal(y[0], y[1])


def test_a_second_derivative_has_the_same_mask():
    f = bridge(lambda x: nn.functional.dropout(x**3), "torch")

    def slope(x):
        grad, y = with_gradient(f)(x)
        return grad.sum(), y

    curvature, y = jax.jit(jax.grad(slope, has_aux=True))(ONES)
    assert_array_equal(curvature, 6 * y)


def test_a_module_with_dropout_and_batch_normalisation_trains_from_jax_as_in_torch():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    twin, x, losses = copy.deepcopy(ours), torch.randn(16, 3), []
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.05)
    torch.manual_seed(1)
    for _ in range(10):
        optimizer.zero_grad()
        (loss := (twin(x) - x[:, :1]).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())

    apply = bridge(lambda params, x: torch.func.functional_call(ours, params, x), "torch")

    @jax.jit
    def step(params, x):
        loss, grads = jax.value_and_grad(lambda p: ((apply(p, x) - x[:, :1]) ** 2).mean())(params)
        return loss, jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)

    params = devctx.to(dict(ours.named_parameters()), "jax", detach=True, copy=True)
    torch.manual_seed(1)
    for expected in losses:
        loss, params = step(params, devctx.to(x, "jax"))
        assert_allclose(loss, expected, rtol=1e-4)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(twin.named_buffers()))
    assert ours[1].num_batches_tracked == 10


def test_a_flax_model_trains_from_torch():
    linen, optax = need("flax.linen"), need("optax")
    model = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(1)])
    x = jax.random.normal(jax.random.key(0), (16, 3))
    twin = need("flax.core").freeze(model.init(jax.random.key(1), x))
    params, inputs = devctx.to((twin, x), "torch")
    optimizer = torch.optim.SGD([p.requires_grad_() for p in jax.tree.leaves(params)], lr=0.1)
    apply = bridge(model.apply, "jax")
    for _ in range(10):
        optimizer.zero_grad()
        (apply(params, inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        grads = jax.grad(lambda p: ((model.apply(p, x) - x[:, :1]) ** 2).mean())(twin)
        twin = optax.apply_updates(twin, jax.tree.map(lambda g: -0.1 * g, grads))
    found = devctx.to(params, "jax", detach=True)
    jax.tree.map(lambda ours, own: assert_allclose(ours, own, atol=1e-5), found, twin)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("callee", ["torch", "paddle", "torch's own generator"])
def test_jaxs_checkpoint_gets_the_first_runs_mask(callee, wrap):
    runs, generator = [], torch.Generator()

    def dropout(x):
        runs.append(1)
        if "generator" in callee:
            return 2 * x * (torch.rand(x.shape, generator=generator) < 0.5)
        return (nn if callee == "torch" else paddle.nn).functional.dropout(x)

    f = bridge(dropout, callee.removesuffix("'s own generator"), out_like=lambda x: x)
    step = wrap(with_gradient(jax.checkpoint(lambda x: f(x) ** 2)))
    (grad, y), (_, later) = step(ONES), step(ONES)
    assert_array_equal(grad, 2 * y)
    # The graph is dropped and made again, unless its random numbers cannot be drawn again.
    assert (y != later).any() and len(runs) == (2 if "generator" in callee else 4)


@pytest.mark.parametrize("callee", ["torch", "paddle"])
def test_under_jaxs_checkpoint_statistics_move_once(callee):
    make = nn.BatchNorm1d if callee == "torch" else paddle.nn.BatchNorm1D
    norm, twin, x = make(64), make(64), jnp.arange(256.0).reshape(4, 64)
    f = jax.checkpoint(bridge(norm, callee, out_like=lambda x: x))
    jax.jit(jax.grad(lambda x: (f(x) ** 3).sum()))(x).block_until_ready()
    twin(devctx.to(x, callee))
    for ours, own in zip(norm.state_dict().values(), twin.state_dict().values(), strict=True):
        assert_allclose(ours.numpy(), own.numpy())


def test_under_jaxs_checkpoint_an_unseen_generator_raises():
    draw = numpy.random.default_rng(0).random
    f = jax.checkpoint(bridge(lambda x: x * draw(), "torch"))
    with pytest.raises(Exception, match="run a second time"):
        jax.jit(jax.grad(lambda x: f(x).sum()))(ONES).block_until_ready()


def test_a_checkpoint_does_not_repeat_a_call_that_has_no_gradient():
    mask = bridge(nn.Dropout(), "torch")
    grad, y = jax.jit(with_gradient(jax.checkpoint(lambda x: x * mask(ONES))))(ONES)
    assert_array_equal(grad, y)


@pytest.mark.parametrize("callee", ["torch", "paddle"])
def test_an_earlier_runs_pullback_has_that_runs_mask(callee):
    dropout = (nn if callee == "torch" else paddle.nn).functional.dropout
    step = jax.jit(bridge(dropout, callee, out_like=lambda x: x))
    runs = [jax.block_until_ready(jax.vjp(step, ONES)) for _ in range(3)]
    for y, pullback in runs * 2:
        assert_array_equal(pullback(ONES)[0], y)
    assert (runs[0][0] != runs[1][0]).any()


def test_a_second_run_undoes_its_writes_and_its_draws():
    norm, x = nn.BatchNorm1d(64), jnp.arange(256.0).reshape(4, 64)
    step = jax.jit(bridge(nn.Sequential(norm, nn.Dropout()), "torch"))
    (_, pullback), _ = (jax.block_until_ready(jax.vjp(step, x)) for _ in range(2))
    before = copy.deepcopy(norm.state_dict()), torch.get_rng_state()
    jax.block_until_ready(pullback(x))
    torch.testing.assert_close((norm.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert norm.num_batches_tracked == 2


def test_an_earlier_runs_pullback_raises_if_the_function_has_changed():
    scale = torch.ones(())
    step = jax.jit(bridge(lambda x: x * scale.clone(), "torch"))
    (_, earlier), (_, latest) = (jax.block_until_ready(jax.vjp(step, ONES)) for _ in range(2))
    scale += 1
    assert_array_equal(latest(ONES)[0], ONES)
    with pytest.raises(Exception, match="run a second time"):
        jax.block_until_ready(earlier(ONES))


def test_working_out_shapes_leaves_a_module_as_it_was():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.norm = 0, nn.BatchNorm1d(64, momentum=None)
            self.register_buffer("mean", torch.zeros(()))

        def forward(self, x):
            self.calls, self.mean = self.calls + 1, (self.mean + x.mean()) / 2
            return {"y": self.norm(x + torch.randn(64)), "best": x.argmax()}

    module, before = Averaging(), torch.get_rng_state()
    shapes = jax.eval_shape(bridge(module, "torch"), ONES)
    assert (shapes["y"].shape, shapes["best"].dtype) == (ONES.shape, "int32")
    assert torch.equal(before, torch.get_rng_state()) and module.calls == 0
    jax.block_until_ready(jax.jit(bridge(module, "torch"))(ONES))
    assert (module.calls, module.mean, module.norm.num_batches_tracked) == (1, 0.5, 1)


def test_working_out_shapes_leaves_a_cache_true_or_says_so():
    table, noise = functools.cache(torch.eye), functools.cache(torch.rand)
    assert_array_equal(jax.jit(bridge(lambda x: x @ table(64), "torch"))(ONES), ONES)
    filled = functools.cache(lambda: torch.empty(64).uniform_())
    for fn in (lambda x: x * noise(64), lambda x: x * filled()):
        with pytest.raises(DevctxError, match=r"needs out_like.*kept a tensor"):
            jax.jit(bridge(fn, "torch"))(ONES)


def test_a_checkpoint_is_noticed_also_around_a_function_that_jax_has_differentiated():
    f = jax.jit(bridge(nn.Dropout(), "torch"))
    jax.vjp(f, ONES)[1](ONES)
    y, pullback = jax.vjp(jax.checkpoint(f), ONES)
    assert_array_equal(pullback(ONES)[0], y)


def test_a_function_may_keep_an_input_of_compiled_code():
    kept = []
    f = bridge(lambda x: kept.append(x) or x, "numpy", out_like=lambda x: x, readonly=True)
    jax.jit(lambda x: jax.lax.scan(lambda c, _: (f(c) + 1, None), x, length=3))(ONES)[0].tolist()
    assert [x.max() for x in kept] == [1, 2, 3]


def test_each_step_of_a_loop_draws_afresh():
    f = bridge(nn.Dropout(), "torch")
    masks = jax.jit(lambda x: jax.lax.scan(lambda c, _: (c, f(x)), 0, length=3)[1])(ONES)
    assert (masks[0] != masks[1]).any()


def test_a_random_jax_callee_has_no_second_derivative():
    keys = map(jax.random.key, range(9))
    f = bridge(lambda x: 10 + jax.random.normal(next(keys), [3]) * x**2 / 100, "jax")
    x = torch.ones(3, requires_grad=True)
    (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    with pytest.raises(DevctxError, match="run a second time"):
        slope.sum().backward()


def test_an_output_that_is_not_used_adds_no_nan():
    both = bridge(lambda x: (2 * x, torch.sqrt(x)), "torch")
    assert jax.grad(lambda x: both(x)[0])(0.0) == 2


def test_an_output_of_paddles_that_is_not_used_adds_no_nan():
    x = torch.zeros(1, requires_grad=True)
    bridge(lambda x: (2 * x, paddle.sqrt(x)), "paddle")(x)[0].backward()
    assert x.grad == 2


def test_an_object_with_only_the_callees_arrays_is_passed_as_it_is():
    def count(x, state):
        state.a, state.b = state.a * 2, state.b + 1
        return x * state.a

    state, f = Pair(numpy.ones(1, "f"), 0), bridge(count, "numpy")
    assert [f(torch.ones(1), state).item() for _ in range(2)] == [2, 4] and state.b == 2


@pytest.mark.parametrize("callee", ["torch", "paddle", "numpy"])
def test_where_shapes_cannot_be_worked_out_the_error_asks_for_out_like(callee):
    with pytest.raises(DevctxError, match="needs out_like"):
        jax.jit(bridge(torch.nonzero if callee == "torch" else abs, callee))(ONES)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_needs_no_out_like_for_jax(dynamic):
    head = bridge(lambda x, n, scale: {"y": x[:n] * scale, "best": x.argmax()}, "jax")
    f = torch.compile(
        lambda x, n: head(x, n, 2.0), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    for size, n in [(4, 2), (7, 3)]:
        x = torch.ones(size, requires_grad=True)
        f(x, n)["y"].sum().backward()
        assert x.grad.tolist() == [2] * n + [0] * (size - n)
    torch.compiler.reset()
    positive = bridge(lambda x: x[x > 0], "jax")  # This one has to run eagerly.
    assert torch.compile(lambda x: positive(x), backend="eager")(torch.ones(2)).tolist() == [1, 1]


@dataclasses.dataclass
class Pair:
    a: object
    b: object


@pytest.mark.parametrize("callee", ["jax", "numpy"])
def test_containers_carry_gradients_in_and_out(callee):
    def backward(grad, pair):
        return [Pair(grad.a * pair.b["w"], {"w": grad.a * pair.a})]

    f = bridge(
        lambda pair: Pair(pair.a * pair.b["w"], None),
        callee,
        backward=backward if callee == "numpy" else None,
    )
    a, w = torch.tensor([2.0], requires_grad=True), torch.tensor([3.0], requires_grad=True)
    f(Pair(a, need("collections").UserDict(w=w))).a.backward()
    assert (a.grad, w.grad) == (3, 2)


def test_the_callers_arrays_in_an_object_that_cannot_be_entered_are_reported():
    first = bridge(lambda x, hidden: x * 2, "jax")
    with pytest.warns(devctx.DevctxWarning, match="Linear at hidden"):
        first(torch.ones(1), hidden=nn.Linear(1, 1))
    assert bridge(lambda net, x: net(x), "torch")(nn.Linear(64, 2), ONES).shape == (4, 2)


def test_a_container_that_repeats_is_taken_up_to_a_limit():
    def total(tree):
        return total(tree[0]) + total(tree[1]) if isinstance(tree, list) else tree

    def doubled(tree, times):
        return doubled([tree, tree], times - 1) if times else tree

    x = torch.ones(1, requires_grad=True)
    bridge(total, "jax")(doubled(x, 4)).backward()
    assert x.grad == 16
    assert bridge(lambda x, labels: x + 1, "jax")(x, doubled("text", 60)) == 2
    with pytest.raises(devctx.ExchangeError, match="10,000"):
        bridge(total, "jax")(doubled(x, 60))


@pytest.mark.parametrize("callee", ["numpy", "paddle"])
def test_the_work_is_linear_in_the_number_of_arrays(callee):
    def lines_run(count):
        backward = (lambda grads, xs: [grads]) if callee == "numpy" else None
        f = bridge(lambda xs: [x + 1 for x in xs], callee, backward=backward)
        xs, events = [torch.ones(2, requires_grad=True) for _ in range(count)], []

        def tracer(frame, event, argument):
            events.append(event)
            return tracer

        earlier = sys.gettrace()
        sys.settrace(tracer)
        try:
            torch.stack(f(xs)).sum().backward()
        finally:
            sys.settrace(earlier)
        return len(events)

    lines_run(2)
    assert lines_run(400) < 10.5 * lines_run(40)


def test_a_sharded_program_makes_one_call_and_shard_map_one_for_each_shard():
    shapes = []
    dropout = bridge(
        lambda x: shapes.append(x.shape) or nn.functional.dropout(x), "torch", out_like=lambda x: x
    )
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    rows = jax.sharding.PartitionSpec("rows")
    x = jax.device_put(ONES, jax.sharding.NamedSharding(mesh, rows))
    grad, y = jax.block_until_ready(jax.jit(with_gradient(dropout))(x))
    assert shapes == [(4, 64)]
    assert_array_equal(grad, y)
    each = jax.shard_map(dropout, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    grad, y = jax.block_until_ready(jax.jit(with_gradient(each))(x))
    assert shapes[1:] == [(2, 64)] * 2
    assert_array_equal(grad, y)
