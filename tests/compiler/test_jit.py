import collections
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lstmc
from lstmc import TensorType, ops
from lstmc.compiler.compilation import compile_module

X = np.arange(12, dtype="float32").reshape(4, 3)


@pytest.fixture
def compilations(monkeypatch):
    """The modules that jit has compiled."""
    modules = []

    def counted(module, options):
        modules.append(module)
        return compile_module(module, options)

    monkeypatch.setattr("lstmc.compiler.jit.compile_cached", counted)
    return modules


def test_trace_names_inputs_and_outputs():
    def f(params, x, *rest, flag=False, **options):
        return {"y": x @ params["w"][0], "state": (rest[0], options["extra"] if flag else None)}

    module = lstmc.trace(f, {"w": [X.T], "off": None}, TensorType(("T", 3)), 1.5, flag=True, extra=X)
    assert list(module.inputs) == ["params.w.0", "x", "rest.0", "extra"]
    assert module.outputs["y"].shape == ("T", 4)
    assert list(module.outputs) == ["y", "state.0", "state.1"]
    assert lstmc.parse(str(module)) == module
    assert list(lstmc.trace(lambda x: x, X).outputs) == ["output"]
    assert list(lstmc.trace(lambda x: (x, [x, x]), X).outputs) == ["output.0", "output.1.0", "output.1.1"]


def test_paths_that_are_spelt_alike_stay_apart():
    tree = {"a.b": X, "a": {"b": -X}}
    result = lstmc.jit(lambda tree: tree)(tree)
    assert (result["a.b"] == X).all() and (result["a"]["b"] == -X).all()


def test_results_keep_their_structure():
    Pair = collections.namedtuple("Pair", "first second")
    result = lstmc.jit(lambda p: {"z": [Pair(p.second, None)], "a": ("text", 3, True), 7: ()})(Pair(1, X))
    assert list(result) == ["z", "a", 7] and result["a"] == ("text", 3, True) and result[7] == ()
    assert isinstance(result["z"][0], Pair) and not np.shares_memory(result["z"][0].first, X)
    assert lstmc.jit(lambda: None)() is None


def test_it_compiles_once_for_each_structure_dtype_and_shape(compilations):
    double = lstmc.jit(lambda tree: tree[0] * 2)
    for tree, count in [((X,), 1), ((X + 1,), 1), ([X], 2), ((X[:2],), 3), ((X.astype(int),), 4), ((X,), 4)]:
        np.testing.assert_array_equal(double(tree), tree[0] * 2, strict=True)
        assert len(compilations) == count


def test_the_order_of_a_dict_is_part_of_its_structure():
    first = lstmc.jit(lambda tree: next(iter(tree.values())))
    assert (first({"a": 1, "b": 2}), first({"b": 2, "a": 1})) == (1, 2)


def test_python_numbers_are_weak_run_time_scalars(compilations):
    step = lstmc.jit(lambda x, rate, count: (x * rate**count, count + 1))
    count = 0
    for rate in (0.5, 0.25, 3.0):
        y, count = step(X, rate, count)
        np.testing.assert_allclose(y, X * rate ** (count - 1), rtol=1e-6, strict=True)
    assert (count, type(count), len(compilations)) == (3, int, 1)
    assert step(X, np.float64(2), 1)[0].dtype == np.float64


def test_bools_strings_none_and_named_arguments_are_static(compilations):
    def f(x, count, negate=False, mode=None):
        return ops.tile(-x if negate or mode == "negate" else x, count)

    fast = lstmc.jit(f, static_argnames="count")
    for kwargs in ({}, {"negate": True}, {"negate": False}, {"mode": "negate"}, {"mode": "other"}, {"mode": None}):
        np.testing.assert_array_equal(fast(X, 2, **kwargs), f(X, 2, **kwargs))
    assert fast(X, count=(2, 1)).shape == (8, 3) and fast(X, 2).shape == (4, 6)
    assert len(compilations) == 7


