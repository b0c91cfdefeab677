"""What each rank does in the tests of DTensors."""

import torch
from helpers import shipped
from ranks import recording
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from cubeloom import generated
from cubeloom.codegen.trials.cases import Case, forward_backward, leaves, make_cotangents, small_case
from cubeloom.codegen.trials.compare import relative_error

MESHES = {}


def mesh_of(place, shape):
    if len(shape) == 1:
        return DeviceMesh.from_group(place.group, "cpu")
    return MESHES.get(shape) or MESHES.setdefault(shape, DeviceMesh("cpu", torch.arange(4).view(shape)))


def dim_of(operator, name, extent):
    """The dimension of a tensor whose slowest factor has this size."""
    axes = operator.types[name].axes[operator.types[name].listed :]
    return next((at for at, axis in enumerate(axes) if [each.extent for each in axis.terms[0][:1]] == [extent]), None)


def sharded_call(place, family, name, sizes, extents, options):
    """The first tensor is split along one size for each dimension of the mesh, and the others are replicated.

    Returns the errors against one rank, the first result's placements, and the collectives of the forward.
    """
    subject, mesh = shipped(family), mesh_of(place, (2,) * len(extents))
    operator = next(each for each in subject.family.operators if each.name == name)
    case = Case(small_case(subject.family).extents | sizes, {"io": "f16"})
    inputs, seeds = subject.inputs(operator, case, "cpu") | options, make_cotangents(operator, case, "cpu")
    expected = forward_backward(operator, getattr(generated, name), inputs, seeds)
    first = next(each for each in inputs if dim_of(operator, each, extents[0]) is not None)

    def spread(key, value):
        if isinstance(value, list):
            return [spread(key, each) for each in value]
        if not torch.is_tensor(value) or operator.types[key].describes_axis:
            return value
        placements = [Shard(dim_of(operator, key, each)) if key == first else Replicate() for each in extents]
        return distribute_tensor(value.detach(), mesh, placements).requires_grad_(value.requires_grad)

    given = {key: spread(key, value) for key, value in inputs.items()}
    with recording() as messages:
        found = forward_backward(operator, getattr(generated, name), given, [])
    pairs = [(found[key], seed) for key, seed in zip(operator.cotangents, seeds, strict=True) if key in found]
    wanted, results = leaves(operator, given), [each.full_tensor() for each, _ in pairs]
    gradients = torch.autograd.grad(results, [*wanted.values()], [seed.to(each.dtype) for each, seed in pairs])
    found |= dict(zip(wanted, gradients, strict=True))
    assert all(isinstance(each, DTensor) for each in found.values()) and found.keys() == expected.keys()
    errors = {key: relative_error(each.full_tensor(), expected[key]) for key, each in found.items()}
    return errors, found[operator.results[0]].placements, messages


def compiled_call(place):
    """Returns the error of a compiled call with a plain weight, and of that weight's gradient."""
    torch.manual_seed(0)
    x, weight = torch.randn(6, 16), torch.randn(16, requires_grad=True)
    y = generated.rms_norm(x, weight, group_size=16)
    compiled = torch.compile(generated.rms_norm, fullgraph=True, backend="aot_eager")
    found = compiled(distribute_tensor(x, mesh_of(place, (2,)), [Shard(0)]), weight, group_size=16).full_tensor()
    gradients = [torch.autograd.grad(each, weight, x)[0] for each in (found, y)]
    return relative_error(found, y), relative_error(*gradients)
