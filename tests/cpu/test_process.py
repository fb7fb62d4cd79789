"""Living in a process: forks, threads, its state, and the cache of machine code."""

import importlib.util
import itertools
import os
import shutil
import sys

import numba
import pytest
from support import output_of, run_python, start_python

import fastequi
from fastequi.cpu.engine import threads
from fastequi.kernels.ir import storage

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Work that is large enough for every kind of thread to share.
THREADED = """
import numpy as np, fastequi
fastequi.set_num_threads(2)
rng = np.random.default_rng(0)
x, weight = rng.random((4, 32, 64, 64), "f4"), rng.random((32, 32, 3, 3), "f4")
layer = fastequi.Conv2d(weight)
assert "threads:   2" in str(layer.plan(x.shape, x.dtype))
expected = layer(x)
def agrees(_=None):
    return all(np.array_equal(y, expected) for y in (layer(x), fastequi.conv2d(x, weight)))
"""
FIRST_CALL = """
import numpy as np, fastequi
print(fastequi.conv2d(np.float32([[1, 2, 3, 4]]), [[1, 1, 1]], padding_mode="circular"))
"""
FIRST_RESULT = "[[7. 6. 9. 8.]]\n"
IN_A_CHILD = f"""
import os, signal
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(200)  # ends a child that hangs
fastequi.check_equivariance
exec({FIRST_CALL!r})
"""
COUNTED_CALL = f"""
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    exec({FIRST_CALL!r})
print("compiled" if compiled.buffer else "loaded")
"""


@pytest.fixture(params=["default", "workqueue"])
def run_threaded(request):
    return lambda code: run_python(THREADED + code, NUMBA_THREADING_LAYER=request.param)


@needs_fork
def test_forked_workers_survive(run_threaded):
    code = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(agrees, range(4)).get(200), agrees())
"""
    assert run_threaded(code) == "[True, True, True, True] True\n"


@needs_fork
def test_a_fork_before_the_import_survives():
    code = f"""
import os, numba
numba.get_num_threads()  # starts Numba's threads
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
exec({THREADED!r})
print(agrees())
"""
    assert run_python(code) == "True\n"


@needs_fork
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
import threading, fastequi
from numba.core import event
class Compiling(event.Listener, threading.Event):
    on_start = on_end = lambda self, _: self.set()
event.register("numba:compile", compiling := Compiling())
threading.Thread(target=fastequi.conv2d, args=([[1.0]], [[1.0]])).start()
compiling.wait()
"""
    assert run_python(code + IN_A_CHILD, NUMBA_CACHE_DIR=tmp_path) == FIRST_RESULT


# Each has another thread call `linger()` while it holds a lock that the child will need.
HOLDERS = {
    "llvmlite": """
def hold():
    with llvmlite.binding.ffi.lib._lock:
        linger()
""",
    "a cached property": """
from fastequi.cpu.conv import direct
slow = next(item for kind in vars(direct).values() if isinstance(kind, type)
            for item in vars(kind).values() if isinstance(item, functools.cached_property))
def hold():
    with getattr(slow, "lock", contextlib.nullcontext()):
        linger()
""",
    "a lazy import": """
class Slow:
    def find_spec(self, name, *_):
        if name == "fastequi.checker.check":
            sys.meta_path.remove(self)
            spec = importlib.machinery.PathFinder.find_spec(name, *_)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (linger(), run(module))
            return spec
sys.meta_path.insert(0, Slow())
def hold():
    fastequi.check_equivariance
""",
}


@needs_fork
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_fork_while_another_thread_holds_a_lock(holder):
    code = f"""
import contextlib, functools, importlib.machinery, sys, threading, time
import fastequi, llvmlite.binding
held = threading.Event()
def linger():
    held.set()
    time.sleep(0.3)
{HOLDERS[holder]}
threading.Thread(target=hold).start()
held.wait()
"""
    assert run_python(code + IN_A_CHILD) == FIRST_RESULT


@needs_fork
def test_forks_during_other_threads_calls(run_threaded):
    code = """
import multiprocessing, threading
busy = True
def work():
    while busy:
        assert agrees()
threading.Thread(target=work).start()
try:
    with multiprocessing.get_context("fork").Pool(4) as pool:
        print(all(pool.map_async(agrees, range(8)).get(200)))
finally:
    busy = False
"""
    assert run_threaded(code).endswith("True\n")  # TBB prints a notice first


