import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import lstmc
from lstmc.backend.llvm.targets import host_target
from lstmc.backend.plan import carries, costs, parallel
from lstmc.backend.plan.kernels import LoopStep
from lstmc.backend.plan.parallel import rows
from lstmc.backend.plan.printer import print_plan
from lstmc.compiler import pipeline
from lstmc.ir.shapes import dims
from lstmc.passes.pipeline import optimize
from lstmc.runtime import native
from lstmc.runtime.cores import cgroup_quotas
from tests.layers import assert_close, assert_identical, onnx_runtime, random_floats, recurrent_layer
from tests.plans import host_plan
from tests.races import races
from tests.random_graphs import random_graph, random_loops

EFFORT = int(os.environ.get("LSTMC_TEST_EFFORT", "1"))


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(native, "usable_cores", lambda: 8)


@pytest.fixture
def all_work_is_shared(many_cores, monkeypatch):
    usual, eager = costs.Costs, {"least_work_to_wake": 0, "least_shared_work": 2}
    monkeypatch.setattr(costs, "Costs", lambda **fields: usual(**fields | eager))
    # Loops are paired only if their kernels count as small.
    monkeypatch.setattr(parallel, "costs_of", lambda target: replace(costs.costs_of(target), least_shared_work=10**5))
    monkeypatch.setattr(rows, "_LEAST_WORK_A_STEP", 1)


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 203, "features": 130},
        {"op": "GRU", "hidden": 70, "features": 9, "direction": "bidirectional"},
        {"hidden": 41, "features": 9},
        {"hidden": 41, "features": 9, "layout": 1},
    ],
    ids=["columns", "directions", "rows", "batch first"],
)
def test_results_have_the_same_bits_at_any_thread_count(many_cores, options):
    layer = recurrent_layer(**options)
    calls = [
        {"x": random_floats(steps, batch, options["features"])}
        for steps, batch in [(30, 1), (9, 7), (5, 101), (60, 33)]
    ]
    single = lstmc.compile(layer, threads=1)
    assert "threads" not in single.dump("plan")
    for threads in (2, 3, 7):
        model = lstmc.compile(layer, threads=threads)
        for inputs in calls:
            assert_identical(model.run(inputs), single.run(inputs))
    assert "threads" in model.dump("plan")
    assert_close(model.run(inputs), lstmc.compile(layer, backend="interpreter").run(inputs))


def assert_no_races(module, calls):
    plan = host_plan(optimize(module), threads=3)
    for inputs in calls:
        shapes = [zip(tensor.shape, inputs[name].shape, strict=True) for name, tensor in module.inputs.items()]
        sizes = {str(dim): size for shape in shapes for dim, size in shape if dim in map(dims.symbol, module.symbols)}
        assert races(plan, sizes) == []


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_have_the_same_bits_when_all_work_is_shared(all_work_is_shared, seed):
    graph = random_graph(seed, moves=14)
    single, shared = (lstmc.compile(graph.module, threads=threads) for threads in (1, 3))
    for inputs in graph.calls:
        assert_identical(shared.run(inputs), single.run(inputs))


@pytest.mark.parametrize("seed", range(100 * EFFORT))
def test_no_thread_touches_what_another_writes(all_work_is_shared, seed):
    graph = random_graph(seed, moves=14)
    assert_no_races(graph.module, graph.calls)


@pytest.fixture
def short_chunks(monkeypatch):
    target = replace(host_target(), l1_bytes=1024, l2_bytes=512 * 1024)
    monkeypatch.setattr(pipeline, "host_target", lambda: target)


@pytest.mark.parametrize("seed", range(100, 100 + 6 * EFFORT))
def test_random_loops_have_no_race_and_the_same_bits(all_work_is_shared, short_chunks, seed):
    graph = random_loops(seed)
    assert_no_races(graph.module, graph.calls[:1])
    single, shared = (lstmc.compile(graph.module, threads=threads) for threads in (1, (2, 3, 7)[seed % 3]))
    for inputs in graph.calls:
        assert_identical(shared.run(inputs), single.run(inputs))


def test_the_random_loops_are_chunked_paired_and_divided(all_work_is_shared, short_chunks):
    plans = [print_plan(host_plan(optimize(random_loops(seed).module), 3)) for seed in range(100, 106)]
    for index in ("$chunk", "$once", "$first_row"):
        assert any(index in plan for plan in plans), index


LOOP_THAT_ONLY_OVERWRITES_ITS_CARRY = """
    func @main(%h: float32[8], %x: float32[T, 8], %few: float32[2, 8], %z: float32[T, 8]) {
      %first = scan %h, %x {carries=1} body(%h: float32[8], %x: float32[8]) {
        %sum = add %h, %x
        %new = tanh %sum
        return %new
      }
      %middle = scan %first, %MIDDLE {carries=1} body(%unused: float32[8], %x: float32[8]) {
        %new = sin %x
        return %new
      }
      %last = scan %h, %z {carries=1} body(%h: float32[8], %x: float32[8]) {
        %product = mul %h, %x
        %new = cos %product
        return %new
      }
      return middle = %middle, last = %last
    }"""


@pytest.mark.parametrize("middle", ["z", "few"], ids=["a loop worth a thread", "a short loop between two such"])
def test_a_carry_is_filled_before_a_loop_that_never_reads_it(many_cores, middle):
    module = lstmc.parse(LOOP_THAT_ONLY_OVERWRITES_ITS_CARRY.replace("MIDDLE", middle))
    model, oracle = lstmc.compile(module, threads=2), lstmc.compile(module, backend="interpreter")
    assert "on 2 threads" in model.dump("plan")
    for steps in (0, 1, 6):
        x, z = random_floats(steps, 8), random_floats(steps, 8, seed=1)
        inputs = {"h": random_floats(8), "x": x, "few": random_floats(2, 8, seed=2), "z": z}
        assert_no_races(module, [inputs])
        assert_close(model.run(inputs), oracle.run(inputs))


