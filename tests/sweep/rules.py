"""Classifies the names that need not, or must not, be called to be understood."""

import enum
import inspect
import re
import sys
from typing import NamedTuple

import cupy

from . import guesses, names

CALLED = "called"
HOST = "host-only"
NEEDS = "needs-a-gpu-object"
LACKS = "not-simulated"
SAME = "same-as-another"
UNSAFE = "never-called"
UNUSABLE = "cannot-be-called"
UNKNOWN = "unclassified"
MEANINGS = {
    CALLED: "called with host values, in each position",
    HOST: "cannot reach a GPU",
    NEEDS: "needs a GPU array or handle first, so it cannot be a first use",
    LACKS: "needs a library or a function that the simulator lacks",
    SAME: "the same object or entry point as another name",
    UNSAFE: "opens connections, starts processes or builds extensions",
    UNUSABLE: "has no constructor, or has been removed",
    UNKNOWN: "fits no class: give it a guess or a rule",
}


class Verdict(NamedTuple):
    kind: str
    calls: tuple[str, ...] = ()


#: Arguments that no guess finds.
RECIPES = {
    "torch.load": [f"(io.BytesIO(saved), map_location={to})" for to in ("'cuda'", "NAMED")],
    "torch.jit.load": [f"(io.BytesIO(scripted), map_location={to})" for to in ("'cuda'", "NAMED")],
    "torch.jit.script": ["(to_gpu)(tensor)", "(new_on_gpu)()"],
    "torch.jit.trace": ["(to_gpu, tensor)(tensor)"],
    "torch.jit.fork": ["(new_on_gpu).wait()"],
    "torch.cuda.GreenContext": ["(num_sms=8)"],
    "torch.cuda.execute_on_streams": ["([torch.cuda.Stream()], to_gpu, [tensor])"],
    "torch.cuda.make_graphed_callables": ["(new_on_gpu, ())"],
    "torch.distributed.scatter_object_list": ["([None], [1], src=0)"],
    "torch.distributed.recv_object_list": ["([None], src=0)"],
    "torch.CompilationUnit": ["('def f(x): return x.to(\"cuda\")').f(tensor)"],
    "torch.set_default_tensor_type": ["(torch.cuda.FloatTensor)"],
    "torch.frombuffer": ["(vector, dtype=torch.float32)"],
    "torch.signal.windows.general_cosine": ["(3, a=[0.5, 0.5], device='cuda')"],
    "torch.ops.prims.scalar_tensor.default": ["(1, dtype=torch.int64, device='cuda')"],
    "torch.ops.aten._sparse_compressed_tensor_with_dims.default": [
        "(0, 0, [3, 3], [], torch.int64, layout=torch.sparse_csr, device='cuda')"
    ],
    "torch.get_device_module": ["().current_device()"],
    "tensor.type": ["('torch.cuda.FloatTensor')"],
    "storage.type": ["('torch.cuda.FloatStorage')"],
    "module.type": ["('torch.cuda.FloatTensor')"],
    "torch.distributed.DeviceMesh": ["('cuda', [0])"],
    "cupy.ElementwiseKernel": ["('', 'float32 y', 'y = i')(size=3)"],
    "cupy.RawKernel": ["(KERNEL, 'nothing')((1,), (1,), ())"],
    "cupy.RawModule": ["(code=KERNEL).get_function('nothing')((1,), (1,), ())"],
    "cupy.cuda.MemoryPool": ["().malloc(16)"],
    "cupy.cuda.MemoryAsyncPool": ["().malloc(16)"],
    "cupy.cuda.set_allocator": ["()", "(cupy.cuda.MemoryPool().malloc)"],
    "cupy.cuda.MemoryAsync": ["(16, cupy.cuda.Stream.null)"],
    "cupy.cuda.driver.ctxGetCurrent": ["()"],
    "cupy.cuda.driver.ctxGetDevice": ["()"],
    "cupy.cuda.compiler.compile_using_nvrtc": ["(KERNEL)"],
    "cupy.cuda.Stream.ptds.begin_capture": ["() or cupy.cuda.Stream.ptds.end_capture()"],
    "cupy.fromfunction": ["(cupy.add, (3, 3))"],
    "cupy.fromstring": ["('1 2', sep=' ')"],
    "cupy.genfromtxt": ["(['1 2'])"],
    "cupy.load": ["(io.BytesIO(npy))"],
    "cupy.empty": ["(3)", "(0)"],
    "cupy.frombuffer": ["(vector.tobytes(), 'f')"],
}

