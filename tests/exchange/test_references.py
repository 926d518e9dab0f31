"""A call keeps no array alive once it has returned, with no help from the garbage collector."""

import dataclasses
import gc
import weakref
from collections import OrderedDict

import numpy
import pytest

import devctx

from ..support import need

torch = need("torch")


@dataclasses.dataclass
class Batch:
    x: object
    label: object


CONTAINERS = {
    "dict": lambda x: {"x": x},
    "nested": lambda x: [{"x": (x, x)}, "label"],
    "subclass": lambda x: OrderedDict(x=x),
    "dataclass": lambda x: Batch(x, object()),
}


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": "float64"}], ids=str)
@pytest.mark.parametrize("container", CONTAINERS)
def test_to_keeps_neither_source_nor_result(container, options):
    x = numpy.ones(3, "float32")
    result, alone = devctx.to([CONTAINERS[container](x), x], "torch", **options)
    references = weakref.ref(x), weakref.ref(alone)
    del x, result, alone
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("container", CONTAINERS)
def test_device_of_keeps_nothing(container):
    x = torch.ones(3)
    assert devctx.device_of(CONTAINERS[container](x)) == "cpu"
    reference = weakref.ref(x)
    del x
    assert reference() is None


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_bridge_keeps_neither_argument_nor_result(container):
    x = torch.ones(3)
    result = devctx.bridge(lambda tree, x: {"y": x + 1}, "numpy")(CONTAINERS[container](x), x)
    references = weakref.ref(x), weakref.ref(result["y"])
    del x, result
    assert [reference() for reference in references] == [None, None]
