"""A change to what a jitted function closes over is seen, or stops the program."""

import collections
import contextlib
import functools
import hashlib
import itertools
import locale
import logging.handlers
import numbers
import os
import random
import sys
import tempfile
import threading
import time
import types
from unittest import mock

import networkx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lstmc
from lstmc import ops
from lstmc.frontend.tracing.closures import guarded
from lstmc.support.guards import Reachable
from lstmc.support.guards.pages import Pages
from lstmc.support.limits import MAX_COMPARED_BYTES
from tests.work import calls_made

X = np.ones(2, "float32")
LARGE = 20_000

PRELUDE = """
import argparse, collections, contextvars, dataclasses, functools, sys, threading, types, weakref
import numpy as np, lstmc
from lstmc import ops
w = np.ones(2, "float32")
class Base:
    k = 1
    def __init__(self): self.w, self.d = w, {"a": [1]}
    def get(self): return self.w
    @property
    def twice(self): return 2 * self.w
    @classmethod
    def shared(cls): return cls.k
    def __call__(self, x): return x * self.get() * self.k * self.d["a"][0]
class Child(Base):
    def get(self): return super().get() + 1
class Slotted:
    __slots__ = ("k",)
@dataclasses.dataclass
class Fields:
    a: object
o = Base()
"""