STATE = """
import multiprocessing, os, random, signal, sys, threading, warnings
import numpy as np
def state():
    torch = sys.modules.get("torch")
    return (
        torch and torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True),
        [signal.getsignal(number) for number in signal.valid_signals()], dict(os.environ),
        list(warnings.filters), np.geterr(), random.getstate(), repr(np.random.get_state()),
        hasattr(signal, "SIG_BLOCK") and signal.pthread_sigmask(signal.SIG_BLOCK, []),
    )
"""


def test_a_call_leaves_the_process_as_it_found_it():
    code = f"""{STATE}
import numba, fastequi
before = state()
exec({THREADED!r})
assert state() == before
multiprocessing.set_start_method("spawn")
for count in 1, 3, 4:
    numba.set_num_threads(count)
    print(agrees(), numba.get_num_threads())
"""
    assert run_python(code, NUMBA_NUM_THREADS=4) == "True 1\nTrue 3\nTrue 4\n"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize(("imports", "count"), [("torch, fastequi", 1), ("fastequi, torch", 3)])
def test_a_call_leaves_the_threads_of_pytorch(imports, count):
    code = f"""
import {imports}
torch.set_num_threads({count})
torch.get_num_threads()  # only the first use on a thread applies the count
exec({THREADED!r})
print(torch.get_num_threads())
"""
    assert run_python(code, NUMBA_NUM_THREADS=2) == f"{count}\n"


@on_linux
def test_a_call_starts_no_more_threads_than_the_count():
    code = f"""
import os, fastequi
before = len(os.listdir("/proc/self/task"))
exec({THREADED!r})
print(len(os.listdir("/proc/self/task")) - before)
"""
    limits = {"NUMBA_NUM_THREADS": 8, "OPENBLAS_NUM_THREADS": 1}
    layers = {"NUMBA_THREADING_LAYER_PRIORITY": "omp tbb workqueue"}
    assert int(run_python(code, **limits, **layers)) <= 2  # the compiler's may still be ending


@pytest.mark.parametrize(
    ("openmp", "own", "count"),
    [("1", None, 1), (" 3, 2", None, 3), ("1", "8", 8), ("64", None, 8), (None, None, 8)]
    + [(nonsense, None, 8) for nonsense in ("", "0", "-2", "many", "1.5", ",")],
)
def test_the_first_thread_count(monkeypatch, openmp, own, count):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 8)
    given = {"OMP_NUM_THREADS": openmp, "NUMBA_NUM_THREADS": own}
    monkeypatch.setattr(os, "environ", {k: v for k, v in given.items() if v is not None})
    assert threads._first_count() == count


def test_a_worker_with_one_thread_and_a_long_name(tmp_path):
    # Linux names the process after the script, and cuts the name at 15 bytes.
    script = tmp_path / "обработка.py"
    script.write_text(f"#!{sys.executable}\nimport fastequi\nprint(fastequi.get_num_threads())")
    script.chmod(0o755)
    code = f"import os; os.execv({str(script)!r}, ['script'])"
    arguments = ("-c", code) if sys.platform == "linux" else (script,)
    assert output_of(start_python(*arguments, OMP_NUM_THREADS=1, NUMBA_NUM_THREADS=None)) == "1\n"


def test_with_the_jit_disabled(tmp_path):
    code = """
import hashlib, inspect, numba
step = numba.njit(lambda plan, x, out: plan(x, out))
mirrored = fastequi.conv2d(x, weight, padding_mode="reflect")
planned = step(layer.plan(x.shape, x.dtype), x, np.empty_like(expected))
print(inspect.isfunction(step), hashlib.sha256(mirrored.tobytes() + planned.tobytes()).hexdigest())
"""
    disabled = run_python(THREADED + code, NUMBA_DISABLE_JIT=1, NUMBA_CACHE_DIR=tmp_path)
    assert disabled == run_python(THREADED + code).replace("False", "True")


def test_python_threads_survive_and_so_does_a_call_at_exit(run_threaded):
    code = """
import atexit
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as pool:
    print(all(pool.map(agrees, range(40))))
atexit.register(lambda: print(agrees()))
"""
    assert run_threaded(code) == "True\nTrue\n"


def test_eight_processes_start_at_once_on_an_empty_cache(tmp_path):
    processes = [start_python("-c", FIRST_CALL, NUMBA_CACHE_DIR=tmp_path) for _ in range(8)]
    assert [output_of(process) for process in processes] == [FIRST_RESULT] * 8
    assert run_python(COUNTED_CALL, NUMBA_CACHE_DIR=tmp_path) == FIRST_RESULT + "loaded\n"


