"""Every elementwise function in the table of operations, compiled, against its value in torch."""

import torch
from calls import running_on, targets
from helpers import build

from cubeloom.codegen.graph.ops import FUNCTIONS

OF_FLOATS = {name: op for name, op in FUNCTIONS.items() if "bool" not in op.takes}
SPEC = """
row, column = axis("rows", dynamic=True), axis("columns", at_most=64)

@kernel(tasks=row)
def apply(x: f32[row, column], y: f32[row, column], {results}):
    with vector("apply"):
        {names} = {calls}

schedule(apply, ascend)
schedule(apply, cuda)

@operator
def applied(x: f32[row, column], y: f32[row, column]):
    {names} = apply(x, y)
    return {names}
""".format(
    results=", ".join(f"of_{name}: Out[f32[row, column]]" for name in OF_FLOATS),
    names=", ".join(f"of_{name}" for name in OF_FLOATS),
    calls=", ".join(f"{name}({', '.join('xy'[: len(op.parameters)])})" for name, op in OF_FLOATS.items()),
)


@targets(("1.2.0", 2))
def test_each_function(tmp_path, target):
    torch.manual_seed(0)
    subject, (x, y) = build(tmp_path, SPEC, "functions"), 4 * torch.randn(2, 5, 37)
    with running_on(target, subject.module("functions"), "f32") as device:
        results = subject.package.applied(x.to(device), y.to(device))
    for (name, op), actual in zip(OF_FLOATS.items(), results, strict=True):
        expected = op.value(*[x.double(), y.double()][: len(op.parameters)]).float()
        torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, rtol=2e-5, atol=1e-6, msg=name)