# What defines `f`, and a change that it must see.
CHANGES = [
    ("f = lambda x: x * w", "w *= 2"),
    ("f = lambda x: x * w", "w = w * 2"),
    ("f = lambda x: x * (w * 2).T", "w[1] = 5"),
    ("v = w[::-1]; f = lambda x: x * v", "w[0] = 3"),
    ("v = w[:1]; f = lambda x: x * w", "v += 1"),
    ("v = np.ones((2, 2))[:, 0]; f = lambda x: x * v", "v.base[1, 0] = 3"),
    ("v = np.ones(2, 'bfloat16'); f = lambda x: x * v", "v[0] = 3"),
    ("k = 0.0; f = lambda x: ops.arctan2(k * x, -x)", "k = -0.0"),
    ("k = 1; g = lambda: k; f = lambda x: x * g()", "k = 2"),
    ("g = lambda: 1; f = lambda x: x * g()", "g = lambda: 2"),
    ("f = (lambda k: lambda x: x * k)(1)", "f.__closure__[0].cell_contents = 2"),
    ("f = lambda x, v=w: x * v", "w += 1"),
    ("f = lambda x, *, k=1: x * k", "f.__kwdefaults__['k'] = 2"),
    ("f = lambda x: x * f.k; f.k = 1", "f.k = 2"),
    ("f = functools.partial(lambda v, x: x * v, w)", "w += 1"),
    ("m = types.ModuleType('m'); m.k = 1; f = lambda x: x * m.k", "m.k = 2"),
    ("m = types.ModuleType('m'); m.k = 1; f = lambda x: x * (lambda c: c.k)(m)", "m.k = 2"),
    ("f = o", "o.w = 2 * w"),
    ("f = o", "Base.k = 2"),
    ("f = o", "o.k = 2"),
    ("f = o.__call__", "o.d['a'][0] = 2"),
    ("f = o", "Base.get = lambda self: 7"),
    ("f = Child()", "w += 1"),
    ("f = lambda x: x * o.twice", "o.w = 2 * w"),
    ("f = lambda x: x * o.shared()", "Base.k = 2"),
    ("f = lambda x: Base()(x)", "w += 1"),
    ("f = lambda x: x * getattr(o, 'K'.lower())", "o.k = 2"),
    ("f = lambda x: x * getattr(o, 'late', 1)", "o.late = 2"),
    ("s = Slotted(); s.k = 1; f = lambda x: x * [s][0].k", "s.k = 2"),
    ("s = threading.local(); s.k = 1; f = lambda x: x * s.k", "s.k = 2"),
    ("s = argparse.Namespace(k=1); f = lambda x: x * (lambda c: c.k)(s)", "s.k = 2"),
    ("s = Fields(w); f = lambda x: x * dataclasses.astuple(s)[0]", "s.a = 2 * w"),
    ("s = [w]; f = lambda x: x * sum(s)", "s.append(w)"),
    ("s = [1.0] * 99; f = lambda x: x * sum(s)", "s[50] = 2.0"),
    ("s = {'a': (w,)}; f = lambda x: x * sum(v[0] for v in s.values())", "w += 1"),
    ("s = {}; f = lambda x: x * s.get('k', 1)", "s['k'] = 2"),
    ("s = set(); f = lambda x: x * ('k' in s)", "s.add('k')"),
    ("s = collections.deque([1], 1); f = lambda x: x * s[0]", "s.append(2)"),
    ("s = {}; f = lambda x: x * s.setdefault('v', w * 1)", "s['v'] += 1"),
    ("s = {}; f = lambda x: x * s.setdefault('v', 1) * s.get('k', 1)", "s['k'] = 2"),
    ("s = [None]\ndef f(x): s[0] = s[0] or 1; return x * s[0]", "s[0] = 2"),
    ("def f(x): w[1] = 0; return x * w", "w += 1"),
    ("s = np.ma.ones(3); f = lambda x: x * float(s.sum())", "s[1] = np.ma.masked"),
    ("s = np.broadcast_to(w, (2**30, 2)); f = lambda x: x * s[5]", "w += 1"),
    (
        "import sqlite3; s = sqlite3.connect(':memory:'); s.execute('create table t as select 1 as k')\n"
        "f = lambda x: x * s.execute('select k from t').fetchone()[0]",
        "s.execute('update t set k = 2')",
    ),
    (
        "import onnx; s = onnx.TensorProto(dims=[1]); get = lambda m: m.dims[0]; f = lambda x: x * get(s)",
        "s.dims[0] = 2",
    ),
    (
        "import concurrent.futures, pathlib, tempfile; file = tempfile.NamedTemporaryFile()\n"
        "s, pool = [file.name], concurrent.futures.ThreadPoolExecutor(); pool.submit(int).result()\n"
        "pathlib.Path(s[0]).write_text('1')\n"
        "f = lambda x: x * pool.submit(lambda: int(pathlib.Path(s[0]).read_text())).result()",
        "pathlib.Path(s[0]).write_text('2')",
    ),
    ("s = collections.defaultdict(int); f = lambda x: x * s['k']", "s['k'] = 2"),
    ("s = contextvars.ContextVar('s', default=1); f = lambda x: x * s.get()", "s.set(2)"),
    ("s = weakref.ref(o); f = lambda x: x * s().k", "o.k = 2"),
    ("s = memoryview(w); f = lambda x: x * s[0]", "w += 1"),
    ("f = lambda x: x * globals()['w']", "w = w * 2"),
    ("f = lstmc.grad(lambda x: (x * w).sum())", "w += 1"),
    ("f = lstmc.vmap(lambda x: x * w)", "w += 1"),
    ("f = lstmc.checkpoint(lambda x: x * w)", "w += 1"),
    ("g = lstmc.jit(lambda x: x * w); f = lambda x: g(x)", "w += 1"),
    (
        "g = lstmc.custom_vjp(lambda x: x); g.defvjp(lambda x: (x, None), lambda _, c: (c * w,))\n"
        "f = lstmc.grad(lambda x: g(x).sum())",
        "w += 1",
    ),
    ("layer = lstmc.nn.GRU(2, 2); p = layer.init(0); f = lambda x: layer(p, x[None])[0]", "p['bias_ih_l0'] += 1"),
]


def program(source):
    names = {"__name__": "program"}
    exec(PRELUDE + source, names)
    return names


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """Native code would add only time. The list has each module that was compiled."""
    modules = []

    def model(module, options):
        modules.append(module)
        return lstmc.compile(module, backend="interpreter")

    monkeypatch.setattr("lstmc.compiler.jit.compile_cached", model)
    return modules


@pytest.mark.parametrize(("source", "change"), CHANGES)
def test_a_change_is_seen(source, change, interpreted):
    names = program(source)
    f = names["f"]
    fast = lstmc.jit(f)
    old = fast(X), fast(X)
    exec(change, names)
    assert not np.allclose(f(X), old[0])
    expected, compiled = f(X), len(interpreted)
    for _ in range(2):
        np.testing.assert_allclose(fast(X), expected, rtol=1e-5)
    assert len(interpreted) == compiled + 1