def test_static_values_of_different_types_are_told_apart():
    fast = lstmc.jit(lambda x, scale: x * scale[0], static_argnames=["scale"])
    assert [fast(np.ones(1, "int32"), (scale,)).dtype for scale in (1, 1.0)] == [np.int32, np.float64]


def test_dynamic_axes_compile_once(compilations):
    def f(x, state, lengths=None):
        return x.mean(0) + state[0] + state[1], x.shape[0] * x.shape[1]

    fast = lstmc.jit(f, dynamic={"x": {0: "T", 1: "B"}, "state": {-2: "B"}, "lengths": {0: "B"}})
    for steps, batch in [(3, 2), (1, 1), (7, 5), (2, 0)]:
        x = np.random.default_rng(0).normal(size=(steps, batch, 3))
        found, size = fast(x, state=(x[0], x[-1]))
        np.testing.assert_allclose(found, f(x, (x[0], x[-1]))[0])
        assert size == steps * batch
    assert len(compilations) == 1
    with pytest.raises(lstmc.Error, match="B = 2"):
        fast(np.ones((3, 2, 3)), state=(np.ones((4, 3)),) * 2)


def test_what_is_true_for_every_size_can_be_branched_on():
    def f(x, y):
        steps = x.shape[0]
        assert x.shape == y.shape == ("T", 3) and steps >= 0 and steps + 1 > steps and steps != steps + 1
        return x[-1]

    module = lstmc.trace(f, TensorType(("T", 3)), TensorType(("T", 3)))
    with pytest.raises(lstmc.Error, match=r"T >= 1 \(for test_jit.py:\d+\)"):
        module(X[:0], X[:0])


def test_closed_over_arrays_are_copied_when_they_are_used():
    weight = np.ones(3, "float32")

    def f(x):
        first = x * weight + x * weight
        weight[:] = 2
        return first + x * weight

    module = lstmc.trace(f, X)
    weight[:] = 100
    np.testing.assert_array_equal(module(X), 4 * X)
    assert sum(node.op == "constant" for node in module.walk()) == 2


def test_jit_within_jit_and_as_a_method():
    class Scaler:
        factor = 3

        def scale(self, x):
            return lstmc.jit(lambda y: y * self.factor + x)(x)

        scale = lstmc.jit(scale, static_argnames="self")

    scaler = Scaler()
    np.testing.assert_array_equal(scaler.scale(X), 4 * X)
    assert list(scaler.scale.inspect(scaler, X).inputs) == ["x"]
    with pytest.raises(lstmc.Error, match="takes the instance first"):
        scaler.scale.inspect(X)


def test_precision_reaches_the_compiler():
    x = np.full((2, 2), 1 + 2**-12, "float32")
    assert lstmc.jit(ops.matmul, precision="float16")(x, x)[0, 0] == 2 < lstmc.jit(ops.matmul)(x, x)[0, 0]


def test_odd_arrays_give_the_clean_result(compilations):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(X.shape)
    odd = [np.asfortranarray(X), X[::-1].copy()[::-1], np.repeat(X, 2, 1)[:, ::2], X.astype(">f4"), unaligned]
    f = lstmc.jit(lambda x: ops.tanh(x) @ x.T)
    for x in (*odd, np.ma.array(X), np.broadcast_to(X[0], X.shape)):
        np.testing.assert_array_equal(f(x), f(np.array(x, "float32", order="C")), strict=True)
        np.testing.assert_array_equal(ops.tanh(x), ops.tanh(np.array(x, "float32", order="C")), strict=True)
    assert len(compilations) == 1


def test_tensors_are_taken_as_arrays():
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(lstmc.jit(lambda x: x + 1)(torch.tensor(X, requires_grad=True)), X + 1, strict=True)


