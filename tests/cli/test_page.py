"""What the page holds. tests/workbench/browser.py tries it in a browser."""

import json
import re
from pathlib import Path

import pytest

from lstmc.ir import Builder, TensorType


@pytest.fixture
def page(cli, monkeypatch):
    monkeypatch.setattr("lstmc.workbench.page.measurements._SECONDS", 0.001)

    def content(arguments):
        cli(f"dump {arguments} -o page.html")
        return json.loads(re.search(r'type="application/json">(.*?)</script>', Path("page.html").read_text())[1])

    return content


def test_each_kernel_is_linked_to_its_source_its_node_and_its_code(page, layer):
    content = page("model.onnx -i inputs.npz --precision float16")
    assert "X: float32[6, 2, 4]" in content["inputs"]
    links, planned = content["links"], [x for x in content["passes"] if "listing" in x][-1]

    def linked(rows, key):
        return "\n".join(content["lines"][line][0] for line, link in rows if link is not None and key in links[link][0])

    products = [kernel for kernel in content["kernels"] if kernel["name"].startswith("product")]
    assert len(products) == 2
    for kernel in products:
        (key,), origins = links[kernel["link"]]
        assert kernel["calls"] and content["origins"][origins[0]].startswith("LSTM node")
        assert linked(planned["listing"], key).count("= matmul") == 1
        for rows in content["code"].values():
            assert set(re.findall(r"product\d+", linked(rows, key))) == {kernel["name"]}
    by_name = {x["name"]: (x, float(added)) for x, (added, _) in zip(content["passes"], content["errors"], strict=True)}
    assert max(by_name, key=lambda name: by_name[name][1]).startswith("mixed-precision") and by_name["fuse"][1] == 0
    assert any("hoisted" in x["text"] for x in by_name["fission"][0]["remarks"]) and by_name["fission"][0]["diff"]
    assert not by_name["reroll"][0]["diff"] and "listing" not in by_name["reroll"][0]


def test_code_for_another_target_is_linked_but_not_timed(page):
    content = page("--target aarch64-apple-darwin --pipeline inline --iterations 1")
    assert content["seconds"] is None and any("fmla" in line for line, _ in content["lines"])
    assert len({link for _, link in content["code"]["asm"]} - {None}) == len({x["name"] for x in content["kernels"]})


def test_inlined_kernels_are_linked_to_their_loops_code(page):
    content = page("--iterations 20 --shared-weights --hidden 8")
    assert {content["lines"][line][0].endswith(".loop:") for line, link in content["code"]["asm"] if link} == {
        True,
        False,
    }


def test_a_model_that_fails_on_its_inputs_still_gets_a_page_where_names_are_text(page):
    b = Builder()
    x = b.input(name := "</script><!--<img src=x>", TensorType((3,)))
    b.module({"y": b.check(b.gt(x, 100), b.tanh(x), message=name)}).save("m.lir")
    content = page("m.lir")
    assert name in content["problem"] and content["kernels"] and content["code"]["asm"]
    assert "<img" not in Path("page.html").read_text() + content["passes"][0]["graph"]["svg"]


def test_options_that_a_page_would_ignore_are_refused(cli):
    assert "every stage" in cli("dump --stage plan -o page.html", status=2).err
    assert "only a page" in cli("dump -i inputs.npz", status=2).err


def test_a_profile_names_its_kernels_and_gives_the_fixed_cost(cli):
    out = cli("bench --profile --seconds 0.01").out
    assert re.search(r"product1 +i2h layer", out) and "Fixed cost of a call" in out