def test_an_import_within_the_function_is_followed(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))

    @lstmc.jit
    def f(x):
        from settings import scale

        return x * scale

    for settings.scale in (1, 2):
        assert f(X)[0] == settings.scale


def test_the_environment_is_followed(monkeypatch):
    fast = lstmc.jit(lambda x: x * int(os.getenv("SCALE_OF_X", "1")))
    assert fast(X)[0] == 1
    monkeypatch.setenv("SCALE_OF_X", "2")
    assert fast(X)[0] == 2


def test_static_arguments_and_the_methods_of_arguments_are_followed():
    names = program("Fields.scaled = lambda self: self.a * w")
    static = lstmc.jit(lambda x, o: x * o.k, static_argnames="o")
    method = lstmc.jit(lambda fields: fields.scaled())
    for k in (1, 2):
        names["o"].k = names["w"][0] = k
        assert static(X, names["o"])[0] == method(names["Fields"](X))[0] == k


# Ways to write the element `at` of a large array `w`. NumPy's read-only flag would stop only the first two.
WRITES = [
    "w[at] += 1",
    "view[at] += 1",
    "np.add.at(w, at, 1)",
    "memory[at] += 1",
    "(ctypes.c_float * w.size).from_address(w.ctypes.data)[at] += 1",
    "os.write(pipe[1], (w[at] + 1).tobytes()); os.readv(pipe[0], [w[at:][:1]])",
    "thread = threading.Thread(target=np.add.at, args=(w, at, 1)); thread.start(); thread.join()",
]


@pytest.fixture(params=["reported", "compared"])
def either_system(request, monkeypatch):
    if request.param == "compared":
        monkeypatch.setattr(Pages, "watching", lambda memory: None)


@pytest.mark.parametrize("write", WRITES)
def test_any_write_to_any_part_of_a_large_array_is_seen(write, either_system):
    names = program("import ctypes, os; w = np.ones(20_000, 'float32'); view, memory, pipe = w[:], w.data, os.pipe()")
    w = names["w"]
    whole, part = lstmc.jit(lambda x: x * w.sum()), lstmc.jit(lambda x, v=w[3000:]: x * v.sum())
    for names["at"] in (0, 7777, 7777, LARGE - 1):
        whole(X), part(X)
        exec(write, names)
        assert (whole(X)[0], part(X)[0]) == (w.sum(), w[3000:].sum())


