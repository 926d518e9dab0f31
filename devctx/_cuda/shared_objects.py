"""Finding compiled CUDA code that devctx has no hooks for, among the loaded shared objects.

An object counts if it carries GPU code or links to CUDA. Three kinds are excused: those of a
library that devctx knows or of its helpers, torch's extensions, which torch's own guards serve, and
NVIDIA's libraries, which only do what their callers ask. So is whatever an excused one links to.
"""

from __future__ import annotations

import ctypes
import os
import re
import struct
import sys
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from .._base.registry import registry
from .libraries import cuda_libraries

_CUDA = re.compile(
    r"lib(cuda|cudart|cu(blas|fft|rand|solver|sparse|dnn|tensor|file|dss)\w*|nccl|npp\w+|nvjpeg\w*"
    r"|nvshmem\w*)[-._]"
)
_NVIDIAS_TOOLS = re.compile(r"lib(nvidia|nvrtc|nvJitLink|nvvm|nvperf|cupti|cudadebugger)")
_TORCH = re.compile(r"lib(c10|torch)[-._]")
_RTLD_DI_LINKMAP, _SHT_DYNAMIC, _DT_NEEDED = 2, 6, 1


class _Object(NamedTuple):
    """What one loaded shared object's headers say of it."""

    #: As it was given to the loader, and so with any symbolic links.
    path: str
    has_gpu_code: bool
    links_to: list[str]

    def uses_cuda(self) -> bool:
        return self.has_gpu_code or any(map(_CUDA.match, self.links_to))


class _LinkMap(ctypes.Structure):
    """The public start of ``struct link_map``, one entry in the loader's list."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


class SharedObjects:
    """It reads each file once, and looks again only when the loader's list has grown."""

    def __init__(self) -> None:
        self._read: dict[str, _Object | None] = {}
        self._unhooked: list[str] = []
        #: The last entry at the last look. Any later one is appended to it.
        self._last: _LinkMap | None = None
        if sys.platform == "linux":
            _libdl()  # Later, loading it would be a reason to look again.

    def unhooked(self) -> list[str]:
        """The paths of those that may use the current GPU behind devctx's back."""
        last = self._last
        if (last is None or last.next) and sys.platform == "linux":
            self._look()
        return self._unhooked

    def look_again(self) -> None:
        self._last = None

    def _look(self) -> None:
        """Go through every loaded object, and note the last entry of the loader's list.

        The loader appends to that list, so from then on one pointer shows whether more has been
        loaded.
        """
        last, loaded = None, []
        for path in _mapped_code():
            # This loads nothing. It keeps the object, and so its entry, from being unloaded.
            handle = _libdl().dlopen(os.fsencode(path), os.RTLD_LAZY | os.RTLD_NOLOAD)
            if not handle:
                continue
            entry = ctypes.POINTER(_LinkMap)()
            _libdl().dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(entry))
            if path not in self._read:
                self._read[path] = _read_elf(path, os.fsdecode(entry.contents.name or b""))
            loaded.append(self._read[path])
            if entry.contents.next:
                _libdl().dlclose(handle)
            else:
                last = entry.contents
        self._unhooked = _not_excused(list(filter(None, loaded)), _folders())
        self._last = last


def _not_excused(loaded: list[_Object], folders: tuple[str, ...]) -> list[str]:
    """Return the paths of the objects that use CUDA, and that nothing excuses."""
    excused: list[_Object] = []
    others: dict[str, list[_Object]] = {}
    for each in loaded:
        name = os.path.basename(each.path)
        is_nvidias = _CUDA.match(name) or _NVIDIAS_TOOLS.match(name)
        is_torchs = any(map(_TORCH.match, each.links_to))
        if is_nvidias or is_torchs or os.path.normpath(each.path).startswith(folders):
            excused.append(each)
        else:
            others.setdefault(name, []).append(each)
    while excused:
        for name in excused.pop().links_to:
            excused += others.pop(name, [])
    return [each.path for alike in others.values() for each in alike if each.uses_cuda()]


def _folders() -> tuple[str, ...]:
    """Where the compiled code is of the libraries that devctx knows, and of their helpers."""
    listings = registry.listings.values()
    found = cuda_libraries.helpers()
    names = {name for each in listings for name in (each.module, *each.packages)}
    for name, module in sys.modules.copy().items():
        is_known = name in names or name.partition(".")[0] in names
        if is_known and issubclass(type(module), ModuleType):
            # A lazy module would load itself at an ordinary look-up.
            namespace = object.__getattribute__(module, "__dict__")
            if (path := str(namespace.get("__file__"))).endswith(".so"):
                found.append(path)
            if name in names:
                for folder in namespace.get("__path__", ()):
                    # auditwheel puts the libraries that a wheel bundles beside its package.
                    found += [f"{folder}{os.sep}", f"{folder}.libs{os.sep}"]
    return tuple(found)


def _mapped_code() -> list[str]:
    """Return the files that the process has mapped as code. Without ``/proc`` there are none."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            rows = [line.rstrip("\n").split(maxsplit=5) for line in maps if " r-x" in line]
    except OSError:
        return []
    return list(dict.fromkeys(row[5] for row in rows if row[5:] and row[5].startswith("/")))


@cache
def _libdl() -> Any:
    """Return the loader's functions, declared so that a handle is not cut to 32 bits."""
    library, pointer = ctypes.CDLL(None), ctypes.c_void_p
    library.dlopen.restype = pointer
    library.dlinfo.argtypes = pointer, ctypes.c_int, pointer
    library.dlclose.argtypes = (pointer,)
    return library


def _read_elf(path: str, loaded_as: str) -> _Object | None:
    """From the section headers of a 64-bit, little-endian ELF file, as CUDA's systems have."""

    def contents(section: tuple[int, ...]) -> bytes:
        _, _, offset, size, _ = section
        return os.pread(file.fileno(), size, offset)

    def string(table: tuple[int, ...], start: int) -> str:
        _, _, offset, _, _ = table
        return os.fsdecode(os.pread(file.fileno(), 256, offset + start).partition(b"\0")[0])

    try:
        with open(path, "rb") as file:
            start, size, count, names = struct.unpack("<40xQ10xHHH", file.read(64))
            headers = os.pread(file.fileno(), size * count, start)
            # Each has its name, its type, its offset, its size and the section of its strings.
            sections = list(struct.iter_unpack("<II16xQQI20x", headers))
            links_to = [
                string(sections[section[4]], value)
                for section in sections
                if section[1] == _SHT_DYNAMIC
                for tag, value in struct.iter_unpack("<qQ", contents(section))
                if tag == _DT_NEEDED
            ]
            return _Object(loaded_as or path, b"nv_fatbin\0" in contents(sections[names]), links_to)
    except (OSError, IndexError, struct.error):
        return None


shared_objects = SharedObjects()
