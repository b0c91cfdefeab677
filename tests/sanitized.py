"""Runs an operator's warp groups, for `compute-sanitizer` to watch: sanitized.py SPEC PACKAGE OPERATOR SIZES [all]."""

import ast
import re
import sys
from pathlib import Path

import torch
from triton.backends.nvidia.compiler import CUDABackend

from cubeloom.codegen.trials.cases import Case, forward_backward, make_cotangents, small_case
from cubeloom.codegen.trials.subject import load_subject


def let_every_thread_arrive():
    """Gluon's arrival is always that of one thread."""
    usual = CUDABackend.make_ptx
    CUDABackend.make_ptx = lambda *given: re.sub(r"@%p\d+ (mbarrier\.arrive\.shared)", r"\1", usual(*given))


def main(spec, package, name, sizes, every_thread=""):
    if every_thread:
        let_every_thread_arrive()
    subject = load_subject(Path(spec), Path(package))
    operator = next(each for each in subject.family.operators if each.name == name)
    case = Case(small_case(subject.family).extents | ast.literal_eval(sizes))
    device = subject.module("device").device_of(torch.empty(0, device="cuda"))
    start, device.cores = device.start, 1  # one program then goes round every ring

    def noted(kernel, *how):
        print(f"groups: {kernel.__name__}\n" * kernel.__module__.endswith(".hopper"), end="", flush=True)
        return start(kernel, *how)

    device.start = noted
    inputs, cotangents = subject.inputs(operator, case, "cuda"), make_cotangents(operator, case, "cuda")
    forward_backward(operator, subject.operator(operator), inputs, cotangents)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