@pytest.mark.parametrize("make", ["ones((300, 300))[::-2, 5:]", "zeros(1 << 22)", "ones(50_000, 'bfloat16')"])
def test_large_arrays_of_other_layouts(make, either_system):
    w = program(f"w = np.{make}")["w"]
    middle = tuple(size // 2 for size in w.shape)
    fast = lstmc.jit(lambda x: x * float(w[middle]))
    for w[middle] in (2, 3):
        assert fast(X)[0] == fast(X)[0] == w[middle]


def test_a_mapped_file_that_is_written_through_another_mapping(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(LARGE))
    w, other = (np.load(tmp_path / "w.npy", mmap_mode=mode) for mode in ("r", "r+"))
    fast = lstmc.jit(lambda x: x * w[9000])
    for other[9000] in (2, 3, 4):
        assert fast(X)[0] == other[9000]


def test_an_array_that_cannot_be_watched_or_compared_is_refused(monkeypatch):
    monkeypatch.setattr(Pages, "watching", lambda memory: None)
    w = np.zeros(MAX_COMPARED_BYTES + 1, np.uint8)
    with pytest.raises(lstmc.Error, match="too large to compare"):
        lstmc.jit(lambda x: x * w[0])(X)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_child_sees_its_own_writes():
    w = np.ones(LARGE)
    fast = lstmc.jit(lambda x: x * w[9000])
    fast(X), fast(X)
    if (child := os.fork()) == 0:
        try:
            os._exit(sum(int(fast(X)[0]) for w[9000] in (2, 3, 4)))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    for w[9000] in (1, 5):
        assert fast(X)[0] == w[9000]


def test_a_large_array_is_read_again_only_after_a_write_and_traced_again_only_after_a_change(monkeypatch):
    w, traces, digests, sha256 = np.ones(LARGE), [], [], hashlib.sha256
    fast = lstmc.jit(lambda x: traces.append(x) or x * w[9000])
    fast(X)
    monkeypatch.setattr(hashlib, "sha256", lambda memory: digests.append(memory) or sha256(memory))
    for _ in range(3):
        np.ones(1 << 23), fast(X)  # the first makes page faults
    assert not digests
    w[9000] = 1
    fast(X), fast(X)
    assert len(traces) == 1 and len(digests) <= 1


READS = [
    "float(open(path).read())",
    "float(pathlib.Path(path).read_text())",
    "np.loadtxt(path)",
    "np.fromfile(path, sep=' ')",
    "(file.seek(0), float(file.read()))[1]",
    "float(subprocess.check_output(['cat', path]))",
    "os.path.getsize(path)",
    "len(os.listdir(folder))",
    "len(glob.glob(f'{folder}/*'))",
    "os.path.exists(f'{folder}/second')",
]


@pytest.mark.parametrize("read", READS)
def test_a_change_to_a_file_is_seen(read, tmp_path):
    (path := tmp_path / "first").write_text("2")
    source = f"import glob, os, pathlib, subprocess; folder, path = {str(tmp_path)!r}, {str(path)!r}"
    f = program(f"{source}; file = open(path, 'rb', 0); f = lambda x: x * {read}")["f"]
    old = (fast := lstmc.jit(f))(X)[0]
    path.write_text("30")
    (tmp_path / "second").touch()
    assert fast(X)[0] == f(X)[0] != old


def test_a_file_that_a_library_opens_from_c(tmp_path):
    fast = lstmc.jit(lambda x: x * load_file(tmp_path / "w.safetensors")["w"])
    for value in (2, 3):
        save_file({"w": X * value}, tmp_path / "w.safetensors")
        assert fast(X)[0] == value


@pytest.mark.skipif(sys.platform != "linux", reason="reads /dev")
def test_a_file_that_the_kernel_makes_up_is_read_for_each_call():
    fast = lstmc.jit(lambda x: x * float(np.fromfile("/dev/urandom", np.uint32, 1)[0]))
    assert fast(X)[0] != fast(X)[0]


def test_a_dataset_of_an_open_hdf5_file(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "w.h5", "w") as file:
        dataset = file.create_dataset("w", data=X)
        fast = lstmc.jit(lambda x: x * dataset[0])
        assert [fast(X)[0] for dataset[0] in (2, 3)] == [2, 3]


@pytest.mark.parametrize("state", [[1.0], np.ones(2), np.ones(LARGE)])
def test_a_change_by_another_thread_just_after_the_trace_is_seen(state, monkeypatch):
    def change(search, other):
        state[0] = 2.0
        return False

    monkeypatch.setattr(Reachable, "goes_beyond", change)
    fast = lstmc.jit(lambda x: x * state[0])
    assert [fast(X)[0], fast(X)[0]] == [1, 2]


def test_a_function_that_reads_no_file_checks_none(monkeypatch):
    fast = lstmc.jit(lambda x: logging.getLogger(__name__).warning("tracing") or ops.tanh(x))
    fast(X)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", (asked := []).append)
        fast(X)
    assert not asked


def test_a_file_that_is_only_written_causes_no_more_traces(tmp_path):
    def f(x):
        with open(tmp_path / "log", "a") as log:
            log.write(".")
        return x

    first, second = lstmc.jit(f), lstmc.jit(f)
    for _ in range(3):
        first(X), second(X)
    assert (tmp_path / "log").read_text() == ".."


@pytest.fixture
def package():
    """It looks installed, and `outer` reaches its state only through two more functions."""
    module = types.ModuleType("installed")
    module.__file__ = os.path.join("site-packages", "installed.py")
    source = "import random; scale = 1; outer = lambda: middle(); middle = lambda: inner(); inner = lambda: scale"
    exec(source, vars(module))
    return module


@pytest.mark.parametrize("hooks", [(), ("trace",), ("profile",), ("trace", "profile")])
def test_a_change_deep_in_an_installed_package_is_seen_even_under_a_debugger(package, hooks):
    fast, earlier = lstmc.jit(lambda x: x * package.outer()), (sys.gettrace(), sys.getprofile())
    for hook in hooks:
        getattr(sys, f"set{hook}")(lambda *event: None)
    try:
        found = [fast(X)[0] for package.scale in (2, 3)]
    finally:
        sys.settrace(earlier[0]), sys.setprofile(earlier[1])
    assert found == [2, 3]


def test_a_draw_deep_in_an_installed_package_is_refused(package):
    exec("generator = random.Random(0); inner = lambda: generator.random()", vars(package))
    with pytest.raises(lstmc.Error, match="every call would repeat"):
        lstmc.jit(lambda x: x * package.outer())(X)


@pytest.mark.parametrize("size", [8, LARGE])
def test_a_tensor_and_an_array_that_shares_its_memory(size):
    tensor = pytest.importorskip("torch").ones(size)
    shared = tensor.numpy()
    for f in (lambda x: x * shared[5], lambda x: x * tensor.numpy()[5]):
        fast = lstmc.jit(f)
        for value in (2, 3):
            tensor[5] = value
            assert fast(X)[0] == value


def test_a_write_through_a_tensor_made_from_a_large_array_is_seen():
    array = np.ones(100_000, "float32")
    tensor, fast = pytest.importorskip("torch").from_numpy(array), lstmc.jit(lambda x: x * array[9000])
    for value in (2, 3):
        tensor.data[9000] = value  # which does not count as a new version
        assert fast(X)[0] == value


def test_what_is_not_read_is_not_watched():
    class Trainer:
        def step(self, x):
            traces.append(x)
            return x * self.state["rate"] / len(self.data) * self.data.shape[0]

    trainer, traces = Trainer(), []
    trainer.data, trainer.losses, trainer.state = np.ones(LARGE), [], {"rate": 2, "step": 0}
    fast = lstmc.jit(trainer.step)
    for _ in range(3):
        trainer.losses.append(fast(X))
        trainer.data += 1
        trainer.state["step"] += 1
        trainer.state["rate"] = int("2")
    assert len(traces) == 1


def test_counting_and_logging_traces_causes_no_more_of_them():
    count, counts, log, box = 0, collections.Counter(), [], types.SimpleNamespace(n=0)

    def f(x):
        nonlocal count
        count += 1
        counts["f"] += 1
        box.n += 1
        log.append(x.shape)
        logging.getLogger(__name__).info("tracing")
        return x

    first, second = lstmc.jit(f), lstmc.jit(f)
    for _ in range(3):
        first(X), first(X[:1]), second(X), f(X)
    assert count == counts["f"] == box.n == len(log) == 3 + 3


def test_a_change_with_no_effect_on_the_graph_compiles_nothing(interpreted):
    epoch = 0
    fast = lstmc.jit(lambda x: x * (2 if epoch > 2 else 1))
    found = []
    while epoch < 5:
        found.append(fast(X)[0])
        epoch += 1
    assert found == [1, 1, 1, 2, 2] and len(interpreted) == 2


def test_the_guards_do_not_grow_with_the_data():
    def count(n):
        w, table = np.ones(n * LARGE), dict.fromkeys(range(n * 100), 1.0)
        return len(Reachable([lambda x, k: ops.tanh(x * w) * table[k]]).guards_for_trace())

    assert count(1) == count(10) < 12


GENERATOR, LEGACY, PYTHON = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
BATCHES = itertools.count()


def coin():
    from random import choice

    return choice([1, 2])


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(size=2),
        lambda: random.random(),
        lambda: 1 + (random.random() < 1e-9),
        lambda: GENERATOR.normal(),
        lambda: GENERATOR.spawn(1)[0].normal(),
        lambda: LEGACY.rand(),
        lambda: PYTHON.gauss(),
        lambda: np.random.default_rng().normal(),
        lambda: random.Random().random(),
        lambda: int.from_bytes(os.urandom(6)) / 2**48,
        lambda: time.perf_counter_ns() % 10**6,
        lambda: next(BATCHES),
        coin,
    ],
)
def test_a_draw_in_python_is_refused(draw):
    with pytest.raises(lstmc.Error, match="every call would repeat"):
        lstmc.jit(lambda x: x + draw())(X)


