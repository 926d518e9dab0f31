"""The worked example, eager and compiled, against torch's own gradients."""

import functools

import numpy
import pytest

from examples import scatter as example

from ..support import need

torch, jax = need("torch"), need("jax")
scatter = need("tests.support.scatter")
CALLEES = {
    "jax": example.in_jax,
    "paddle": example.in_paddle,
    "numpy": lambda: example.by_hand(numpy),
}
OPERATIONS = ["overwrite", "accumulate", "nd"]


@pytest.fixture(autouse=True)
def fresh():
    jax.config.update("jax_enable_x64", True)
    torch.compiler.reset()
    yield
    jax.config.update("jax_enable_x64", False)


def prepare(callee, case):
    operation, keywords, shape, index = scatter.CASES[case]
    return (
        CALLEES[callee]()[operation],
        operation,
        scatter.inputs(operation, shape, index),
        keywords,
    )


@pytest.mark.parametrize("case", scatter.CASES)
@pytest.mark.parametrize("callee", CALLEES)
def test_gradients_equal_torchs_and_pass_gradcheck(callee, case):
    function, operation, arguments, keywords = prepare(callee, case)
    scatter.assert_matches_torch(function, operation, arguments, keywords)
    large = arguments[0].numel() > 100
    assert torch.autograd.gradcheck(
        functools.partial(function, **keywords), arguments, fast_mode=large
    )


class Operators(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the calls of devctx's custom operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "devctx":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", scatter.CASES)
@pytest.mark.parametrize("callee", CALLEES)
def test_both_passes_satisfy_opcheck(callee, case):
    from devctx._bridge.torch import compiled

    function, _, arguments, keywords = prepare(callee, case)
    with Operators() as seen:
        compiled.trace(function, arguments, keywords)[0].sum().backward()
    (forward, (_, *rest)), (backward, (tensors, *others)) = seen.calls
    torch.library.opcheck(forward, (list(arguments), *rest))
    torch.library.opcheck(backward, ([x.detach() for x in tensors], *others))


@pytest.mark.parametrize("case", OPERATIONS)
@pytest.mark.parametrize("callee", CALLEES)
def test_five_shapes_need_one_compilation(callee, case):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = {"forward": [], "backward": []}

    def keep(which):
        def compiler(graph, inputs):
            graphs[which].append([node.target for node in graph.graph.nodes])
            return make_boxed_func(graph)

        return compiler

    backend = aot_autograd(fw_compiler=keep("forward"), bw_compiler=keep("backward"))
    run_five_shapes(callee, case, backend)
    (forward,), (backward,) = graphs.values()
    assert torch.ops.devctx.bridge.default in forward
    assert torch.ops.devctx.bridge.default in backward


@pytest.mark.parametrize("callee", CALLEES)
def test_five_shapes_need_one_compilation_by_inductor(callee):
    from torch._inductor.utils import run_and_get_code

    _, (forward, backward) = run_and_get_code(run_five_shapes, callee, "overwrite", "inductor")
    assert "torch.ops.devctx.bridge.default(" in forward
    assert "torch.ops.devctx.bridge.default(" in backward


def run_five_shapes(callee, case, backend):
    function, operation, _, keywords = prepare(callee, case)

    @torch.compile(dynamic=True, fullgraph=True, backend=backend)
    def compiled(x, index, updates, **keywords):
        return function(x, index, updates, **keywords)

    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, count in [(30, 3), (11, 4), (17, 9), (64, 2), (8, 20)]:
            index = [[n * 7 % rows, n % 5] if operation else n * 7 % rows for n in range(count)]
            shape = (rows, 5, 9, 10) if operation else (rows, 50)
            scatter.assert_matches_torch(
                compiled, operation, scatter.inputs(operation, shape, index), keywords
            )