def test_threads_trace_and_call_at_once():
    f = lstmc.jit(lambda x, k: ops.scan(lambda c, row: (c + row * k, None), x[0] * 0, x)[0], dynamic={"x": {0: "T"}})

    def work(k):
        return all((f(X[:n], k) == ops.sum(X[:n], 0) * k).all() for n in [1, 2, 3, 4] * 10)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_jitted_function_keeps_no_argument_alive():
    f, x = lstmc.jit(lambda x: x + 1), X.copy()
    f(x), f(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "ops.where"),
        (lambda x: max(x.sum(), 0), "ops.maximum"),
        (lambda x: float(x.sum()), "not known while tracing"),
        (lambda x: x if x.shape[0] == 1 else -x, "ops.where"),
        (lambda x: x if x.shape[0] > 2 else -x, "ops.where"),
        (lambda x: [x[t] for t in range(x.shape[0])], "size T is dynamic"),
        (lambda x: np.zeros(x.shape), "size T is dynamic"),
        (lambda x: list(x), "ops.scan"),
        (lambda x: x.squeeze(), "needs `axis`"),
        (lambda x: X[x.argmax()], "ops.take"),
        (lambda x: object(), "the result 'output'"),
    ],
)
def test_what_cannot_be_traced_says_what_to_use(f, words):
    with pytest.raises(lstmc.Error, match=words):
        lstmc.jit(f, dynamic={"x": {0: "T"}})(X)


def test_leaked_values_are_refused():
    kept = []
    lstmc.trace(lambda x: kept.extend([x, x.shape[0]]), TensorType(("T",)))

    def out_of_a_loop(x):
        ops.scan(lambda c, row: (kept.append(row), None), None, x)
        return kept[-1] + 1

    for use in (
        lambda: kept[0] + 1,
        lambda: lstmc.jit(lambda x: x)(kept[0]),
        lambda: lstmc.trace(lambda x: kept[0], X),
        lambda: lstmc.trace(lambda x: ops.zeros(kept[1]), TensorType(("T",))),
        lambda: lstmc.trace(out_of_a_loop, X),
    ):
        with pytest.raises(lstmc.Error, match="leaked"):
            use()
    assert ops.add(X, 1)[0, 0] == 1


@pytest.mark.parametrize(
    ("options", "args", "words"),
    [
        ({"static_argnames": "size"}, ([1],), "must be hashable"),
        ({"static_argnames": "sise"}, (X,), "did you mean 'size'"),
        ({"dynamic": {"sise": {0: "T"}}}, (X,), "did you mean 'size'"),
        ({"dynamic": {"size.b": {0: "T"}}}, ({"a": X},), "size.a"),
        ({"dynamic": {"size": {2: "T"}}}, (X,), "has 2 axes"),
        ({"dynamic": {"size": {0: "T"}}}, ({"a": [1, 2]},), "pass an array"),
        ({"dynamic": {"size": {0: "T"}}}, ([[1, 2], [3]],), "not an array"),
        ({"dynamic": {"size": {0: "not a name"}}}, (X,), "not a size"),
        ({"dynamic": {"size": [0]}}, (X,), "must look like"),
        ({"precision": "float8"}, (X,), "float8"),
        ({}, (print,), "'size'.*static_argnames"),
        ({}, (X * 1j,), "'size'.*complex"),
        ({}, (2**70,), "too large"),
        ({}, (np.ma.masked_less(X, 1),), "masked"),
        ({}, (X, X), "cannot be called"),
    ],
)
def test_bad_options_and_arguments_are_refused(options, args, words):
    with pytest.raises(lstmc.Error, match=words):
        lstmc.jit(lambda size: size, **options)(*args)


def test_a_list_of_numbers_with_a_dynamic_axis_is_an_array(compilations):
    f = lstmc.jit(lambda x, lengths: x * lengths.sum(), dynamic={"lengths": {0: "B"}})
    for result, total in [(f(X, [1, 2]), 3), (f(X, lengths=(4, 1, 1)), 6), (f(X, [5]), 5), (f(X, np.array([2])), 2)]:
        np.testing.assert_array_equal(result, X * total)
    assert len(compilations) == 2  # by position, and by name