@pytest.mark.parametrize(
    "repeat",
    [
        lambda f, x: ops.scan(lambda h, _: (f(h), None), x, length=3)[0],
        lambda f, x: ops.while_loop(lambda h: h[0] > 99, f, x),
        lambda f, x: lstmc.vmap(f)(x),
    ],
)
def test_a_draw_for_each_step_or_entry_is_refused_even_with_a_seed(repeat):
    def f(x):
        rng = np.random.default_rng(0)
        return repeat(lambda h: h + rng.normal(), x).sum()

    with pytest.raises(lstmc.Error, match=r"every (step|entry) would repeat"):
        lstmc.grad(f)(X)


def test_a_count_that_reaches_the_result_is_refused():
    def f(x):
        state.step += 1
        return x / state.step

    state = types.SimpleNamespace(step=0)
    with pytest.raises(lstmc.Error, match="every call would repeat"):
        lstmc.jit(f)(X)


def test_a_count_that_is_printed_stops_growing():
    def f(x):
        state.count += 1
        print("trace", state.count)
        return x

    state = types.SimpleNamespace(count=0)
    first, second = lstmc.jit(f), lstmc.jit(f)
    for _ in range(5):
        first(X), second(X)
    assert state.count == 4


def test_a_draw_from_a_fixed_seed_is_a_constant():
    def f(x):
        np.random.seed(3)
        return x + np.random.normal(size=2) + np.random.default_rng(1).normal(size=2)

    np.testing.assert_allclose(lstmc.jit(f)(X), f(X))