#: Matched against the whole name. Each has a class and a reason.
EXCEPTIONS = [
    (r"torch\.distributed\..*(Store|ProcessGroup\w+|rendezvous\w*|init_process_group)", UNSAFE,
     "They listen or connect."),
    (r"(torch|cupy)\.cuda\.nccl\..*", UNSAFE, "NCCL opens sockets to find its peers."),
    (r"torch\.distributed\.breakpoint", UNSAFE, "It starts a debugger."),
    (r".*\.(share_memory_?|from_file)", UNSAFE, "They make files for shared memory."),
    (r"torch\.compile|module\.compile|.*(set_cufft_callbacks|compile_using_(nv|hip)cc|\.jitify)",
     UNSAFE, "They run a compiler in another process, or build a cache in the home folder."),
    (r".*\.(mgpu_tune_gemm_in_file|get_runtime_info|show_config)", UNSAFE, "They start processes."),
    (r"torch\.import_ir_module\w*", SAME, "They are the inside of torch.jit.load."),
    (r"cupy\.cuda\.driver\.(launch|link|module|stream|func|occupancy|devicePrimary)\w*", NEEDS,
     "The driver's own functions take its handles, or need its context to exist."),
    (r".*(CUDAPluggableAllocator|change_current_allocator|CFunctionAllocator\w*)", UNSAFE,
     "They load or call an allocator that is built as an extension."),
    (r"torch\.(saddmm|quantized_(gru|lstm)|while_loop|ops\.aten\._resize_output_?\.\w+)"
     r"|torch\.distributed\.batch_isend_irecv|cupy\.(ReductionKernel|choose|dsplit)"
     r"|cupyx\.scipy\.sparse\.(kronsum|linalg\.SuperLU)", NEEDS,
     "They work on the arrays that they are given, though their docstrings do not say so."),
    (r".*\.(from_ipc_handle|elapsed_time|ops\.cuda\.set_stream\.default|set_random_state)"
     r"|cupy\.cuda\.runtime\.streamDestroy", NEEDS,
     "They take an event, a stream or a generator that is on a GPU."),
    (r"torch\.ops\.aten\.(as_tensor\.list|tensor\.default|sparse_bs[rc]_tensor\.\w+_value)"
     r"|torch\.ops\.rngprims\.philox_rand\.default", SAME,
     "No guess fits their schemas, and they end in factories that are called."),
    (r"torch\.(Future|jit\.(RecursiveScriptClass|export_opnames|interface|script_method))"
     r"|torch\.jit\.jit_module_from_flatbuffer"
     r"|.*\.(load_ipython_extension|line_profile\.\w+Frame)", HOST,
     "They only hold or describe code."),
    (r"cupy\.cuda\.(thrust\..*|cufft\.(Xt)?PlanNd|get_local_runtime_version)|.*\.tune_gemm_in_file"
     r"|torch\.distributed\.(monitored_barrier|shrink_group|split_group)", LACKS,
     "They need Thrust, cuFFT, cuBLAS, NVIDIA's own runtime or a real process group."),
    (r"torch\.cuda\.LocalizedAllocator", LACKS, "It needs a GPU with several locality domains."),
    (r"torch\.cuda\.gds\..*", UNSAFE, "cuFile opens device files and writes logs."),
]  # fmt: skip

#: What a new name may say about itself that makes a blind call unwise.
RISKY_NAME = re.compile(
    r"download|url|socket|server|connect(?!ed)|spawn|install|tcp|http|rpc", re.I
)
RISKY_SUMMARY = re.compile(r"\b(downloads?|sockets?|subprocess(es)?|spawns?|TCP)\b", re.I)
#: A required parameter with such a name is a pointer or a handle that a GPU gave out.
HANDLE = re.compile(
    r"\w*(ptr|Ptr|[hH]andle|[eE]vent|[gG]raph|Exec|[pP]ool|Object|Desc|Parms\w*)|mem|ctx|plan"
)


def by_rule(name, value, first_names):
    """A `Verdict`, or None if the name has to be tried. ``first_names`` collects what was seen."""
    if name in RECIPES:
        first_names[_entry_point(value)] = name
        return Verdict(CALLED, tuple(RECIPES[name]))
    for pattern, kind, _ in EXCEPTIONS:
        if re.fullmatch(pattern, name):
            first_names.setdefault(_entry_point(value), name)
            return Verdict(kind)
    if not names.is_method(name) and first_names.setdefault(_entry_point(value), name) != name:
        return Verdict(SAME)
    if _is_foreign(value) or _is_plain_type(value):
        return Verdict(HOST)
    summary = (inspect.getdoc(value) or "").partition("\n\n")[0]
    if RISKY_NAME.search(name) or RISKY_SUMMARY.search(summary):
        return Verdict(UNSAFE)
    if _follows_its_tensors(name, value):
        return Verdict(NEEDS)
    if ".cuda." in name and any(map(HANDLE.fullmatch, guesses.required(value))):
        return Verdict(NEEDS)
    return None


def works_on_its_input(name, value):
    """Whether it is given no device, and says that it takes an array, a tensor or a module.

    This is asked only when no guess has worked, and none has reached a GPU.
    """
    parameters, text = guesses.parameters(value) or {}, inspect.getdoc(value) or ""
    if "device" in parameters or "device=" in text.partition("\n")[0]:
        return False
    if name.startswith(("tensor.", "storage.", "module.")):
        return not re.search("cuda|pin", name)
    return any(
        re.search(rf"\b{each}\b[\w, ]*[(:].*(array|matrix|Tensor|Module)", text)
        or re.fullmatch(r"\w*tensor\w*|mod|module|input", each)
        for each in guesses.required(value)
    )


def _entry_point(value):
    """CuPy's ufuncs differ only in their kernels' source, so one of each shape stands for all."""
    return (value.nin, value.nout) if type(value) is cupy.ufunc else id(value)


def _is_foreign(value):
    """Whether it is an import from NumPy or from Python's own library."""
    home = str(getattr(value, "__module__", "")).partition(".")[0]
    return home == "numpy" or (home in sys.stdlib_module_names and home != "builtins")


def _is_plain_type(value):
    return inspect.isclass(value) and (
        issubclass(value, (BaseException, enum.Enum, tuple, dict)) or hasattr(value, "__members__")
    )


def _follows_its_tensors(name, value):
    """Whether it is an operator that is given no device, and runs where its tensors are."""
    schemas = guesses.schemas_of(value)
    return (
        not re.search(r"cuda|pin_memory", name)
        and not any(map(names.takes_a_place, schemas))
        and any("Tensor" in str(each.type) for schema in schemas for each in schema.arguments)
        and "device=" not in str(value.__doc__).strip().partition("\n")[0]
    )
