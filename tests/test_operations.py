"""Every elementwise function in the table of operations, compiled: its value, and the room that it takes."""

import pytest
import torch
from calls import running_on, targets
from helpers import BACKENDS, build

from cubeloom.codegen.graph.ops import FUNCTIONS
from cubeloom.simulator import simulate

OF_FLOATS = {name: op for name, op in FUNCTIONS.items() if "bool" not in op.takes}
ROWS, COLUMNS = 16, 64
SPEC = f'row, column = axis("rows", dynamic=True), axis("columns", at_most={COLUMNS})\nX = f32[row, column]\n'
for name, op in OF_FLOATS.items():
    SPEC += f"""
@kernel(tasks=blocks(row))
def apply_{name}(x: X, y: X, z: Out[X]):
    with vector("apply"):
        z = {name}({", ".join(["x", "y", "y + 2"][: len(op.parameters)])})

schedule(apply_{name}, ascend, block={{row: {ROWS}}})
schedule(apply_{name}, cuda)

@operator
def of_{name}(x: X, y: X):
    z = apply_{name}(x, y)
    return z
"""
each_function = pytest.mark.parametrize("name", OF_FLOATS)


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    return build(tmp_path_factory.mktemp("functions"), SPEC, "functions").module("functions")


def inputs():
    return 4 * torch.randn(2, ROWS + 5, COLUMNS, generator=torch.Generator().manual_seed(0))


@targets(("1.2.0", 2), modes=[(backend, 2) for backend in BACKENDS])
@each_function
def test_its_value(functions, name, target):
    with running_on(target, functions, "f32") as device:
        actual = getattr(functions, f"of_{name}")(*inputs().to(device))
    x, y = inputs().double()
    expected = OF_FLOATS[name].value(*(x, y, y + 2)[: len(OF_FLOATS[name].parameters)])
    torch.testing.assert_close(actual.cpu(), expected.float(), equal_nan=True, rtol=2e-5, atol=1e-6)


@pytest.mark.toolchain
@pytest.mark.parametrize("backend", [*(pytest.param(each, marks=pytest.mark.matrix) for each in BACKENDS[:2]), "1.2.0"])
@pytest.mark.parametrize("name", [name for name, op in OF_FLOATS.items() if not op.expansion])
def test_its_scratch(functions, name, backend):
    """The rule for sizes allows any function one tile more than `maximum`, which is one instruction."""
    with simulate(backend=backend, cores=1) as run:
        for each in (name, "maximum"):
            getattr(functions, f"of_{each}")(*inputs())
    own, plain = (launch.on_chip["UB"] for launch in run.launches)
    tiles = round((own - plain) / (4 * ROWS * COLUMNS)) - 1
    assert tiles <= OF_FLOATS[name].scratch, f"give `{name}` scratch={tiles}"