def test_a_draw_by_another_thread_is_not_the_functions():
    def f(x):
        asked.set(), drawn.wait()
        return x

    asked, drawn = threading.Event(), threading.Event()
    threading.Thread(target=lambda: (asked.wait(), np.random.normal(), drawn.set())).start()
    assert lstmc.jit(f)(X)[0] == 1


@pytest.mark.parametrize(
    "ask",
    [
        lambda n: n in {2, 512},
        lambda n: {2: 3}.get(n, 1),
        lambda n: (n,) in {(2,)},
        lambda n: functools.cache(lambda size: 1)(n),
        lambda n: str(n) == "2",
        lambda n: {"2": 3}.get(f"{n}", 1),
        lambda n: len([0.0] * n),
        lambda n: len(n * (1,)),
    ],
)
def test_a_dynamic_size_is_not_looked_up_or_counted_to(ask):
    with pytest.raises(lstmc.Error, match="size T is dynamic"):
        lstmc.jit(lambda x: x * ask(x.shape[0]), dynamic={"x": {0: "T"}})(X)


@pytest.mark.parametrize(
    "ask",
    [
        lambda n: isinstance(n, int),
        lambda n: isinstance(n + 1, numbers.Integral),
        lambda n: isinstance(n, float),
        lambda n: np.isscalar(n),
        lambda n: sum(divmod(7, n)),
        lambda n: (n + 1) % -2 + 7 // -n + (1 - n) // 2 + -7 % n,
    ],
)
def test_a_dynamic_size_answers_as_an_integer(ask):
    assert lstmc.jit(lambda x: x * ask(x.shape[0]), dynamic={"x": {0: "T"}})(X)[0] == ask(2)


def test_a_call_into_a_large_package_adds_little_work():
    def f(x):
        return x * len(networkx.path_graph(3))

    fast = lstmc.jit(f)
    assert fast(np.float32(2)) == 6
    assert calls_made(fast, np.float32(2)) < 2000


# What is set up, what is read, and how it is changed.
LIBRARY_STATE = [
    ("event = threading.Event()", "event.is_set()", "event.set()"),
    ("shared = multiprocessing.Value('d', 1)", "shared.value", "shared.value = 2"),
    ("raw = (ctypes.c_float * 2)()", "np.frombuffer(raw, 'f')", "raw[0] = 2"),
    ("mapped = mmap.mmap(-1, 8)", "mapped[0]", "mapped[0] = 2"),
    ("text = io.StringIO('1')", "float(text.getvalue())", "text.write('2')"),
    ("table = np.zeros(1, [('a', 'f')]); record = table[0]", "record['a']", "table['a'] = 2"),
    ("class Flag(threading.Event): pass\nflag = Flag()", "flag.is_set()", "flag.set()"),
    ("words = {'a': 0}", "len(words)", "words['b'] = 1"),
]


@pytest.mark.parametrize(("setup", "read", "change"), LIBRARY_STATE)
def test_a_change_to_a_librarys_object_is_seen(setup, read, change):
    state = program(f"import ctypes, io, mmap, multiprocessing\n{setup}\nf = lambda x: x * {read}")
    old = (fast := lstmc.jit(state["f"]))(X)[0]
    exec(change, state)
    assert fast(X)[0] == state["f"](X)[0] != old


