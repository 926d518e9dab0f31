"""Arrays of every framework, made and read without devctx."""

import importlib

import numpy

from . import installed, need

need("ml_dtypes")
HOST_FRAMEWORKS = ("numpy", "torch", "jax", "paddle")
INSTALLED_HOST_FRAMEWORKS = tuple(filter(installed, HOST_FRAMEWORKS))
STANDARD = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
EXOTIC = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu")


def has_dtype(framework, dtype):
    return framework != "paddle" or dtype not in ("float8_e4m3fnuz", "float8_e8m0fnu")


def jax_takes_transposes():
    return need("jax").__version_info__ >= (0, 8, 1)


def aligned(values, offset=0):
    """A copy that starts ``offset`` bytes past a multiple of 64."""
    block = numpy.zeros(values.nbytes + 128, "u1")
    start = -block.ctypes.data % 64 + offset
    result = block[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    result[...] = values
    return result


def sample(dtype, shape=(4, 6)):
    """Distinct values, as far as the dtype can hold them, that use its whole width."""
    values = numpy.arange(1, 1 + numpy.prod(shape, dtype=int)).reshape(shape)
    if dtype == "bool":
        values = values % 3 == 0
    elif "complex" in dtype:
        values = values + 1j / values
    elif "int" in dtype:
        values = numpy.iinfo(dtype).max - values.astype(dtype)
    elif dtype == "float64":
        values = values + 1e-12
    return aligned(numpy.asarray(values).astype(dtype))


def bits(values):
    return values.view(f"u{values.itemsize}") if values.dtype.name in EXOTIC else values


def make(framework, values):
    """``values``, which are contiguous, as the framework's array."""
    if framework == "numpy":
        return values
    module = importlib.import_module(framework)
    if framework == "jax":
        return module.numpy.array(values)
    if framework == "paddle" and values.dtype.name.startswith("float8"):
        return module.from_dlpack(bits(values)).view(values.dtype.name)
    import torch

    tensor = torch.from_numpy(bits(values)).view(getattr(torch, values.dtype.name))
    return tensor if framework == "torch" else module.from_dlpack(tensor)


def framework_of(array):
    packages = [cls.__module__.partition(".")[0].removesuffix("lib") for cls in type(array).__mro__]
    return next(name for name in packages if name in (*HOST_FRAMEWORKS, "cupy", "numba"))


def dtype_of(array):
    return getattr(array.dtype, "name", str(array.dtype)).lower().removeprefix("torch.")


def read(array):
    """A host array's values, by the framework's own means."""
    framework, dtype = framework_of(array), dtype_of(array)
    if framework == "torch":
        import torch

        array = array.detach().resolve_conj().resolve_neg()
        raw = getattr(torch, f"uint{8 * array.element_size()}") if dtype in EXOTIC else array.dtype
        return array.view(raw).numpy().view(dtype).copy()
    if framework == "paddle":
        return array.numpy().view(dtype)
    return numpy.array(array)


def address(array):
    """Of the first element."""
    if hasattr(array, "unsafe_buffer_pointer"):
        return array.unsafe_buffer_pointer()
    return array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data


def assert_same(array, expected):
    found = read(array)
    assert (found.dtype.name, found.shape) == (expected.dtype.name, expected.shape)
    assert numpy.array_equal(bits(found), bits(expected)), f"{found} is not {expected}"