def flip(path, index):
    content = bytearray(path.read_bytes())
    content[index] ^= 1
    path.write_bytes(content)


def zero_a_sector(path):
    content = path.read_bytes()
    path.write_bytes(content[:512] + bytes(512) + content[1024:])


DAMAGES = {
    "empty": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "a sector zeroed": zero_a_sector,
    "a bit flipped": lambda path: flip(path, path.stat().st_size // 2),
    "a folder": lambda path: (path.unlink(), (path / "inner").mkdir(parents=True)),
}
if sys.platform != "win32":
    DAMAGES["a pipe"] = lambda path: (path.unlink(), os.mkfifo(path))
    DAMAGES["a link to itself"] = lambda path: (path.unlink(), path.symlink_to(path))


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_rejected_and_replaced(tmp_path, damage):
    path, content = tmp_path / "code", bytes(range(256)) * 8
    storage.write(path, content)
    DAMAGES[damage](path)
    assert storage.read(path) is None
    storage.write(path, content)
    assert (storage.read(path), list(tmp_path.iterdir())) == (content, [path])


def test_every_byte_of_a_file_is_checked_and_so_is_its_name(tmp_path):
    storage.write(path := tmp_path / "code", b"machine code")
    for index in range(path.stat().st_size):
        flip(path, index)
        assert storage.read(path) is None
        flip(path, index)
    assert storage.read(path) == b"machine code"
    assert storage.read(path.rename(tmp_path / "other")) is None


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def test_a_damaged_cache_is_compiled_again_and_repaired(tmp_path):
    run_python(FIRST_CALL, NUMBA_CACHE_DIR=tmp_path)
    files = files_in(tmp_path)
    for path, damage in zip(files, itertools.cycle(DAMAGES.values())):
        damage(path)
    assert run_python(COUNTED_CALL, NUMBA_CACHE_DIR=tmp_path) == FIRST_RESULT + "compiled\n"
    assert run_python(COUNTED_CALL, NUMBA_CACHE_DIR=tmp_path) == FIRST_RESULT + "loaded\n"
    assert files_in(tmp_path) == files


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_no_room_for_the_cache(tmp_path):
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))" + FIRST_CALL
    # Python itself would leave bytecode that is cut short.
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1) == FIRST_RESULT
    assert files_in(tmp_path) == []


def copy_sources(package, destination):
    """As Git would where there are no symbolic links."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package.__path__[0], destination, symlinks=True, ignore=ignore)
    assert not any(path.is_symlink() for path in destination.rglob("*"))


@pytest.fixture
def installed(tmp_path):
    """A folder with a copy of the package, and no machine code."""
    copy_sources(fastequi, tmp_path / "fastequi")
    copy_sources(fastequi.kernels, tmp_path / "fastequi" / "kernels")
    return tmp_path


def test_a_checkout_needs_no_symbolic_link(tmp_path):
    copy_sources(fastequi, tmp_path / "fastequi")
    copy_sources(fastequi.kernels, tmp_path / "kernels")
    code = """
        import sys
        from fastequi.kernels.rules import padding
        print(padding.__file__, "kernels" in sys.modules)
    """
    assert run_python(code, cwd=tmp_path) == f"{tmp_path / 'kernels/rules/padding.py'} False\n"


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache ignores HOME")
def test_an_install_with_nowhere_to_write(installed):
    # Permissions do not stop root, but a file where a folder should be stops everyone.
    for source in installed.rglob("__init__.py"):
        source.with_name("__pycache__").touch()
    (home := installed / "home").touch()
    before = set(installed.rglob("*"))
    code = FIRST_CALL + "assert fastequi.kernels.ir.storage.cache_folder() is None"
    nowhere = {"HOME": home, "XDG_CACHE_HOME": None, "NUMBA_CACHE_DIR": None}
    assert run_python(code, cwd=installed, **nowhere) == FIRST_RESULT
    assert set(installed.rglob("*")) == before


def test_a_changed_helper_replaces_the_machine_code(installed):
    assert run_python(FIRST_CALL, cwd=installed, NUMBA_CACHE_DIR=None) == FIRST_RESULT
    helper = installed / "fastequi" / "kernels" / "rules/padding.py"
    helper.write_text(helper.read_text().replace("return position % size", "return 0"))
    assert run_python(FIRST_CALL, cwd=installed, NUMBA_CACHE_DIR=None) == "[[4. 6. 9. 8.]]\n"