# What defines `f`, and a block within which a library gives it another result.
PATCHES = [
    ("f = lambda x: np.tanh(x)", "mock.patch('numpy.tanh', np.sin)"),
    ("f = lambda x: x * np.tanh(1)", "mock.patch('numpy.tanh', return_value=3)"),
    ("f = lambda x: x * math.cos(1)", "mock.patch('math.cos', spec=True, return_value=3)"),
    ("f = lambda x: x * math.cos(1)", "mock.patch('math.cos', autospec=True, return_value=3)"),
    ("f = lambda x: x * np.pi", "mock.patch('numpy.pi', 3)"),
    ("f = lambda x: x * np.linalg.norm(w)", "mock.patch('numpy.linalg.norm', sum)"),
    ("f = lambda x: ops.tanh(x)", "mock.patch('lstmc.ops.tanh', ops.sin)"),
    ("def f(x):\n from math import tau\n return x * tau", "mock.patch('math.tau', 3)"),
    ("name = 'e'; f = lambda x: x * getattr(math, name)", "mock.patch('math.e', 3)"),
    ("f = lambda x: x * round(1.2)", "mock.patch('builtins.round', math.ceil)"),
    ("f = lambda x: x * round(1.2)", "mock.patch.dict(globals(), round=math.ceil)"),
    ("f = lambda x: x * len(open(os.devnull).read())", "mock.patch('builtins.open', mock.mock_open(read_data='1'))"),
    ("f = lambda x: x * statistics.fmean([1])", "mock.patch('statistics.fsum', return_value=3)"),
    ("f = lambda x: x * Fraction(1, 3).numerator", "mock.patch.object(Fraction, 'numerator', 3)"),
    ("s = Fraction(1, 3); f = lambda x: x * s.numerator", "mock.patch.object(Fraction, 'numerator', 3)"),
    (
        "f = lambda x: x * (urllib.parse.urlsplit('a').geturl() == 'a')",
        "mock.patch('urllib.parse.SplitResult.geturl', lambda self: 'b')",
    ),
    (
        "f = lambda x: x * (urllib.parse.urlsplit('a').geturl() == 'a')",
        "mock.patch('urllib.parse.SplitResult.geturl')",
    ),
    ("s = threading.Event(); f = lambda x: x * s.is_set()", "mock.patch.object(s, 'is_set', lambda: True)"),
    ("f = lambda x: x * o.twice", "mock.patch.object(Base, 'twice', new_callable=mock.PropertyMock, return_value=3)"),
    ("f = lambda x: x * o.shared()", "mock.patch.object(Base, 'shared', classmethod(lambda cls: 3))"),
    ("f = lambda x: x * float(decimal.Decimal(1) / 3)", "decimal.localcontext(prec=1)"),
    ("f = lambda x: x * len(str(w / 3))", "np.printoptions(precision=1)"),
    ("f = lambda x: x * len(f'{w / 3}')", "np.printoptions(precision=1)"),
    (
        "def f(x):\n try: return x * min(np.float32(1) / 0, 2)\n except FloatingPointError: return x",
        "np.errstate(all='raise')",
    ),
    ("f = lambda x: x * len(os.getcwd())", "contextlib.chdir('/')"),
]


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("starts_patched", [False, True])
@pytest.mark.parametrize(("source", "patch"), PATCHES)
def test_a_patch_or_a_setting_of_a_library_is_seen_and_so_is_its_end(source, patch, starts_patched):
    imports = "import contextlib, decimal, math, os, statistics, urllib.parse; from unittest import mock\n"
    state = program(f"{imports}from fractions import Fraction\n{source}")
    fast, found = lstmc.jit(f := state["f"]), []
    for is_patched in (starts_patched, not starts_patched, starts_patched):
        with eval(patch, state) if is_patched else contextlib.nullcontext():
            found.append(fast(X)[0])
            assert found[-1] == pytest.approx(f(X)[0])
    assert found[0] != found[1]


def test_what_a_mock_gives_is_followed():
    fast = lstmc.jit(lambda x: x * np.cbrt(8))
    with mock.patch("numpy.cbrt", return_value=1) as cbrt:
        assert [fast(X)[0] for cbrt.return_value in (3, 4)] == [3, 4]


