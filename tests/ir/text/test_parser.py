import gc
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lstmc
from lstmc.ir import Builder, TensorType
from lstmc.ir.types import BOOL, DTYPES
from lstmc.support.limits import MAX_NESTING

PRINTED = """\
lir 1
require T >= 2

func @twice(%x: float32[2]) {
  %0 = add %x, %x : float32[2]
  return %0
}

func @main(%x: float32[T, 2], %w: float32[2, 2]) {
  %rest = slice %x {axis=0, start=1, size=T-1, step=1} : float32[T-1, 2]
  %start = constant {value=[0.5, -1.0]} : float32[2]
  %last, %all = scan %w, %start, %rest {consts=1, carries=1, length=T-1, reverse=false} : float32[2], \
float32[T-1, 2] body(%v: float32[2, 2], %h: float32[2], %row: float32[2]) {
    %0 = matmul %h, %v {dtype=float32} : float32[2]
    %1 = call @twice %0 : float32[2]
    return %1, %row
  }
  return last = %last, y = %all
}
"""

BY_HAND = """
# Functions may come in any order.
require T > 1
func @main(%x: float32[T, 2],
           %w: float32[2,2],) {
  %rest = slice %x {size = T - 1, start=1,
                    axis=0}
  %start = constant {value=[.5, -1]}   # float32, as a fraction is among them

  %last, %all = scan %w, %start,
      %rest {consts=1, carries=1} body(%w: float32[2, 2], %start: float32[2], %x: float32[2])
  {
    %0 = matmul %start, %w
    %1 = call @twice %0
    return %1, %x }
  return %last, y = %all
}
func @twice(%x: float32[2]) { %y = add %x, %x
  return %y }"""


def assert_round_trip(module):
    parsed = lstmc.parse(str(module))
    assert parsed == module
    assert str(parsed) == str(module)


def constant_module(array):
    b = Builder()
    return b.module({"y": b.constant(array)})


def test_printed_text_prints_the_same_again():
    assert str(lstmc.parse(PRINTED)) == PRINTED


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: text.replace("\n", '  # a "note" {\n\n'),
    ],
)
def test_text_as_people_write_it(respell):
    assert lstmc.parse(respell(BY_HAND)) == lstmc.parse(respell(PRINTED)) == lstmc.parse(PRINTED)


def test_a_node_remembers_its_line():
    assert [node.origin for node in lstmc.parse(PRINTED).walk()] == [f"<text>:{n}" for n in (10, 11, 12, 13, 14, 5)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constants_of_any_bits_come_back_exactly(dtype):
    rng = np.random.default_rng(0)
    for shape in [(), (0,), (2, 0, 3), (0, 3), (1, 1), (65,), *[(4, 16)] * 8]:
        bits = rng.bytes(int(np.prod(shape)) * dtype.itemsize)
        array = np.asarray(rng.random(shape) < 0.5) if dtype == BOOL else np.frombuffer(bits, dtype).reshape(shape)
        assert_round_trip(constant_module(array))


def test_special_floats():
    awkward = np.array([0x7FC00001, 0x15AE43FD], "uint32").view("float32")  # a payload, and 7.038531e-26
    module = constant_module(np.concatenate([np.float32([np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-45]), awkward]))
    assert "[nan, -nan, inf, -inf, -0.0, 1e-45, 0x7fc00001, " in str(module)
    assert_round_trip(module)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.text(max_size=4) | st.sampled_from(["0", "1", "main", "return", "a.1", "a", "#", '"']), unique=True))
def test_any_name_comes_back(names):
    b = Builder()
    outputs = {}
    for name in names:
        inner = b.detached()
        function = inner.function([inner.input(name, TensorType(()))], name)
        (called,) = b.emit("call", [b.input(name, TensorType(()))], {"body": function}, name=name)
        outputs[name] = b.check(b.eq(called, 0), called, message=name)
    module = b.module(outputs)
    assert lstmc.parse(str(module)) == module


@pytest.mark.parametrize("name", ["T", "nan", "true", "weights", "float32", "min", "body", "e5", "_"])
def test_any_size_comes_back(name):
    b = Builder()
    x = b.input("x", TensorType((name, "B", f"min({name}, 3) * B + max(B, {name}) // 2", f"(B + 1) // {name}")))
    y = b.slice_range(b.window(x, 1, 3, 2), 0, 1, -1, 3)
    assert_round_trip(b.module({"y": b.reshape(y, [y.type.size]), "n": b.iota(x.shape[0])}))


def test_equal_sizes_become_one():
    module = lstmc.parse("require A == B\nfunc @main(%a: int8[A], %b: int8[B]) {\n%c = add %a, %b\nreturn %c\n}")
    assert len(module.symbols) == 1
    assert_round_trip(module)


