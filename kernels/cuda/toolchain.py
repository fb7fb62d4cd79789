"""NVIDIA's compiler libraries: NVVM turns LLVM IR into PTX, and nvJitLink that into a cubin.

The two are installed apart, and PyTorch pins only the second, so their releases may differ.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import nvjitlink, nvvm
from llvmlite import ir

from ..ir.trace import I32

Version = tuple[int, int]
# Later targets take another dialect of LLVM IR. Their GPUs assemble this one's PTX too.
_LAST_TARGET = 9, 0
_DATA_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-"
    "v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)


class Releases(NamedTuple):
    nvvm: tuple[int, ...]
    nvjitlink: Version


@functools.cache
def releases() -> Releases:
    """The CUDA releases of the loaded libraries. NVVM gives its own only in its output."""
    header = compile_module(new_module(), _LAST_TARGET)
    (build,) = re.findall(r"release [\d.]+, V([\d.]+)", header)
    return Releases(tuple(map(int, build.split("."))), tuple(nvjitlink.version()))


def new_module() -> ir.Module:
    module = ir.Module()
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", _DATA_LAYOUT
    module.add_named_metadata("nvvmir.version", [I32(part) for part in nvvm.ir_version()])
    return module


def compile_module(module: ir.Module, capability: Version) -> str:
    source = str(module).encode()
    options = ["-arch=compute_{}{}".format(*min(capability, _LAST_TARGET))]
    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, source, len(source), "kernel")
        nvvm.verify_program(program, len(options), options)
        nvvm.compile_program(program, len(options), options)
        return _text(program, nvvm.get_compiled_result_size, nvvm.get_compiled_result)
    except nvvm.nvvmError as error:
        log = _text(program, nvvm.get_program_log_size, nvvm.get_program_log)
        raise RuntimeError(f"NVVM failed with {error}: {log}") from None
    finally:
        nvvm.destroy_program(program)


def assemble(ptx: str, capability: Version, *options: str) -> tuple[bytes, str]:
    """A cubin and the assembler's log. Every driver of the same major release can load it."""
    compiler, assembler = releases()
    if compiler[:2] > assembler:
        # NVVM writes its newest version of PTX, whichever instructions it used. CUDA 12 began with
        # 8.0 and CUDA 13 with 9.0, and nvJitLink still checks each instruction against that.
        ptx = re.sub(r"(?m)^\.version \S+", f".version {assembler[0] - 4}.0", ptx)
    source, flags = ptx.encode(), ["-arch=sm_{}{}".format(*capability), *options]
    try:
        link = nvjitlink.create(len(flags), flags)
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(f"nvJitLink refused {flags[0]} with {error}") from None
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(link)
        cubin = _fetched(link, nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        return cubin, _text(link, nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        log = _text(link, nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        raise RuntimeError(f"nvJitLink failed with {error}: {log}") from None
    finally:
        nvjitlink.destroy(link)


def _fetched(handle: int, size: Callable[[int], int], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(size(handle))
    if buffer:
        get(handle, buffer)
    return bytes(buffer)


def _text(handle: int, size: Callable[[int], int], get: Callable[..., Any]) -> str:
    return _fetched(handle, size, get).rstrip(b"\0").decode(errors="replace")
