"""The examples on the language's pages. A page's blocks make one spec, with what they leave out added."""

import ast
import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from calls import assert_close, running_on, targets
from helpers import ROOT, build, write_family

import cubeloom
from cubeloom.codegen.trials.cases import Case, forward_backward, make_cotangents, operator_inputs, with_own_states
from cubeloom.codegen.trials.check import widened

SIZES = {"rows": 21, "columns": 40, "keys": 70, "slots": 9, "width": 24, "layers": 11, "half_width": 12}
SIZES |= {"batch_size": 2, "tokens": 37, "sources": 45, "entries": 30, "taps": 3}


def named(table, idx):
    return (idx[..., None] == torch.arange(table.shape[-2])).double()


def add_named(table, idx, x):
    counts = named(table, idx).sum(1)
    return counts @ table + (idx.shape[1] - counts.sum(1, True)) * x, counts.sum(0)[:, None] * table


def band(rows, x, first, last):
    return x.new_ones(rows.shape[1], x.shape[1]).triu(first).tril(last) @ x


def best_keys(q, k, visible, count):
    scores = (q @ k.mT).masked_fill(torch.arange(k.shape[1]) >= visible[..., None], -torch.inf)
    values, indices = scores.topk(count)
    return indices.where(values.isfinite(), -1), values


def rotate(x):
    angle = torch.arange(len(x))[:, None] * 10000 ** (-torch.arange(12).double() / 12)
    return x * angle.cos().repeat(1, 2) + x.roll(12, 1) * torch.cat([-angle.sin(), angle.sin()], 1)


def accumulate(x, slots, totals):
    own = named(totals, slots)
    y = own @ totals.double() + x
    totals += own.T @ x
    return y


# What each means, by page. Kernels are run by an operator of their name after `run_`.
MEANINGS = {
    "spec": {
        "softmax": lambda x: x.softmax(1),
        "run_add_rows": lambda x: x.sum(0),
        "run_log_sum_exp": lambda x: x.logsumexp(1),
        "run_project": lambda x, w: (x @ w).relu(),
        "run_shift": lambda x, bias, report: (x + bias, (x + bias).mean(1)),
        "run_add_named": add_named,
        "run_every_other": lambda x, first, slots: x[:, first::2][:, :slots],
        "run_outer": lambda x: x[:, :, None] * x[:, None],
        "run_swiglu": lambda x: F.silu(x[:, :24]) * x[:, 24:],
        "run_add_layers": sum,
        "run_soften": lambda x: 2 * (x / 2).tanh(),
        "run_soften_to_f32": lambda x: 2 * (x / 2).tanh(),
    },
    "maths": {
        "attend": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "norm": lambda x, bias: (F.rms_norm(x, x.shape[1:], eps=1e-6) + bias, (x.square().mean(1) + 1e-6).rsqrt()),
        "loss": lambda logits, targets: (logits.logsumexp(1) - (named(logits.T, targets) * logits).sum(1)).mean(),
        "rotate": rotate,
        "steps": lambda x: x + ((x * 4).floor() / 4 - x).detach(),
    },
    "operators": {
        "weighted": lambda x, w: x * w * x.shape[1] ** -0.5,
        "twice": lambda x, w, first: x * first * w,
    },
    "schedules": {"run_mix": lambda q, k: (q @ k.T).sigmoid() @ k},
    "ragged": {
        "recent_sum": lambda like, x: like + band(like, x, 5, 8),
        "run_causal_peak": lambda q, k: (q @ k.mT + k.new_full((37, 45), -torch.inf).triu(1)).amax(2),
        "run_recent_mean": lambda like, x: like + band(like, x, -7, 0) / torch.arange(1, 38).clamp(max=8)[:, None],
        "run_running_sum": lambda x: x.cumsum(1),
        "run_convolve": lambda x, w: F.conv1d(F.pad(x.mT, (2, 0)), w.T[:, None], groups=w.shape[1]).mT,
        "run_add_both": lambda x, memory, idx: band(idx, x, -3, 0) + named(memory, idx).sum(2) @ memory,
        "run_add_keys": lambda k, w: k.sum(1) * w[:, None],
        "best_keys": best_keys,
    },
    "state": {
        "accumulate": accumulate,
        "run_invert": lambda slots, count: (named(torch.empty(count, 1), slots).T @ torch.arange(1.0, 22).double()) - 1,
        "run_quantised_product": lambda x, w: (x * 32).round().clamp(-128, 127) @ w.double().T / 32,
        "run_choose": lambda logits: (logits.argmax(1), logits.topk(4).values.softmax(1)),
    },
    "recipes": {
        "run_add_up": lambda x: x.sum(1),
        "run_recent_peak": lambda x: F.pad(x, (0, 0, 19, 0), value=-torch.inf).unfold(1, 20, 1).amax(3),
    },
}
SIZE_ARGUMENTS = {"every_other": ["slots: size[slot]"], "invert": ["count: size[slot]"]}


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)


