"""Runs an operator forward and backward on any target, and compares it with its reference or with recorded values."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import DTYPES, INTERPRETED, MODES, cuda_place

from cubeloom.codegen.trials.check import TOLERANCE, relative_error
from cubeloom.simulator import simulate

ALLOWED = {dtype: TOLERANCE[name] for name, dtype in DTYPES.items()} | {torch.int32: 0.0}


def targets(*quick, modes=MODES):
    """CUDA, and each Ascend back end and number of vector cores. Those not named are left to the long matrix."""
    ascend = [
        pytest.param(
            mode, id=f"{mode[0]}-{mode[1]}", marks=[pytest.mark.toolchain, *[pytest.mark.matrix] * (mode not in quick)]
        )
        for mode in modes
    ]
    return pytest.mark.parametrize("target", [*ascend, pytest.param("cuda", marks=pytest.mark.cuda_kernels)])


@contextmanager
def running_on(target, family, dtype):
    """Yields the device for tensors. `family` may be a list."""
    if target != "cuda":
        with simulate(backend=target[0], vector_cores=target[1], cores=2):
            yield "cpu"
        return
    if INTERPRETED and dtype == "bf16":
        pytest.skip("Triton's interpreter has no bf16 arithmetic")
    with pytest.MonkeyPatch.context() as patch:
        yield [cuda_place(each, patch) for each in (family if isinstance(family, list) else [family])][0]


def each_tensor(function, arguments):
    def apply(value):
        if isinstance(value, list):
            return [apply(each) for each in value]
        return function(value) if torch.is_tensor(value) else value

    return {name: apply(value) for name, value in arguments.items()}


def run(function, arguments, cotangents):
    """Results and gradients under the keys of the golden files."""
    given = each_tensor(lambda tensor: tensor.detach().requires_grad_(), arguments)
    returned = function(**given)
    outputs = returned if isinstance(returned, tuple) else (returned,)
    assert [out.requires_grad for out in outputs] == [index < len(cotangents) for index in range(len(outputs))]
    leaves = {f"grad.{name}": value for name, value in given.items() if torch.is_tensor(value)}
    for name, value in given.items():
        leaves |= {f"grad.{name}.{index}": each for index, each in enumerate(value)} if isinstance(value, list) else {}
    seeds = [seed.to(out.dtype) for seed, out in zip(cotangents, outputs, strict=False)]
    gradients = torch.autograd.grad(outputs[: len(seeds)], list(leaves.values()), seeds)
    return {f"out.{index}": out for index, out in enumerate(outputs)} | dict(zip(leaves, gradients, strict=True))


def exact(reference, arguments, cotangents):
    return run(reference, each_tensor(torch.Tensor.double, arguments), cotangents)


def assert_close(actual, expected, at_least=0.0, scale=1e-30):
    """Each tensor to the tolerance of its own dtype. A result smaller than `scale` counts as being of that size."""
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert tensor.shape == expected[name].shape, name
        error = relative_error(tensor, expected[name], scale)
        assert error <= max(ALLOWED[tensor.dtype], at_least), f"{name} is off by {error:.1e}"


def load_golden(path, narrow, dtype, device):
    """Arguments, cotangents and upstream's results. The arguments in `narrow` get the dtype."""
    data = np.load(path)
    tensors = {key: torch.from_numpy(data[key]).to(device) for key in data if key != "meta"}
    arguments = json.loads(str(data["meta"]))["kwargs"]
    for key in sorted((key for key in tensors if key.startswith("in.")), key=lambda key: (len(key), key)):
        name, *index = key.split(".")[1:]
        tensor = tensors[key].to(DTYPES[dtype]) if name in narrow else tensors[key]
        arguments[name] = [*arguments.get(name, []), tensor] if index else tensor
    cotangents = [tensors[key] for key in sorted(tensors) if key.startswith("cot.")]
    return arguments, cotangents, {key: value for key, value in tensors.items() if key.startswith(("out.", "grad."))}


def spaced(tensor, dim):
    """The same values, with NaN between the slices along a dimension."""
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim + 1).select(dim + 1, 0)