def test_the_search_for_races_finds_a_kernel_that_overwrites_its_operand(monkeypatch):
    module = lstmc.parse("""
        func @main(%h: float32[4], %x: float32[T, 4]) {
          %last = scan %h, %x {carries=1} body(%h: float32[4], %x: float32[4]) {
            %back = slice %h {axis=0, start=3, size=4, step=-1}
            %new = add %back, %x
            return %new
          }
          return last = %last
        }""")
    assert not races(host_plan(optimize(module), 1), {"T": 3})
    monkeypatch.setattr(carries, "_can_overwrite", lambda *_: True)
    assert races(host_plan(optimize(module), 1), {"T": 3})


def test_the_search_for_races_finds_one():
    plan = host_plan(optimize(lstmc.parse(LOOP_THAT_ONLY_OVERWRITES_ITS_CARRY.replace("MIDDLE", "z"))), 1)
    steps_shared = tuple(replace(step, threads=2) if isinstance(step, LoopStep) else step for step in plan.steps)
    assert not races(plan, {"T": 3})
    assert races(replace(plan, steps=steps_shared), {"T": 3})


@pytest.mark.parametrize(
    ("mixing", "is_divided"),
    [
        ("transpose %h {perm=[1, 0]}", False),
        ("slice %h {axis=0, start=63, size=64, step=-1}", False),
        ("slice %h {axis=1, start=63, size=64, step=-1}", True),
    ],
)
def test_a_loop_is_divided_by_rows_only_if_they_never_mix(many_cores, mixing, is_divided):
    module = lstmc.parse(f"""
        func @main(%h: float32[64, 64], %x: float32[T, 64, 64]) {{
          %last = scan %h, %x {{carries=1}} body(%h: float32[64, 64], %x: float32[64, 64]) {{
            %mixed = {mixing}
            %sum = add %mixed, %x
            %new = tanh %sum
            return %new
          }}
          return last = %last
        }}""")
    model, inputs = lstmc.compile(module, threads=3), {"h": random_floats(64, 64), "x": random_floats(99, 64, 64)}
    assert ("on 3 threads" in model.dump("plan")) == is_divided
    assert_close(model.run(inputs), lstmc.compile(module, backend="interpreter").run(inputs))


def test_dividing_rows_never_changes_the_order_of_a_sum(many_cores):
    module = lstmc.parse("""
        func @main(%h: float32[4], %x: float32[40, 4000, 4]) {
          %last = scan %h, %x {carries=1} body(%h: float32[4], %x: float32[4000, 4]) {
            %moved = add %x, %h
            %bent = sin %moved
            %sum = reduce_sum %bent {axes=[0]}
            return %sum
          }
          return last = %last
        }""")
    inputs = {"h": random_floats(4), "x": random_floats(40, 4000, 4)}
    assert_identical(lstmc.compile(module, threads=2).run(inputs), lstmc.compile(module, threads=1).run(inputs))


def test_workers_keep_denormals_as_the_caller_does(many_cores):
    module = lstmc.trace(lambda x: x @ np.eye(32, 31, dtype="float32"), lstmc.TensorType(("N", 32)))
    model = lstmc.compile(module, threads=4)
    for _ in range(20):
        assert (model.run({"x": np.full((30_001, 32), 1e-40, "float32")})["output"] == np.float32(1e-40)).all()


def test_one_model_serves_eight_threads(many_cores):
    model = lstmc.compile(recurrent_layer(hidden=200), threads=2)
    calls = [{"x": random_floats(5 + 4 * n, 1 + n, 5, seed=n)} for n in range(8)]
    expected = [model.run(inputs) for inputs in calls]

    def work(n):
        for _ in range(25):
            assert_identical(model.run(calls[n]), expected[n])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_streams_in_threads_are_independent():
    model = lstmc.compile(recurrent_layer("GRU", state=True))

    def final_state(seed):
        stream = model.stream(carry={"h": "h_n"})
        for block in random_floats(200, 2, 1, 5, seed=seed):
            stream.run({"x": block})
        return stream.state

    with ThreadPoolExecutor(8) as pool:
        for seed, state in enumerate(pool.map(final_state, range(8))):
            assert_identical(state, final_state(seed))


def test_compiling_in_threads():
    def check(hidden):
        layer, inputs = recurrent_layer(hidden=hidden, batch=2), {"x": random_floats(4, 2, 5)}
        assert_close(lstmc.compile(layer).run(inputs), onnx_runtime(layer, inputs))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1, 9)))


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2]),
        ("0::/elsewhere", {"cpu.max": "400000 100000"}, [4]),
        (
            "4:cpu,cpuacct:/\n3:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "3000\n", "cpu,cpuacct/cpu.cfs_period_us": "1000\n"},
            [3],
        ),
        *(
            (f"4:{listed}:/a", {f"{mount}/a/cpu.cfs_quota_us": "2000", f"{mount}/a/cpu.cfs_period_us": "1000"}, [2])
            for listed, mount in [
                ("cpuacct,cpu", "cpu,cpuacct"),
                ("cpu,cpuacct", "cpuacct,cpu"),
                ("cpuacct,cpu", "cpu"),
            ]
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, []),
    ],
)
def test_control_group_quotas(tmp_path, membership, files, quotas):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(cgroup_quotas(tmp_path / "membership", tmp_path)) == quotas
