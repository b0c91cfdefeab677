"""The sizes of a shape that has no variant, on CUDA."""

import pytest
import torch
from triton.runtime.errors import OutOfResources

from cubeloom.generated.device import Cuda
from cubeloom.generated.gated_delta import launch, sizes

DEVICE = Cuda(torch.device("cpu"))


def gradient_sizes(width, dtype=torch.bfloat16):
    return sizes.sizes(sizes.chunk_gradients_cuda, launch.Problem(io=dtype), DEVICE, width, width, 64)


def test_tuned_sizes_are_borrowed_only_where_their_tiles_fit():
    tuned, wider = gradient_sizes(128), gradient_sizes(256)
    assert vars(wider) == vars(tuned) | {"dim_block": 256, "vdim_block": 256} and wider.tuned
    assert gradient_sizes(64).dim_tile <= 64 < tuned.dim_tile and not gradient_sizes(64).tuned
    assert not gradient_sizes(256, torch.float32).tuned


def test_kernel_that_does_not_fit_prefetches_less_and_remembers():
    device, tried = Cuda(torch.device("cpu")), []

    def start(kernel, grid, args, kwargs):
        tried.append((kwargs["num_stages"], kwargs["STAGES"]))
        if kwargs["num_stages"] * kwargs["BLOCK"] > 100:
            raise OutOfResources(1, 1, "shared memory")

    device.start = start
    for _ in range(2):
        device.launch("kernel", 1, 1, BLOCK=40, STAGES=4, num_stages=4)
    assert tried == [(4, 4), (3, 3), (2, 2), (2, 2)]
    with pytest.raises(OutOfResources):
        device.launch("kernel", 1, 1, BLOCK=101, STAGES=2, num_stages=2)
