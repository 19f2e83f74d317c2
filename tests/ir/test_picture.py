import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import lstmc
from benchmarks.layers import Layer
from lstmc.ir import Builder, TensorType
from lstmc.ir.text import picture

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@needs_graphviz
def test_loops_and_groups_are_clusters_and_types_have_colours():
    source = Layer(5, 2, 4, 6).onnx(symbolic=True)
    dot = picture.to_dot(lstmc.compile(source, precision="float16", backend="interpreter").optimized)
    layout = json.loads(subprocess.run(["dot", "-Tjson0"], input=dot.encode(), capture_output=True, check=True).stdout)
    objects = layout["objects"]

    def titles(cluster):
        return [objects[index]["label"].split("<br/>")[0] for index in cluster["nodes"]]

    (loop,) = [x for x in objects if "scan, T steps" in x["label"]]
    assert titles(loop).count("<b>matmul</b>") == 1  # the input's product has left the loop
    assert any(titles(objects[group]).count("sigmoid") == 3 for group in loop["subgraphs"])
    colours = {x["label"].split("<br/>")[0]: x["fillcolor"] for x in objects}
    assert colours["R"] == colours["W"] != colours["sigmoid"] == colours["<b>X</b>"]


@needs_graphviz
@pytest.mark.parametrize("name", ['a"b', "<b>&", "\\N\\", "line\nbreak\0", "é" * 500])
def test_any_name_draws(name):
    b = Builder()
    module = b.module({name: b.tanh(b.input(name, TensorType((2,))))})
    texts = list(ElementTree.fromstring(picture.render(module, "svg")).itertext())
    assert any(name[:4] in text for text in texts)


@needs_graphviz
def test_names_are_drawn_as_they_are():
    names = [
        "&lt;",
        "&amp;",
        "&x;",
        "&#0;",
        "a&b",
        "it's",
        "\\n\\G",
        "x\\",
        "]]>",
        "-->",
        "*/",
        "node",
        "{a|b}",
        "a  b",
    ]
    b = Builder()
    module = b.module({"y": b.concat([b.input(name, TensorType((2,))) for name in names], 0)})
    texts = ElementTree.fromstring(picture.render(module, "svg")).itertext()
    assert set(names) <= {text.replace("\xa0", " ") for text in texts}


def test_a_function_is_drawn_once_however_often_it_is_called():
    dot = picture.to_dot(lstmc.workloads.unrolled_lstm(4)[0])
    assert dot.count("call @cell") == 4 and dot.count("matmul") == 2


def test_without_graphviz_the_error_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(lstmc.Error, match="install Graphviz"):
        picture.render(lstmc.workloads.unrolled_lstm()[0], "svg")


@needs_graphviz
def test_a_picture_too_large_to_lay_out_is_refused():
    with pytest.raises(lstmc.Error, match="the limit is"):
        picture.render(lstmc.workloads.unrolled_lstm(600)[0], "svg")
