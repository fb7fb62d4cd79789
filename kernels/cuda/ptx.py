"""Compile a kernel for a GPU, which need not be present. Every PTX intrinsic is in this module."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir

from ..ir import storage
from ..ir.storage import cache_folder, digest, sources_digest
from ..ir.trace import I32, I64, call, tracing
from . import toolchain
from .block import VECTOR_BYTES, Kernel

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces
_REGISTERS = {"f32": "f", "f64": "d", "i32": "r", "i64": "l"}
# NVVM lacks most of these, and would turn fma(a, 1, c) into a sum that may fuse with a product.
_INTRINSICS = {
    "fma": "fma.rn",
    "fabs": "abs",
    "rint": "cvt.rni.{}",
    "sqrt": "sqrt.rn",
    "smax": "max",
    "smin": "min",
}


def _inline(into: ir.IRBuilder, result: ir.Type, instruction: str, *operands: ir.Value) -> ir.Value:
    types = [operand.type for operand in operands]
    places = ", ".join(f"${i}" for i in range(len(types) + 1))
    registers = ",".join(_REGISTERS[value_type.intrinsic_name] for value_type in (result, *types))
    signature = ir.FunctionType(result, types)
    value = into.asm(signature, f"{instruction} {places};", f"={registers}", operands, False)
    value.attributes.add("readnone")  # so that equal ones are shared
    return value


def _as_written(instruction: str) -> Callable[..., ir.Value]:
    """Inline PTX for an instruction whose operands and result share one type."""

    def emit(self: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        suffix = operands[0].type.intrinsic_name.replace("i", "s")
        return _inline(self, operands[0].type, f"{instruction.format(suffix)}.{suffix}", *operands)

    return emit


class PtxBuilder(ir.IRBuilder):
    """The `block.Machine` of a real GPU."""

    # NVVM and ptxas both fuse a * b + c, unless the instructions name their rounding.
    fadd, fsub, fmul = _as_written("add.rn"), _as_written("sub.rn"), _as_written("mul.rn")
    fneg = _as_written("neg")  # NVVM's dialect of LLVM has no such instruction

    def call(self, function: Any, operands: Any, *rest: Any, **keywords: Any) -> ir.Value:
        family, _, name = getattr(function, "name", "").rpartition(".")[0].partition(".")
        if family == "llvm" and name in _INTRINSICS:
            return _as_written(_INTRINSICS[name])(self, *operands)
        return super().call(function, operands, *rest, **keywords)

    def thread_index(self) -> ir.Value:
        return call("llvm.nvvm.read.ptx.sreg.tid.x", I32)

    def block_index(self) -> ir.Value:
        with tracing(self):
            return self.zext(call("llvm.nvvm.read.ptx.sreg.ctaid.x", I32), I64)

    def barrier(self) -> None:
        call("llvm.nvvm.barrier0", ir.VoidType())

    def shared_array(self, element: ir.Type, count: int) -> ir.Value:
        name = self.module.get_unique_name("shared")
        array = ir.GlobalVariable(self.module, ir.ArrayType(element, count), name, _SHARED)
        array.linkage, array.align = "internal", VECTOR_BYTES
        array.initializer = array.value_type(ir.Undefined)
        return array

    def global_pointer(self, address: ir.Value, pointee: ir.Type) -> ir.Value:
        return self.inttoptr(address, pointee.as_pointer(_GLOBAL))

    def multiply_add_wide(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        # NVVM would widen the factors first, and spend five instructions.
        return _inline(self, I64, "mad.wide.s32", a, b, c)


def to_ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    """The entry takes 64-bit integers: the arguments, then the number of its first block."""
    module = toolchain.new_module()
    signature = ir.FunctionType(ir.VoidType(), [I64] * (kernel.words + 1))
    entry = ir.Function(module, signature, entry_name(kernel))
    for name, value in ("kernel", 1), ("maxntidx", kernel.threads), ("minctasm", kernel.resident):
        module.add_named_metadata("nvvm.annotations", [entry, name, I32(value)])
    machine, (*words, first) = PtxBuilder(entry.append_basic_block()), entry.args
    kernel.emit(machine, words, machine.add(first, machine.block_index()))
    machine.ret_void()
    return toolchain.compile_module(module, capability)


def entry_name(kernel: Kernel) -> str:
    return f"fastequi_{kernel.body.__name__}"  # what profilers show


def machine_code(kernel: Kernel, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The entry's name and the cubin that holds it, kept on disk beside the CPU's code."""
    name, folder = entry_name(kernel), cache_folder()
    identity = sources_digest(), kernel.body.__module__, kernel[2:], capability
    path = Path(folder or "") / f"{name}_{digest(identity, toolchain.releases())}.cubin"
    cubin = storage.read(path) if folder else None
    if cubin is None:
        cubin, _ = toolchain.assemble(to_ptx(kernel, capability), capability)
        if folder:
            storage.write(path, cubin)
    return name.encode(), cubin