def test_the_locale_is_followed(request):
    request.addfinalizer(functools.partial(locale.setlocale, locale.LC_CTYPE, locale.setlocale(locale.LC_CTYPE)))
    fast = lstmc.jit(lambda x: x * (locale.getencoding() == "UTF-8"))
    assert [locale.setlocale(locale.LC_CTYPE, name) and fast(X)[0] for name in ("C", "C.UTF-8")] == [0, 1]


def test_pytorchs_modes_are_followed():
    torch = pytest.importorskip("torch")
    fast = lstmc.jit(lambda x: x * (torch.eye(2) @ torch.eye(2)).element_size() + torch.is_grad_enabled())
    assert [mode(lambda: fast(X)[0])() for mode in (torch.enable_grad(), torch.no_grad(), torch.autocast("cpu"))] == [
        5,
        4,
        3,
    ]


def test_pytorchs_default_type_is_followed(request):
    torch = pytest.importorskip("torch")
    request.addfinalizer(functools.partial(torch.set_default_dtype, torch.float32))
    fast = lstmc.jit(lambda x: x * torch.ones(1).element_size())
    assert [torch.set_default_dtype(kind) or fast(X)[0] for kind in (torch.float32, torch.float64)] == [4, 8]


@pytest.mark.parametrize("folder", [None, *filter(os.path.isdir, ["/dev/shm"])])
@pytest.mark.parametrize("read", [lambda path: np.memmap(path, "f", "r"), lambda path: np.fromfile(path, "f")])
def test_a_file_that_the_function_opens_and_a_mapping_writes(folder, read):
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        mapped, path = np.memmap(file.name, "f", "w+", shape=2), file.name
        fast = lstmc.jit(lambda x: x * float(read(path)[0]))
        assert [fast(X)[0] for mapped[0] in (1, 2, 3)] == [1, 2, 3]


def test_a_memory_map_can_be_closed_after_a_call():
    state = program("import mmap; mapped = mmap.mmap(-1, 8); f = lambda x: x * mapped[0]")
    (fast := lstmc.jit(state["f"]))(X)
    state["mapped"].close()
    with pytest.raises(ValueError, match="closed"):
        fast(X)


def test_a_length_is_checked_without_the_items():
    words, traces = {"a": 0}, []
    fast = lstmc.jit(lambda x: traces.append(x) or x * len(words))
    for words["a"] in range(3):
        fast(X)
    assert len(traces) == 1


WRITES = [
    "log.warning('tracing')",
    "os.path.isdir(folder)",
    "os.path.exists(f'{folder}/log')",
    "pytest.importorskip('h5py').File(f'{folder}/saved.h5', 'w').close()",
]


@pytest.mark.parametrize("action", WRITES)
def test_logs_and_files_that_are_not_read_cause_no_more_traces(action, tmp_path):
    log, traces = logging.Logger("rotating"), []
    log.addHandler(handler := logging.handlers.RotatingFileHandler(tmp_path / "log", maxBytes=10**6))
    state = {"log": log, "traces": traces, "folder": str(tmp_path), "os": os, "pytest": pytest}
    fast = lstmc.jit(eval(f"lambda x: (traces.append(x), {action}, x)[-1]", state))
    fast(X), fast(X), traces.clear()
    for step in range(3):
        log.warning("step"), (tmp_path / f"checkpoint{step}").touch(), fast(X)
    handler.close()
    assert not traces


def test_a_large_package_outside_site_packages_is_guarded_only_where_it_ran(monkeypatch):
    for name in ["large", *(f"large.part{n}" for n in range(20))]:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    large = sys.modules["large"]
    unused = "".join(f"f{n} = lambda: f{n + 1}()\n" for n in range(200))
    exec(f"{unused}scale = 1; get = lambda: scale or getattr(f0(), 'x')", vars(large))
    pick = lambda: large  # noqa: E731
    fast = lstmc.jit(lambda x: x * pick().get())
    assert [fast(X)[0] for large.scale in (2, 3)] == [2, 3]
    assert len(guarded(lambda: types.SimpleNamespace(module=pick().get()), [lambda: pick().get()])[1]) < 20