def test_a_bad_option_is_refused_before_the_first_call():
    with pytest.raises(lstmc.Error, match="threads"):
        lstmc.jit(abs, threads=0)


def test_nothing_is_imported_where_a_fork_could_interrupt_it(tmp_path):
    """A child that inherits a half-done import waits for it for ever. A fork waits only for the compiler's lock."""
    program = """if True:
        import sys, numpy as np, lstmc
        from lstmc.support.concurrency import COMPILER_LOCK

        class Watcher:
            def find_spec(name, path, target):
                assert COMPILER_LOCK._is_owned(), name

        sys.meta_path.insert(0, Watcher)
        layer, x = lstmc.nn.LSTM(1, 2), np.ones((1, 1, 1), "float32")
        for name in ("w.npz", "w.safetensors"):
            lstmc.nn.save(name, layer.init())
            (weights,) = layer.export_weights(lstmc.nn.load(name)[1], "onnx")
        lstmc.jit(lstmc.grad(lambda x: lstmc.ops.sum(lstmc.nn.onnx_lstm(x, *weights)[1])))(x)
        assert "onnx" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "scale",
    [
        *(np.sqrt, np.sum, ops.sqrt, lambda n: n**0.5, lambda n: np.clip(n, 1, 9) / 2),
        *(lambda n: np.maximum(n, 1), lambda n: ops.maximum(n, 1), lambda n: 1 + n * np.int64(2)),
    ],
)
def test_a_function_of_a_dynamic_size_or_a_number_has_the_type_that_it_has_eagerly(scale):
    def f(x, n):
        return x / scale(x.shape[0]), x / scale(n)

    x = np.ones(3, "float32")
    for found, expected in zip(lstmc.jit(f, dynamic={"x": {0: "T"}})(x, 5), f(x, 5), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_a_decorator_with_options_and_functions_of_sizes_in_shapes(compilations):
    def f(x):
        length = x.shape[0]
        return x[: ops.minimum(length, 3)], ops.zeros(np.maximum(2, length)), x.reshape(np.int64(3) * length)

    fast = lstmc.jit(dynamic={"x": {0: "T"}})(f)
    for x in (X, X[:1]):
        for found, expected in zip(fast(x), f(x), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x.detach(), "ops.stop_gradient"),
        (lambda x: x.tanh(), "lstmc.ops.* 'tanh'"),
        (lambda x: x.reshape(-1, order="F"), "'order'"),
        (lambda x, y: x, "argument: 'y'"),
    ],
)
def test_a_habit_from_another_library_gets_a_remedy(f, words):
    for transform in (lstmc.trace, lstmc.vjp):
        with pytest.raises(lstmc.Error, match=words):
            transform(f, X)
    assert lstmc.jit(lambda x: hasattr(x, "detach"))(X) is False


def test_an_inner_jit_cannot_lose_float64():
    inner, x = lstmc.jit(lambda x: (x + 1e-10 - x).sum(), precision="float64"), np.ones(1, "float32")
    assert lstmc.jit(inner, precision="float64")(x) == inner(x) > 0
    for outer in (lstmc.jit(inner), lstmc.grad(inner)):
        with pytest.raises(lstmc.Error, match="outermost jit"):
            outer(x)


def test_native_code_comes_from_the_disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LSTMC_CACHE", str(tmp_path))
    x = np.ones(3, "float32")

    def scaled(factor):
        return lstmc.jit(lambda x: x * factor)(x)[0]

    assert [scaled(2.0), scaled(3.0)] == [2, 3]
    monkeypatch.setattr("lstmc.compiler.driver.Compiler.executable", None)
    assert [scaled(2.0), scaled(3.0)] == [2, 3]
