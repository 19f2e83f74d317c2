"""What only a whole process can show: forks, exit, idle workers and memory. Each scenario runs in its own."""

import os
import platform
import subprocess
import sys
import textwrap

import pytest

from tests.cases import ROOT

PRELUDE = """
import copy, ctypes, gc, multiprocessing, os, subprocess, sys, threading, time
if sys.platform == "linux":
    # Where huge pages are the default, resident memory grows by megabytes whenever the kernel gets round to it.
    PR_SET_THP_DISABLE = 41
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
import numpy as np
import lstmc
from lstmc.runtime import native
from tests.layers import assert_identical, random_floats, recurrent_layer

native.usable_cores = lambda: 2
model = lstmc.compile(recurrent_layer(hidden=256, batch=1))
inputs = {"x": random_floats(50, 1, 5)}
expected = model.run(inputs)

def compile_small():
    return lstmc.compile(recurrent_layer("RNN", steps=2, batch=1, hidden=3, state=True))

def in_background(work):
    def repeat():
        while True:
            work()
    threading.Thread(target=repeat, daemon=True).start()

def resident_kilobytes():
    gc.collect()
    if os.path.exists("/proc/self/statm"):
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))
"""


def run(scenario):
    program = PRELUDE + textwrap.dedent(scenario)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # NumPy's own workers spin, one for each core
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_fork_after_use_and_during_other_threads_work():
    output = run("""
        in_background(compile_small)
        in_background(lambda: model.run(inputs))
        def child():
            assert_identical(model.run(inputs), expected)
            assert_identical(lstmc.compile(model.module).run(inputs), expected)
        for _ in range(6):
            time.sleep(0.03)
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            print(process.exitcode)
    """)
    assert output.split() == ["0"] * 6


def test_threads_and_forked_children_share_the_cache_and_a_library(tmp_path):
    output = run(f"""
        os.chdir({str(tmp_path)!r})
        os.environ["LSTMC_CACHE"] = "cache"
        from concurrent.futures import ThreadPoolExecutor
        from lstmc.support import disk_cache
        model.module.save("model.lir")
        lstmc.compile("model.lir").export("model.so")
        library = lstmc.load_library("model.so")

        def use(_=None):
            for each in (library, lstmc.load_library("model.so"), lstmc.compile("model.lir")):
                assert_identical(each.run(inputs), expected)

        disk_cache.clear(disk_cache.folder())
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(use, range(8)))
        in_background(use)
        in_background(lambda: library.run(inputs))
        for _ in range(4):
            time.sleep(0.03)
            process = multiprocessing.get_context("fork").Process(target=use, daemon=True)
            process.start()
            process.join(60)
            print(process.exitcode)
    """)
    assert output.split() == ["0"] * 4
    assert {file.suffix for file in (tmp_path / "cache").iterdir()} == {".lstmc"}


def test_a_forked_child_steps_its_own_copy_of_a_pool():
    output = run("""
        W = random_floats(256, 256) / 16
        def cell(x, h):
            return dict.fromkeys(["y", "next"], lstmc.ops.tanh(x + h @ W))
        vector, frames = lstmc.TensorType((256,)), {"x": random_floats(64, 256)}
        shared = lstmc.compile(lstmc.trace(cell, vector, vector), threads=2)
        pool, busy, twin = (shared.pool(64, carry={"h": "next"}) for _ in range(3))
        in_background(lambda: busy.run(frames))
        for _ in range(3):
            pool.run(frames)
            twin.run(frames)
            after = copy.copy(twin).run(frames)
            process = multiprocessing.get_context("fork").Process(
                target=lambda: assert_identical(pool.run(frames), after), daemon=True
            )
            process.start()
            process.join(60)
            print(process.exitcode)
        assert_identical(pool.state, twin.state)
    """)
    assert output.split() == ["0"] * 3


def test_spawn_receives_a_model():
    output = run("""
        in_background(compile_small)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert_identical(pool.apply(model.run, (inputs,)), expected)
        print("same")
    """)
    assert output == "same\n"


def test_exit_while_other_threads_run_and_compile():
    output = run("""
        for work in (compile_small, lambda: model.run(inputs), lambda: model.run(inputs)):
            in_background(work)
        time.sleep(0.3)
        print("leaving")
    """)
    assert output == "leaving\n"


def test_idle_workers_use_no_processor_time():
    """The bound is on processor time, which other work on the machine does not add to."""
    output = run("""
        assert " threads" in model.dump("plan")
        model.run(inputs)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before)
    """)
    assert float(output) < 0.05


def test_memory_stays_flat_over_compiles_and_stream_steps():
    output = run("""
        for _ in range(20):
            compile_small()
        before = resident_kilobytes()
        for _ in range(200):
            compile_small()
        print((resident_kilobytes() - before) / 200)

        stream, block = compile_small().stream(carry={"h": "h_n"}), {"x": random_floats(2, 1, 5)}
        before = resident_kilobytes()
        for _ in range(1_000_000):
            stream.run(block)
        print(resident_kilobytes() - before)
    """)
    per_compile, over_all_steps = map(float, output.split())
    assert per_compile < 55
    assert over_all_steps < 1000


def test_ctrl_c_stops_a_call_that_would_never_end():
    run("""
        import signal, traceback
        from lstmc import ops
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        weights = random_floats(64, 64) / 8
        def spin(x, count):
            step = lambda s: (s[0] + 1, ops.tanh(s[1] @ weights))
            return ops.while_loop(lambda s: s[0] != count, step, (np.int64(0), x))[1]
        def divided_by_rows(x, count):
            return ops.scan(lambda h, _: (ops.tanh(h @ weights), None), x, None, length=2**30)[0]
        x = random_floats(64, 64)
        for function in (spin, divided_by_rows):
            compiled = lstmc.jit(function)
            compiled.inspect(x, np.int64(-1))
            for _ in range(2):
                threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
                try:
                    compiled(x, np.int64(-1))
                except KeyboardInterrupt as interrupt:
                    frames = [frame.name for frame in traceback.extract_tb(interrupt.__traceback__)]
                assert frames[-1] == "raise_if_interrupted", frames
        assert_identical(model.run(inputs), expected)
    """)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have rules of their own")
def test_large_outputs_need_no_fresh_pages():
    output = run("""
        import resource
        scaled, x = lstmc.jit(lambda x: [x * k for k in range(2, 22)], threads=1), random_floats(256, 256)
        faults = []
        for _ in range(10):
            scaled(x)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(faults[-1] - faults[2])
    """)
    assert int(output) < 1000  # the outputs of one call fill 1,280 pages
