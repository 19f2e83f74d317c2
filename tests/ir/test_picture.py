import json
from xml.etree import ElementTree

import pytest

import lstmc
from benchmarks.layers import Layer
from lstmc.ir import Builder, TensorType
from lstmc.ir.text import picture
from lstmc.ir.text.diagram import Diagram
from lstmc.ir.text.repeats import repeats


def test_loops_and_groups_are_clusters_and_types_have_colours():
    source = Layer(5, 2, 4, 6).onnx(symbolic=True)
    layout = json.loads(
        picture.render(lstmc.compile(source, precision="float16", backend="interpreter").optimized, "json0")
    )
    objects = layout["objects"]

    def titles(cluster):
        return [objects[index]["label"].split("<br/>")[0] for index in cluster["nodes"]]

    (loop,) = [x for x in objects if "scan, T steps" in x["label"]]
    assert titles(loop).count("<b>matmul</b>") == 1  # the input's product has left the loop
    assert any(titles(objects[group]).count("sigmoid") == 3 for group in loop["subgraphs"])
    colours = {x["label"].split("<br/>")[0]: x["fillcolor"] for x in objects}
    assert colours["R"] == colours["W"] != colours["sigmoid"] == colours["<b>X</b>"]


@pytest.mark.parametrize("name", ['a"b', "<b>&", "\\N\\", "line\nbreak\0", "é" * 500])
def test_any_name_draws(name):
    b = Builder()
    module = b.module({name: b.tanh(b.input(name, TensorType((2,))))})
    texts = list(ElementTree.fromstring(picture.render(module, "svg")).itertext())
    assert any(name[:4] in text for text in texts)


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


@pytest.mark.parametrize("passes", ["", "inline", "reroll,inline,fuse"])
def test_the_picture_does_not_grow_with_the_steps(passes):
    few, many = (Diagram(lstmc.passes.run(lstmc.workloads.unrolled_lstm(n)[0], passes)) for n in (10, 100))
    assert (len(few.boxes), len(few.arrows)) == (len(many.boxes), len(many.arrows))
    assert "data … data99" in [box.title for box in many.boxes]


def test_a_folded_step_stands_for_all_its_copies_and_feeds_the_next():
    diagram = Diagram(lstmc.passes.run(lstmc.workloads.unrolled_lstm(20)[0], "inline"))
    (fold,) = (part for part in diagram.parts if part.kind == "fold")
    assert fold.title == "20 like steps" and {len(box.nodes) for box in fold.members.values()} == {20}
    assert {(x.source.title, x.target.title) for x in diagram.arrows if x.is_carried} == {
        ("mul", "matmul"),
        ("add", "mul"),
    }


@pytest.mark.parametrize(
    ("keys", "runs"),
    [
        ("aaaa", []),
        ("xaaaaay", [(1, 1, 5)]),
        ("ababababab" + "a", [(0, 2, 5)]),
        ("aaaaabcd" * 3, [(0, 8, 3)]),
        ("abcdefgh" * 2 + "abcdefgX", []),
    ],
)
def test_the_longest_repeats_are_found(keys, runs):
    assert [run for run in repeats(keys) if run[2] > 1] == runs
    assert sum(period * count for _, period, count in repeats(keys)) == len(keys)


@pytest.mark.parametrize("passes", ["", "fuse"])
def test_a_number_is_drawn_in_its_place_among_the_operands(passes):
    b = Builder()
    x = b.input("x", TensorType((2,)))
    module = lstmc.passes.run(b.module({"y": b.sub(b.div(127, x), 0.5)}), passes)
    assert [box.title for box in Diagram(module).boxes] == ["x", "div(127, ·)", "sub(·, 0.5)", "y"]


def test_pictures_need_no_program_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert picture.render(lstmc.workloads.unrolled_lstm()[0], "png").startswith(b"\x89PNG")


def unfoldable(nodes):
    b = Builder()
    x = b.input("x", TensorType((2,)))
    for number in range(nodes):
        x = b.add(x, number)
    return b.module({"y": x})


def test_a_picture_too_large_to_lay_out_is_refused():
    with pytest.raises(lstmc.Error, match="the limit is"):
        picture.render(unfoldable(picture.MOST_RENDERED_NODES), "svg")


def test_a_module_draws_itself_in_a_notebook_unless_it_is_too_large():
    svg = ElementTree.fromstring(lstmc.workloads.unrolled_lstm(100)[0]._repr_svg_())
    assert "100 like steps" in svg.itertext() and int(svg.get("width").removesuffix("pt")) < 1500
    assert unfoldable(picture.MOST_RENDERED_NODES)._repr_svg_() is None
