"""The page, in Chromium. `.ci/page` runs this."""

import re
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from playwright.sync_api import expect, sync_playwright

from lstmc.cli import main
from tests.cases import Case

HOSTILE = [
    "</script><script>window.broken=1</script>",
    "<img src=x onerror=window.broken=1>",
    '"><svg onload=window.broken=1><!--',
    "$script ${digest} &amp; \\N ]]> __proto__",
    "line\nbreak \u2028\x1b 😀 model.product0:",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the page for some arguments. It must request nothing, and log nothing, not even a refused script."""
    context, events = browser.new_context(viewport={"width": 1440, "height": 860}, offline=True), []

    def open_page(*arguments):
        path = tmp_path / "page.html"
        assert main(["dump", *map(str, arguments), "-o", str(path)]) == 0
        page = context.new_page()
        page.on("pageerror", events.append)
        page.on("console", events.append)
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not events


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def visit_everything(page):
    press(page, *"[" * 30)
    for _ in range(30):
        press(page, *"231]")
    press(page, *"564")


def test_silero_opens_on_its_slowest_kernel_and_its_node(opened):
    case = Case("models/silero")
    page = opened(case.model, "--constant", "sr=16000", "-i", case.folder / "inputs.npz")
    name, origin = page.locator("#selection b").all_inner_texts()
    expect(page.locator("#selection")).to_contain_text(f"Slowest kernel: {name}, from {origin}")
    assert re.fullmatch(r"product\d+", name) and re.match(r"(Conv|Gemm) node", origin)
    expect(page.locator("#kernels .row").first).to_contain_text(name)
    expect(page.locator("#sources .same", has_text=origin)).to_be_in_viewport()
    expect(page.locator("#graph .node.same", has_text="matmul")).to_be_in_viewport()
    expect(page.locator("#ir .same", has_text="= matmul")).to_have_count(1)
    for key in "456":
        press(page, key)
        expect(page.locator("#code .same").first).to_contain_text(name)


def test_a_click_in_any_pane_marks_all_the_others(opened):
    page = opened()
    places = {
        "#kernels .row": "product2",
        "#sources .row": "h2h layer",
        "#graph .node": "add",
        "#code .row": "product2:",
        "#ir .row": "= add",
    }
    for pane, text in places.items():
        press(page, "Escape")
        expect(page.locator(".same, .kin")).to_have_count(0)
        page.locator(pane, has_text=text).first.click()
        expect(page.locator("#selection")).to_contain_text("product2, from h2h layer")
        expect(page.locator("#kernels .same")).to_have_text([re.compile("product2")])
        for other in ("#sources", "#graph", "#ir", "#code"):
            expect(page.locator(f"{other} .same").first).to_be_in_viewport()


def test_all_works_from_the_keyboard(opened):
    page = opened()
    press(page, "/", *"TANH", "Enter")
    expect(page.locator("#selection")).to_contain_text("map3")
    expect(page.locator("#hits")).to_be_hidden()
    press(page, "/", *"rerolled", "Enter")
    expect(page.locator("#ir")).to_contain_text("5 like steps: rerolled into a loop")
    press(page, "2")
    expect(page.locator("#ir .removed").first).to_be_visible()
    press(page, "[")
    expect(page.locator("#graph .fold")).to_contain_text("5 like steps")
    press(page, "Escape", "Shift+Tab", "Shift+Tab", "Shift+Tab", "Shift+Tab", "ArrowDown", "ArrowDown")
    expect(page.locator("#graph")).to_be_focused()
    expect(page.locator("#graph .same")).not_to_have_count(0)
    width = page.locator("#graph").bounding_box()["width"]
    press(page, "f")
    assert page.locator("#graph").bounding_box()["width"] > 2 * width
    press(page, "?")
    expect(page.locator("#keys")).to_be_visible()


def test_it_follows_the_systems_theme_until_told_otherwise(opened):
    page = opened("--iterations", 1)
    light, dark = "rgb(238, 241, 245)", "rgb(13, 17, 23)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    press(page, "t")
    expect(page.locator("body")).to_have_css("background-color", light)


def test_names_stay_text(opened, tmp_path):
    values = [f"{name}{number}" for number, name in enumerate([*HOSTILE, HOSTILE[0]])]
    nodes = [helper.make_node("MatMul", [values[n], name], [values[n + 1]], name) for n, name in enumerate(HOSTILE)]
    weights = [numpy_helper.from_array(np.eye(4 + n, 5 + n, dtype="float32"), name) for n, name in enumerate(HOSTILE)]
    first, last = (helper.make_tensor_value_info(values[n], TensorProto.FLOAT, [HOSTILE[1], 4 + n]) for n in (0, 5))
    path = tmp_path / f"{HOSTILE[1]}.onnx"
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [first], [last], weights)), path)
    page = opened(path)
    visit_everything(page)
    press(page, "/", *"onerror")
    expect(page.locator("#title")).to_have_text(f"{path.name}, on random inputs")
    for pane in ("#sources", "#kernels", "#hits", "#graph"):
        expect(page.locator(pane)).to_contain_text(HOSTILE[1])
    assert page.evaluate("window.broken") is None
    assert [page.locator(x).count() for x in ("script", "img", "svg", "[onload], [onerror]")] == [2, 0, 1, 0]


@pytest.mark.parametrize("name", ["gtcrn", "steps"])
def test_a_large_model_keeps_few_elements_in_the_page(opened, name):
    page = opened(Case("speed/gtcrn").model) if name == "gtcrn" else opened("--iterations", 1000)
    visit_everything(page)
    expect(page.locator("#graph .node.same").first).to_be_in_viewport()
    press(page, "/", "e")
    assert page.locator(".row").count() < 300 and page.locator("#graph .node").count() < 400
