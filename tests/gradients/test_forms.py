"""A bridge as a decorator, and as a method."""

import copy
import pickle

import numpy
import pytest
from numpy.testing import assert_allclose

from devctx import bridge

from ..support import need
from .test_bridge import X, gradients

torch, jax = need("torch"), need("jax")


@bridge("xp", adjoint=lambda y: y[::-1])
def reverse(x):
    """Turn it round."""
    return x[::-1]


class Scale:
    def __init__(self, factor):
        self.factor = numpy.full(3, factor, "f")

    def slope(self, grad, x):
        return 2 * self.factor * x * grad

    @bridge("numpy", backward=slope, out_like=lambda self, x: x)
    def square(self, x):
        return self.factor * x * x

    @bridge("XP", adjoint=lambda self, y: self.factor * y, out_like=lambda self, x: x)
    def __call__(self, x):
        return self.factor * x

    @staticmethod
    @bridge(jax.numpy)
    def sine(x):
        return jax.numpy.sin(x)

    @classmethod
    @bridge("jax")
    def named(cls, x):
        return x * len(cls.__name__)

    tanh = bridge(numpy.tanh, "numpy")


def test_a_decorated_function_keeps_its_name_and_is_pickled_by_it():
    assert (reverse.__name__, reverse.__doc__) == ("reverse", "Turn it round.")
    assert pickle.loads(pickle.dumps(reverse)) is reverse
    assert gradients("torch", lambda x: reverse(x)[0], X)[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("how", ["torch", "paddle", "jax", "jit", "compile"])
def test_a_method_gets_its_instance(how):
    torch.compiler.reset()
    caller = {"jit": "jax", "compile": "torch"}.get(how, how)
    for factor in (2, 5):

        def loss(x, scale=Scale(factor)):  # noqa: B008
            return (scale.square(x) + scale(x)).sum()

        if how != caller:
            loss = jax.jit(loss) if how == "jit" else torch.compile(loss, backend="aot_eager")
        assert_allclose(gradients(caller, loss, X)[0], factor * (2 * X + 1))


def test_a_bridge_binds_as_its_function_would():
    scale, x = Scale(2), torch.zeros(3)
    assert not scale.sine(x).any() and not scale.tanh(x).any()
    assert scale.named(x + 1).tolist() == Scale.named(x + 1).tolist() == [5] * 3
    assert Scale.square(scale, x + 3).tolist() == [18] * 3


def test_an_instance_and_its_method_can_be_copied_and_pickled():
    for method in (copy.deepcopy(Scale(2)).square, pickle.loads(pickle.dumps(Scale(2).square))):
        assert method(torch.ones(3)).tolist() == [2] * 3


def test_a_module_may_have_a_bridge_as_its_forward():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = torch.nn.Parameter(torch.ones(1))

        @bridge("jax")
        def forward(self, x):
            assert isinstance(self.unused, torch.Tensor)
            return jax.numpy.sin(x)

    assert_allclose(gradients("torch", lambda x: Model()(x).sum(), X)[0], numpy.cos(X), 1e-6)


def test_a_pickled_bridge_keeps_its_adjoint():
    f = pickle.loads(pickle.dumps(bridge(numpy.negative, "xp", adjoint=numpy.negative)))
    assert gradients("torch", lambda x: f(x).sum(), X)[0].tolist() == [-1] * 3


def test_a_decorator_with_a_wrong_name_or_none():
    with pytest.raises(ValueError, match="Did you mean 'numpy'"):
        bridge("nunpy")
    with pytest.raises(TypeError, match="framework"):
        bridge(numpy.negative)
