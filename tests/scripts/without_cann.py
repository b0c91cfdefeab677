"""Calls operators through triton-ascend's own JIT, with stand-ins for CANN's runtime and the device. No kernel runs.

`without_cann.py REPORT FAMILY [OPERATOR...]` writes what was launched to REPORT. With operators named, it makes their
default calls. With none, it calls all of the family's in every way that can choose other kernels.
"""

import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import triton
from triton.backends.ascend import driver

from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.cases import forward_backward, make_cotangents, small_case
from cubeloom.codegen.trials.subject import Subject

ROOT = Path(__file__).parents[2]
CORES = 24
launches = []


def launch(formats, *arguments):
    """What the launcher that triton-ascend writes in C++ is called with. A stand-in binary names its back end."""
    (programs, _, _, _, back_end, metadata), given = arguments[:6], arguments[9:]
    assert 0 < programs <= 2 * CORES
    for letter, value in zip(formats, given, strict=True):
        if letter == "O":
            assert value is None or torch.is_tensor(value)
        else:
            struct.pack(letter, value)
    launches.append({"kernel": metadata["kernel_name"], "back_end": back_end})
    if metadata["kernel_name"] == "count_atomics":
        given[2].fill_(1 if back_end == "1.0.0" else 2)


def build_launcher(_header, text, _debug):
    formats = re.search(r'PyArg_ParseTuple\(\s*args, "\w{9}(\w*)"', text)[1]
    with tempfile.NamedTemporaryFile("w", suffix=".py", delete=False) as file:
        file.write(f"import __main__, functools\nlaunch = functools.partial(__main__.launch, {formats!r})\n")
    return file.name


# Sizes and cores at which operators choose other kernels.
OTHER_WAYS = {
    "gated_delta": [({"batch_size": 1, "tokens": 4096, "heads": 1, "group_size": 1}, 24)],
    "sparse_attention": [({"topk": 2048}, 1)],
    "sparse_mla": [({"cmp_keys": 0}, 1), ({"cmp_topk": 600}, 1)],
}


def replace_runtime():
    runtime = SimpleNamespace(
        get_arch=lambda: "Ascend910B2",
        get_aicore_num=lambda: CORES,
        load_kernel_binary=lambda _name, binary, *_: (object(), binary.decode().strip(), 0, 0),
    )
    driver.NPUUtils.__init__ = lambda self: vars(self).update(npu_utils_mod=runtime)
    driver.make_npu_launcher_stub = build_launcher
    driver.NPUDriver.get_current_device = driver.NPUDriver.get_current_stream = lambda *_: 0
    triton.runtime.driver.set_active(driver.NPUDriver())
    sys.modules["torch_npu"] = ModuleType("torch_npu")
    sys.modules["torch_npu"].get_npu_format = lambda _: int(torch.ones(()) * 2)  # the real one is an operator too


def replace_device(module):
    """CPU tensors go the way of an NPU's."""
    npu = module.Npu(torch.device("cpu", 0))
    npu.runtime, npu.empty = SimpleNamespace(current_device=lambda: 0), npu.zeros
    module.Virtual = lambda _: npu
    return npu


def assert_repeats(subject, call):
    """Forward and backward are recorded, and then launch what they did before."""
    recordings, runs = subject.module("recordings"), []
    for _ in range(recordings.RECORDED_AT + 1):
        before = len(launches)
        call()
        runs.append(launches[before:])
    assert runs[0] == runs[-1] and [type(each).__name__ for each in recordings._CALLS.values()] == ["_Recording"] * 2


def main(report, family, *names):
    replace_runtime()
    subject = Subject(read_source(ROOT / "specs" / family), ROOT / "generated")
    npu, environment, called = replace_device(subject.module("device")), dict(os.environ), {}
    usual = small_case(subject.family)
    ways = [(usual, 1)]
    if not names:
        half = small_case(subject.family, dtypes={subject.family.working_type.name: "f16"})
        several = {
            axis.extent: 2 for axis in subject.family.axes if axis.dynamic and usual.extents.get(axis.extent) == 1
        }
        half = replace(half, extents={**half.extents, **several}, everything=True)
        cases = [usual, replace(usual, everything=True), half]
        ways = list(product(cases, (1, CORES)))
        ways += [
            (replace(usual, extents={**usual.extents, **sizes}), cores) for sizes, cores in OTHER_WAYS.get(family, ())
        ]
    for operator in (each for each in subject.family.operators if each.name in names or not names):
        for case, npu.cores in ways:
            before = len(launches)
            inputs, cotangents = subject.inputs(operator, case, "cpu"), make_cotangents(operator, case, "cpu")
            forward_backward(operator, subject.operator(operator), inputs, cotangents)
            called.setdefault(operator.name, []).extend(launches[before:])
            if names:
                assert_repeats(
                    subject, partial(forward_backward, operator, subject.operator(operator), inputs, cotangents)
                )
    changed = {name for name, _ in os.environ.items() ^ environment.items()}
    assert all(name.startswith("TORCH") for name in changed), changed  # torch sets some of its own
    assert triton.backends.backends["ascend"].compiler.add_stages.__globals__["subprocess"] is subprocess
    Path(report).write_text(json.dumps({"launches": called, "atomic_share": vars(npu).get("atomic_share")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
