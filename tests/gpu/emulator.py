"""Run a GPU kernel on the CPU, and check every access to memory that it makes.

The kernel's body is traced as for a GPU, with its real tile sizes, but into the host's machine
code. A block's threads are coroutines that take turns between barriers. After each block, its log
of accesses is checked for bounds, alignment, races and split barriers. Memory that
nothing has written reads as NaN.
"""

import contextlib
import ctypes
import threading

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from fastequi.kernels.cuda.block import SHARED_BYTES, WARP
from fastequi.kernels.ir.trace import I32, I64, Value, call, loop, loop_while, tracing, when
from fastequi.kernels.ir.trace import size_of as element_size

READ, WRITE, SHARED_READ, SHARED_WRITE, BARRIER = range(5)
_BYTE, _VOID = ir.IntType(8), ir.VoidType()
_STACK_BYTES, _CONTEXT_BYTES, _LOG_ENTRIES = 256 << 10, 8192, 1 << 23
_MOST_THREADS = 1024
ACCESS = np.dtype([(name, "i8") for name in ("kind", "site", "thread", "epoch", "address", "size")])

# What a running kernel shares with this module.
_STATE = "arguments", "block", "shared", "log", "entries", "thread", "epoch", "wait", "done"
_state = np.zeros(1, [(name, "i8") for name in _STATE])
_log = np.empty(_LOG_ENTRIES + 1, ACCESS)
_shared = np.empty(SHARED_BYTES + 128, np.uint8)
_shared = _shared[-_shared.ctypes.data % 128 :][:SHARED_BYTES]
_contexts = np.zeros((_MOST_THREADS + 1, _CONTEXT_BYTES // 8), np.int64)  # the last schedules
_stacks = np.empty((_MOST_THREADS, _STACK_BYTES), np.uint8)
_finished = np.zeros(_MOST_THREADS, np.int64)


class KernelFault(AssertionError):
    pass


def _address_of(name):
    return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value


class _HostBuilder(ir.IRBuilder):
    """The `block.Machine` of the emulator."""

    shared_bytes = sites = 0

    def word(self, address):
        return self.inttoptr(
            address.ir if isinstance(address, Value) else I64(address), I64.as_pointer()
        )

    def field(self, name):
        return self.word(_state.ctypes.data + 8 * _STATE.index(name))

    def get(self, name):
        return Value(super().load(self.field(name)))

    def put(self, pointer, value):
        super().store(value.ir if isinstance(value, Value) else I64(value), pointer)

    def invoke(self, address, *arguments):
        signature = ir.FunctionType(I64, [I64] * len(arguments))
        words = [
            I64(a) if isinstance(a, int) else getattr(a, "ir", a) for a in (address, *arguments)
        ]
        return self.call(self.inttoptr(words[0], signature.as_pointer()), words[1:])

    def note(self, kind, address, size):
        self.sites += 1
        call("note", _VOID, I64(kind), I64(self.sites), address, I64(size))

    def _access(self, pointer, kind):
        """Log an access through one of the kernel's pointers, and not to its own variables."""
        if isinstance(pointer, ir.CastInstr):
            cell = pointer.type.pointee
            size = element_size(getattr(cell, "element", cell)) * getattr(cell, "count", 1)
            is_shared = pointer.opname == "bitcast"
            self.note(kind + SHARED_READ * is_shared, self.ptrtoint(pointer, I64), size)

    def load(self, pointer, name="", align=None):
        self._access(pointer, READ)
        return super().load(pointer, align=1)

    def store(self, value, pointer, align=None):
        self._access(pointer, WRITE)
        return super().store(value, pointer, align=1)

    def bitcast(self, value, target, name=""):
        if isinstance(target, ir.PointerType):  # even if the type stays, to mark shared memory
            self._insert(cast := ir.CastInstr(self.block, "bitcast", value, target))
            return cast
        return super().bitcast(value, target, name)

    def thread_index(self):
        return self.trunc(self.get("thread").ir, I32)

    def barrier(self):
        self.note(BARRIER, I64(0), 0)
        self.invoke(self.get("wait"))

    def shared_array(self, element, count):
        start = self.get("shared") + self.shared_bytes
        self.shared_bytes += -(-count * element_size(element) // 16) * 16
        self.shared_ends.append((self.shared_bytes, count * element_size(element)))
        return self.inttoptr(start.ir, ir.ArrayType(element, count).as_pointer())

    def global_pointer(self, address, pointee):
        return self.inttoptr(address, pointee.as_pointer())

    def multiply_add_wide(self, a, b, c):
        return self.add(self.mul(self.sext(a, I64), self.sext(b, I64)), c)


def _define(module, name, count=0, result=_VOID):
    function = ir.Function(module, ir.FunctionType(result, [I64] * count), name)
    return _HostBuilder(function.append_basic_block()), function.args


def _define_note(module):
    machine, (kind, site, address, size) = _define(module, "note", 4)
    with tracing(machine):
        entries = machine.get("entries")
        entry = machine.get("log") + entries * ACCESS.itemsize
        fields = kind, site, machine.get("thread").ir, machine.get("epoch").ir, address, size
        for i, field in enumerate(fields):
            machine.put(machine.word(entry + 8 * i), Value(field))
        with when(entries < _LOG_ENTRIES):
            machine.put(machine.field("entries"), entries + 1)
    machine.ret_void()


def _define_scheduler(module, threads):
    """`run_block` resumes each thread in turn until all have ended; `pause` is their barrier."""
    scheduler = _contexts[-1].ctypes.data

    def context(thread):
        return thread * _CONTEXT_BYTES + _contexts.ctypes.data

    machine, _ = _define(module, "pause", result=I64)
    with tracing(machine):
        machine.invoke(_address_of("swapcontext"), context(machine.get("thread")), scheduler)
    machine.ret(I64(0))

    machine, (entry,) = _define(module, "run_block", 1)
    with tracing(machine):
        for thread in loop(0, threads):
            machine.invoke(_address_of("getcontext"), context(thread))
            stack = thread * _STACK_BYTES + _stacks.ctypes.data
            for word, value in ((1, scheduler), (2, stack), (4, _STACK_BYTES)):  # uc_link, uc_stack
                machine.put(machine.word(context(thread) + 8 * word), value)
            machine.invoke(_address_of("makecontext"), context(thread), entry, 0)
        for _ in loop_while(lambda: machine.get("done") < threads):
            for thread in loop(0, threads):
                finished = machine.word(thread * 8 + _finished.ctypes.data)
                with when(Value(ir.IRBuilder.load(machine, finished)).equals(0)):
                    machine.put(machine.field("thread"), thread)
                    machine.invoke(_address_of("swapcontext"), scheduler, context(thread))
            machine.put(machine.field("epoch"), machine.get("epoch") + 1)
    machine.ret_void()


class Emulated:
    """A kernel compiled for the host."""

    def __init__(self, kernel):
        self.kernel, module = kernel, ir.Module()
        _define_note(module)
        _define_scheduler(module, kernel.threads)
        machine, _ = _define(module, "thread")
        machine.shared_ends = self._arrays = []
        with tracing(machine):
            first = machine.get("arguments")
            places = [machine.word(first + 8 * i) for i in range(kernel.words)]
            words = [ir.IRBuilder.load(machine, place) for place in places]
            kernel.emit(machine, words, machine.get("block").ir)
            machine.put(machine.word(machine.get("thread") * 8 + _finished.ctypes.data), 1)
            machine.put(machine.field("done"), machine.get("done") + 1)
        machine.ret_void()
        if machine.shared_bytes > SHARED_BYTES:
            raise KernelFault(f"{machine.shared_bytes} bytes of shared memory are too many")

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=0
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), target)
        self._engine.finalize_object()
        self._entry, self._pause, run_block = map(
            self._engine.get_function_address, ("thread", "pause", "run_block")
        )
        self._run_block = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(run_block)

    def _start(self, words, block, wait):
        _shared[:], _finished[:] = 0xFF, 0
        _state[0] = (
            words.ctypes.data,
            block,
            _shared.ctypes.data,
            _log.ctypes.data,
            0,
            0,
            0,
            wait,
            0,
        )

    def run_block(self, words, block):
        """Returns the block's accesses, which the next call overwrites."""
        self._start(words, block, self._pause)
        self._run_block(self._entry)
        if _state["entries"][0] == _LOG_ENTRIES:
            raise KernelFault("too many accesses in one block to check; use a smaller case")
        return _log[: _state["entries"][0]]

    def run_in_numba(self, words, block):
        """Leave the threads and their barriers to Numba's simulator: NUMBA_ENABLE_CUDASIM=1."""
        from numba import cuda

        turn = threading.Lock()  # `_state` describes one thread at a time

        @contextlib.contextmanager
        def running():
            with turn:
                _state["thread"] = threading.current_thread().threadIdx.x
                yield

        @ctypes.CFUNCTYPE(ctypes.c_int64)
        def wait():
            turn.release()
            threading.current_thread().syncthreads()
            turn.acquire()
            _state["thread"] = threading.current_thread().threadIdx.x
            return 0

        @cuda.jit
        def kernel():
            with running():
                ctypes.CFUNCTYPE(None)(self._entry)()

        self._start(words, block, ctypes.cast(wait, ctypes.c_void_p).value)
        kernel[1, self.kernel.threads]()

    def check(self, log, allocations):
        """`allocations` are the starts and the ends of global memory, both sorted."""
        kinds, moves = log["kind"], log[log["kind"] != BARRIER]
        if (moves["address"] % moves["size"]).any():
            self._fail("a misaligned access")
        self._check_barriers(log[kinds == BARRIER])
        self._check_inside(log[kinds <= WRITE], *allocations, "global")
        shared = moves[moves["kind"] >= SHARED_READ]
        starts = np.array([0, *(end for end, _ in self._arrays)])[:-1] + _shared.ctypes.data
        self._check_inside(shared, starts, starts + [size for _, size in self._arrays], "shared")
        if len(shared):
            self._check_races(shared)

    def _fail(self, what):
        raise KernelFault(f"{what} in {self.kernel.body.__name__}{self.kernel.variant}")

    def _check_inside(self, log, starts, ends, space):
        owner = np.searchsorted(starts, log["address"], "right") - 1
        if len(log) and ((owner < 0) | (log["address"] + log["size"] > np.take(ends, owner))).any():
            self._fail(f"an access outside {space} memory")

    def _check_races(self, log):
        """Between two barriers, a word that one thread writes is touched by no other."""
        unit = min(4, log["size"].min())
        counts = log["size"] // unit
        first = (log["address"] - _shared.ctypes.data) // unit - (np.cumsum(counts) - counts)
        words = np.repeat(first, counts) + np.arange(counts.sum())
        thread, epoch, kind = (np.repeat(log[name], counts) for name in ("thread", "epoch", "kind"))
        keys, writes = epoch * (words.max() + 1) + words, kind == SHARED_WRITE
        writer = np.full(keys.max() + 1, -1, np.int16)
        writer[keys[writes]] = thread[writes]
        if ((writer[keys] >= 0) & (writer[keys] != thread)).any():
            self._fail("a race on shared memory")

    def _check_barriers(self, log):
        """Every thread reaches the same barriers in the same order."""
        threads, places = self.kernel.threads, log["epoch"] << 32 | log["site"]
        if len(log) % threads or np.ptp(places.reshape(-1, threads), axis=1).any():
            self._fail("a barrier that only some threads reach")


def requests(log, kinds):
    """Number the accesses so that those which a warp makes as one instruction share a number."""
    log = log[np.isin(log["kind"], kinds)]
    keys = (log["epoch"] * (log["site"].max() + 1) + log["site"]) * _MOST_THREADS + log["thread"]
    order = np.argsort(keys, kind="stable")
    log, keys = log[order], keys[order]
    visit = np.arange(len(log)) - np.searchsorted(keys, keys)
    return log, np.unique(keys // WARP * (visit.max() + 1) + visit, return_inverse=True)[1]


def bank_passes(log, kind):
    """Passes through shared memory's 32 banks, over the fewest that the same bytes could take."""
    log, request = requests(log, [kind])
    words = [
        (request << 16)
        + (log["address"] - _shared.ctypes.data + np.minimum(at, log["size"] - 1)) // 4
        for at in range(0, 16, 4)
    ]
    words = np.unique(words)
    depth = np.zeros((request.max() + 1, 32), int)
    np.add.at(depth, (words >> 16, words % 32), 1)
    return depth.max(1).sum() / np.ceil(depth.sum(1) / 32).sum()


def sector_use(log, kind):
    """The share of the 32-byte sectors moved that was asked for, counting each warp's request."""
    log, request = requests(log, [kind])
    address = log["address"] - log["address"].min() // 32 * 32
    _, first = np.unique((request << 36) + address, return_index=True)
    return log["size"][first].sum() / (32 * len(np.unique((request << 36) + address // 32)))