def completed(page):
    text = "\n".join(blocks(page))
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    kernels = {node.name: node for node in functions if "kernel" in ast.unparse(node.decorator_list[0])}
    kernels |= {new: kernels[old] for new, old in re.findall(r"(\w+) = retype\((\w+)", text)}
    for name, kernel in kernels.items():
        if f"= {name}(" not in text:
            params = {each.arg: ast.unparse(each).replace("i64", "integer()") for each in kernel.args.args}
            results = [each for each in params if re.search(r"(Out|Sum)\[", params[each])]
            inputs = [each for each in params if each not in results]
            returned = (f"{each} if report else None" if "Optional" in params[each] else each for each in results)
            signature = ", ".join([*map(params.get, inputs), *SIZE_ARGUMENTS.get(name, ())])
            text += f"@operator\ndef run_{name}({signature}):\n"
            text += f"    {', '.join(results)} = {name}({', '.join(inputs)})\n    return {', '.join(returned)}\n"
    return text


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda page: build(tmp_path_factory.mktemp(page), completed(page), "page"))


def calls(family, device):
    sizes = {axis.extent: axis.typical for axis in family.axes} | SIZES
    sizes |= {axis.extent: axis.choices[0] for axis in family.axes if axis.choices}
    case = Case(sizes, {"io": "f32"}, everything=True)
    for operator in family.operators:
        yield operator, operator_inputs(operator, case, device, checking=True), make_cotangents(operator, case, device)


@pytest.mark.parametrize("page", MEANINGS)
def test_each_example_means_what_its_page_says(built, page):
    subject = built(page)
    assert {operator.name for operator in subject.family.operators} == MEANINGS[page].keys()
    for operator, inputs, cotangents in calls(subject.family, "cpu"):
        wide = {
            name: widened(each.double() if torch.is_tensor(each) and each.is_floating_point() else each)
            for name, each in inputs.items()
        }
        pair = getattr(cubeloom.evaluate(subject.source.folder), operator.name), MEANINGS[page][operator.name]
        actual, expected = (
            forward_backward(operator, each, with_own_states(operator, wide), cotangents) for each in pair
        )
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-6, atol=1e-6, msg=operator.name)


@pytest.mark.parametrize("page", MEANINGS)
@targets()
def test_each_example_compiled(built, page, target):
    subject = built(page)
    with running_on(target, subject.module("page"), "f32") as device:
        for operator, inputs, seeds in calls(subject.family, device):
            pair = subject.operator(operator), getattr(cubeloom.evaluate(subject.source.folder), operator.name)
            assert_close(*(forward_backward(operator, each, with_own_states(operator, inputs), seeds) for each in pair))


def test_the_api_example(tmp_path):
    text = re.search(r"```py\n(.*?)```", (ROOT / "docs/operators.md").read_text(), re.DOTALL)[1]
    (write_family(tmp_path, "", "page") / "api.py").write_text(text)
    subject = build(tmp_path, completed("operators"), "page")
    assert "weigh_rows" in subject.package.__all__
    assert cubeloom.evaluate(subject.source.folder).weigh_rows(torch.ones(2), torch.ones(1, 2)).tolist() == [[1, 1]]


def test_the_evaluator_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(blocks("evaluate")[0], names := {})
    assert names["values"].shape == (4, 1, 8, 6) and names["axes"] == ("token", "batch", "head", "slot")
    assert names["q"].grad.isfinite().all()