def test_a_text_keeps_its_large_constants_alive_but_a_copy_does_not():
    text = str(constant_module(np.arange(100.0) + 0.125))
    gc.collect()
    assert lstmc.parse(text) == constant_module(np.arange(100.0) + 0.125)
    text = pickle.loads(pickle.dumps(text))
    gc.collect()
    with pytest.raises(lstmc.Error, match=r"\.save"):
        lstmc.parse(text)


def test_an_error_shows_its_place():
    with pytest.raises(lstmc.Error) as raised:
        lstmc.parse(PRINTED.replace("matmul %h, %v", "matmul %v, %h"))
    assert str(raised.value) == (
        "<text>:13:10: matmul(float32[2, 2], float32[2]): the left operand needs one axis or more, the right two\n"
        "        %0 = matmul %v, %h {dtype=float32} : float32[2]\n"
        "             ^"
    )


@pytest.mark.parametrize(
    ("old", "new", "place", "mention"),
    [
        ("lir 1", "lir 99\n<new syntax>", "1:5", "upgrade"),
        ("T >= 2", "T >= T + 1", "2:11", "never hold"),
        ("T >= 2", "U >= 2", "9:6", "size U"),
        ("add %x, %x", "add %x %x", "5:15", "expected ','"),
        ("add %x, %x", "addd %x, %x", "5:8", "did you mean 'add'"),
        ("add %x, %x", "add %x, %w", "5:16", "%w is not defined"),
        ("add %x, %x", "call @twice %x", "5:13", "calls itself"),
        ("add %x, %x", "call %x", "5:8", "names a function"),
        ("add %x, %x", "fused %x", "5:8", "body("),
        ("%0 = add", "%x = add", "5:3", "already defined"),
        ("%0 = add", "%0, %1 = add", "5:12", "number of names"),
        ("%x : float32[2]", "%x : float32[3]", "5:21", "gives float32[2]"),
        ("%x : float32[2]", "%x : float[2]", "5:21", "not an element type"),
        ("%x : float32[2]", "%x : float32[2.5]", "5:21", "not a size"),
        ("return %0", "return z = %0", "6:10", "@main"),
        ("func @twice", "func @main", "9:6", "line 4"),
        ("func @main", "func @mian", "18:2", "no `func @main`"),
        ("axis=0, ", "", "10:11", "needs {axis=...}"),
        ("axis=0", "axes=0", "10:21", "did you mean 'axis'"),
        ("axis=0", "axis=0, axis=0", "10:29", "twice"),
        ("axis=0", "axis=[0]", "10:21", "single value"),
        ("axis=0", "axis=0.5", "10:26", "integer"),
        ("[0.5, -1.0]", "[0.5, 1e39]", "11:34", "out of range"),
        ("[0.5, -1.0]", "[0.5, one]", "11:34", "a number"),
        ("[0.5, -1.0]", "[0.5, [1]]", "11:22", "one length"),
        ("[0.5, -1.0]", "0.5", "11:22", "broadcast"),
        ("reverse=false", "reverse=0", "12:82", "true or false"),
        ("matmul %h, %v", "matmul %h, %w", "13:21", "its own parameters"),
        ("call @twice", "call @twise", "14:15", "did you mean 'twice'"),
        ("y = %all", "last = %all", "17:24", "two outputs"),
        ("y = %all", '"\\q" = %all', "17:24", "escape"),
        ("%all\n}", "%all", "17:32", "ends too soon"),
    ],
)
def test_mistakes_are_named_and_placed(old, new, place, mention):
    with pytest.raises(lstmc.Error, match=f"^<text>:{place}: .*{re.escape(mention)}"):
        lstmc.parse(PRINTED.replace(old, new, 1))


@pytest.mark.parametrize(
    "text",
    [
        "func @main() {\n" + "fused body() {\n" * 2000 + "return\n}\n" * 2001,
        "".join(f"func @f{n}() {{\ncall @f{n + 1}\nreturn\n}}\n" for n in range(2000)).replace("@f0", "@main")
        + "func @f2000() { return }",
        "func @main() {\n%c = constant {value=" + "[" * 2000 + "1" + "]" * 2000 + "}\nreturn\n}",
        "func @main(%x: float32[99999, 99999, 99999]) { return }",
    ],
    ids=["bodies", "calls", "lists", "bytes"],
)
def test_limits(text):
    with pytest.raises(lstmc.Error, match=f"limit (of {MAX_NESTING}|is 16|of 16 GiB)"):
        lstmc.parse(text)


def test_only_text_is_parsed(tmp_path):
    with pytest.raises(lstmc.Error, match=r"lstmc\.load"):
        lstmc.parse(tmp_path)
