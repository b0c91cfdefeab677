import ast
import functools
import importlib
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from cubeloom.codegen.project import Project, read_source, write_files
from cubeloom.codegen.trials.subject import Subject

ROOT = Path(__file__).parents[1]


def standalone(name):
    """A shipped spec with its fragments in place of their imports, so that one edit can reach any of it."""

    def fragments(line):
        return "\n@fragment" + (ROOT / f"specs/fragments/{line[1]}.py").read_text().partition("@fragment")[2]

    return re.sub(r"from fragments\.(\w+) import .*", fragments, (ROOT / "specs" / name / "spec.py").read_text())


SPEC = standalone("sparse_attention")
SPEC_WITHOUT_VARIANTS = SPEC[: SPEC.index("\nvariant(")]
BACKENDS = ("1.0.0", "1.1.0", "1.2.0")
MODES = [(backend, cores) for backend in BACKENDS for cores in (1, 2)]
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def write_family(folder, spec, name="sparse_attention"):
    """A specs folder with one family in it. A shipped family brings its reference."""
    family = folder / "specs" / name
    family.mkdir(parents=True, exist_ok=True)
    (family / "spec.py").write_text(spec)
    if (reference := ROOT / "specs" / name / "reference.py").exists():
        shutil.copy(reference, family)
    return family


def start(folder, name):
    """A small explicit family with a reference."""
    for path in (ROOT / "tests/specs/started").glob("*.py"):
        (family := folder / "specs" / name).mkdir(parents=True, exist_ok=True)
        (family / path.name).write_text(path.read_text().replace("started", name))


def build(folder, spec, name="sparse_attention"):
    """Generate from a spec, with no tuning, and import the result."""
    write_family(folder, spec, name)
    project = Project(folder / "specs", folder / "generated")
    write_files(project.changes())
    return Subject(project.sources[0], project.out)


@functools.cache
def shipped(name):
    return Subject(read_source(ROOT / "specs" / name), ROOT / "generated")


@contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def cuda_place(family_module, monkeypatch):
    """Where tensors must be for a family's CUDA kernels to run: the GPU, or the CPU under Triton's interpreter."""
    if not INTERPRETED:
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, or TRITON_INTERPRET=1")
        return "cuda"
    device = importlib.import_module("..device", family_module.__name__).Cuda(torch.device("cpu"))
    device.start = lambda kernel, grid, args, kwargs: kernel[grid](*args, **kwargs)
    device.empty = lambda shape, dtype: torch.full(shape, torch.nan if dtype.is_floating_point else -1, dtype=dtype)
    monkeypatch.setattr(family_module, "device_of", lambda tensor: device)
    return "cpu"


def generated_loops(path):
    """The text of each loop in a file of the generated package."""
    tree = ast.parse((ROOT / "generated" / path).read_text())
    return [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.For)]
