"""Small specs that would be silently wrong if they were read loosely. Each is refused, or means what it seems to."""

import re

import pytest
import torch
from helpers import build, replaced, write_family

from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.project import Project

SPEC = """row = axis("rows", dynamic=True)
col = axis("cols", at_most=64)


@kernel(tasks=row)
def k(x: f32[row, col], w: Optional[f32[col]], y: Out[f32[row, col]]):
    with vector("a"):
        y = x * (w if w else 2.0)


schedule(k, ascend)
schedule(k, cuda)


@operator
def f(x: f32[row, col]):
    y = k(x, None)
    return y
"""
STAGE = '    with vector("a"):\n        y = x * (w if w else 2.0)\n'
OPERATOR = SPEC[SPEC.index("@operator") :]
IN_BLOCKS = {"tasks=row": "tasks=blocks(row)", "Out[f32[row, col]]": "Sum[f32[col]]"}


def in_a_loop(statement, target="_"):
    return f'    for {target} in blocks(col):\n        with vector("a"):\n            {statement}\n'


def edited(edits):
    spec = SPEC
    for old, new in edits.items():
        spec = replaced(spec, old, new)
    return spec


def declaring(text):
    return {"\n\n@kernel": f"{text}\n\n@kernel"}


def with_default(text):
    return {"f(x: f32[row, col])": f"f(x: f32[row, col], s: f32 = {text})"}


# The edits, what the line that is blamed holds, and the message.
REFUSED = [
    ({'"cols"': '"block"'}, '"block"', "has its own `block`"),
    ({STAGE: in_a_loop("y = x / sum(x, over=col)")}, "y = x /", "a step of the loop holds one block of `col`"),
    (IN_BLOCKS | {"y = x * (w if w else 2.0)": "y += 1.0"}, "y += 1.0", "once for each block of `row`"),
    (
        {STAGE: '    t = carry(0.0)\n    with vector("b"):\n        t = 5.0\n' + in_a_loop("t += sum(x, over=col)")},
        "t = 5.0",
        "`t` is carried",
    ),
    ({STAGE: in_a_loop("y = x", target="x")}, "for x", "a loop names nothing"),
    ({"at_most=64": "64, 16"}, '"cols"', r"without a name: write `axis\(extent, at_most=\.\.\."),
    ({"col]]):": "col]]) -> f32:"}, "-> f32", "only an `@operator` of plain maths has a result type"),
    (declaring("@fragment(1)\ndef g(v):\n    return v"), "@fragment", "takes no arguments"),
    (declaring("@fragment\ndef g(v: f32):\n    return v"), "def g", "parameters have no types"),
    ({"cuda)": "cuda, warps=auto(64))"}, "warps=", r"`per_thread\(elements\)`"),
    (with_default("col // 2"), "def f", "a default is made of"),
    (declaring('p = axis("ps")') | with_default("p ** -0.5"), "def f", "gives `p` its size"),
    (
        declaring('p = axis("ps", spare=row, at_most=4)') | {"    y = k(": '    assert col > 1 + p, "no"\n    y = k('},
        "def f",
        "the device sizes `p`",
    ),
    (
        {OPERATOR: OPERATOR + OPERATOR.replace("operator\ndef f", 'operator(also="f")\ndef g')},
        "def g",
        "`f` is already defined",
    ),
    ({OPERATOR: OPERATOR.replace("def f", "def f_forward") + OPERATOR}, "def f_forward", "the code for `f` uses"),
]


@pytest.mark.parametrize("edits, blamed, message", REFUSED, ids=[each[2] for each in REFUSED])
def test_it_is_refused(tmp_path, edits, blamed, message):
    write_family(tmp_path, spec := edited(edits), "small")
    with pytest.raises(SpecError, match=message) as caught:
        Project(tmp_path / "specs", tmp_path / "generated").emit()
    assert blamed in spec.splitlines()[caught.value.where.line - 1]


@pytest.mark.toolchain
class TestMeaning:
    x = torch.arange(12.0).view(3, 4)

    @pytest.mark.parametrize("rows, cols", [("steps", "col_blocks"), ("n", "stages")])
    def test_a_spec_may_use_the_names_of_a_kernels_own_variables(self, tmp_path, rows, cols):
        spec = edited({'"rows"': f'"{rows}"', '"cols"': f'"{cols}"', "tasks=row": "tasks=(row, blocks(col))"})
        assert torch.equal(build(tmp_path, re.sub(r"\brow\b", "task", spec), "small").package.f(self.x), 2 * self.x)

    def test_a_fragment_comes_before_a_builtin_and_a_files_own_before_the_specs(self, tmp_path):
        (library := tmp_path / "specs/fragments").mkdir(parents=True)
        (library / "lib.py").write_text(
            "@fragment\ndef exp(v):\n    return v + 1\n@fragment\ndef outer(v):\n    return exp(v)\n"
        )
        edits = declaring("from fragments.lib import outer\n@fragment\ndef exp(v):\n    return v + 70")
        spec = edited(edits | {"x * (w if w else 2.0)": "2 * exp(x) + outer(x)"})
        assert torch.equal(build(tmp_path, spec, "small").package.f(self.x), 3 * self.x + 141)

    def test_a_fragment_of_calls_takes_its_arguments_everywhere(self, tmp_path):
        calls = """@fragment
def run(w, on):
    if on:
        y = k(x, w if on else None)
    else:
        y = k(x, None)
@operator
def f(x: f32[row, col], w: f32[col], v: f32[col], on: bool, other: bool):
    run(v, other)
    return y
"""
        f, w, v = build(tmp_path, edited({OPERATOR: calls}), "small").package.f, torch.zeros(4), torch.full([4], 5.0)
        assert torch.equal(f(self.x, w, v, False, True), 5 * self.x)
        assert torch.equal(f(self.x, w, v, True, False), 2 * self.x)

    def test_an_argument_that_is_returned_under_other_axes_keeps_its_shape(self, tmp_path):
        edits = declaring("flat = row * col") | {"dynamic=True": "at_most=64", "row, col]):": "row, col], on: bool):"}
        edits |= {"k(x, None)": "k(x, None) if on else x", "return y": "return y[flat]"}
        x = self.x.T.contiguous().T
        assert torch.equal(build(tmp_path, edited(edits), "small").package.f(x, False), torch.arange(12.0))
        assert torch.equal(x, self.x)
