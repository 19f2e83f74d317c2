"""Origins and names last from the source to the assembly."""

import re
import subprocess
import sys

import numpy as np
import pytest

import lstmc
from lstmc.ir import Builder, TensorType, ops
from lstmc.ir.text.differences import renamed_like
from lstmc.runtime.reports import KernelTime
from lstmc.workbench.bench import benchmarking, roofline
from lstmc.workbench.verify.random_inputs import random_inputs


def workload(steps=5, hidden=3, **options):
    module, weights = lstmc.workloads.unrolled_lstm(steps, hidden, **options)
    return lstmc.load(module, constants=weights)


@pytest.mark.parametrize("precision", [None, "float16", "int8"])
def test_the_workload_keeps_its_origins_and_the_names_of_its_state(precision):
    module = lstmc.compile(workload(9, 32, shared_weights=True), precision=precision).optimized
    assert all(node.origin for node in module.walk() if node.operands)
    (loop,) = (node for node in module.walk() if node.op is ops.SCAN)
    assert {"h", "c"} <= {x.name for x in ops.split_scan_inputs(loop, loop.body.params)[1]}
    assert {"h", "c"} <= {x.name for x in loop.body.results}


def test_a_replacement_takes_the_name_of_what_it_replaces():
    b = Builder()
    (gate,) = b.emit("neg", [b.input("x", TensorType((2,)))], name="gate")
    module = lstmc.ir.rewrite(b.module({"y": gate}), lambda b, node, xs: b.mul(xs[0], -1))
    assert "%gate = mul %x" in str(module)


def test_a_diff_gives_no_value_the_name_of_another():
    old, new = (["func @f(%x: bool[]) {", f"  %{name} = not %x : bool[]", "}"] for name in "hc")
    assert renamed_like(old, new) == new


def test_a_kernel_has_one_name_in_the_plan_the_profile_and_the_code():
    model = lstmc.compile(workload())
    names = re.findall(r"(?m)^ *([a-z]+\d+): [a-z]", model.dump("plan"))
    assert names == [kernel.name for kernel in model.profile(random_inputs(model.module, 0), seconds=0)]
    assert {"product1", "product2"} <= set(names) == set(re.findall(r"(?m)^_?model\.([a-z]+\d+):", model.dump("asm")))


def test_long_constants_print_short_and_are_saved_whole(tmp_path):
    module = workload()
    assert max(len(line) for line in str(module).splitlines() if "constant" in line) < 160
    assert lstmc.parse(str(module)) == module
    module.save(tmp_path / "m.lir")
    assert "weights(" not in (tmp_path / "m.lir").read_text()


def test_a_small_module_goes_through_a_pipe_with_its_weights():
    def dump(*arguments, text=None):
        command = [sys.executable, "-m", "lstmc", "dump", *arguments]
        return subprocess.run(command, input=text, capture_output=True, check=True).stdout

    assert dump("-", text=(text := dump())) == text


def test_the_limit_allows_for_threads_caches_and_masks(monkeypatch):
    l1, l2 = roofline.host_target().l1_bytes, roofline.host_target().l2_bytes
    monkeypatch.setattr(roofline, "fma_peak", lambda: 1000.0)
    monkeypatch.setattr(roofline, "read_bandwidth", lambda held: np.inf if held <= l1 else l2 if held <= l2 else l2 / 4)

    def share(flops, weight_bytes, **others):
        return benchmarking._share_of_limit(KernelTime("", "", 1, 1.0, flops, weight_bytes, **others))

    assert share(1000, 1) == share(2000, 1, threads=2) == share(4000, 1, terms_per_lane=2, threads=2) == 1
    assert share(0, l2 + l2 // 8) == pytest.approx(1 - l1 / l2 + 1 / 2)
    assert share(1000, 1, skips_rows=True) is None


def test_the_profile_tells_which_kernels_threads_shared(monkeypatch):
    monkeypatch.setattr("lstmc.runtime.native.usable_cores", lambda: 2)
    b = Builder()
    module = b.module({"y": b.matmul(b.input("x", TensorType(("M", 256))), b.constant(np.ones((256, 256), "float32")))})
    model = lstmc.compile(module, threads=2)
    for rows, threads in ((1, 1), (2048, 2)):
        assert max(x.threads for x in model.profile({"x": np.ones((rows, 256), "float32")}, seconds=0)) == threads
