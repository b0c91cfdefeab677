"""`cubeloom doctor`, on installations that are laid out as pip leaves them."""

import base64
import hashlib
from importlib import metadata

import pytest
import torch

from cubeloom.codegen import doctor
from cubeloom.codegen.cli import main

BASE = {"torch": "2.7.1+cpu", "torch_npu": "2.7.1", "pybind11": "3.0.1", "setuptools": "80.0"}
FIRST = BASE | {"triton-ascend": "3.2.0"}
LATER = BASE | {"triton": "3.2.0", "triton-ascend": "3.2.1"}


@pytest.fixture
def findings(tmp_path, monkeypatch):
    """Installs packages in order. Both Tritons write the same file."""

    def distribution(name):
        if not (tmp_path / f"{name}.dist-info").exists():
            raise metadata.PackageNotFoundError(name)
        return metadata.PathDistribution(tmp_path / f"{name}.dist-info")

    def find(packages, cann="8.5.0", device="Ascend910B2"):
        for name, version in packages.items():
            (info := tmp_path / f"{name}.dist-info").mkdir(exist_ok=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            if name.startswith("triton"):
                (tmp_path / "triton").mkdir(exist_ok=True)
                (tmp_path / "triton/__init__.py").write_text(name)
                digest = base64.urlsafe_b64encode(hashlib.sha256(name.encode()).digest()).decode().rstrip("=")
                (info / "RECORD").write_text(f"triton/__init__.py,sha256={digest},{len(name)}\n")
        if cann:
            (tmp_path / "compiler").mkdir(exist_ok=True)
            (tmp_path / "compiler/version.info").write_text(f"Version={cann}\n")
            monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
        monkeypatch.setattr(doctor, "_accelerator", lambda *_: (device, ""))
        with monkeypatch.context() as patch:
            patch.setattr(metadata, "distribution", distribution)
            return dict(doctor.findings())

    for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"):
        monkeypatch.delenv(name, raising=False)
    return find


@pytest.mark.parametrize(
    "packages, cann, verdict",
    [
        (FIRST, "8.5.0", "it should: Ascend910B2, with one"),
        (FIRST, "8.5.0.alpha001", "it should: Ascend910B2, with one"),
        (LATER, "9.0.0", "it should: Ascend910B2, with both"),
        (LATER | {"triton": "3.5.0", "triton-ascend": "3.2.2"}, "9.1.0", "it should: Ascend910B2, with both"),
        (FIRST, "9.1.0", "no: triton-ascend 3.2.0 fails on CANN 9.1"),
        (FIRST, "8.3.RC1", "no: triton-ascend 3.2.0 needs CANN 8.5"),
        (LATER, "8.5.0", "no: triton-ascend 3.2.1 needs CANN 9.0"),
        (FIRST, None, "no: CANN is not set up"),
        (FIRST | {"torch": "2.14.0+cpu"}, "8.5.0", "no: triton-ascend 3.2.0 cannot build its launcher"),
        ({"torch_npu": "2.7.1", "triton-ascend": "3.2.0"}, "8.5.0", "no: triton-ascend needs pybind11 and setuptools"),
        ({"triton": "3.6.0"} | FIRST, "8.5.0", "no: upstream Triton"),
        ({"triton-ascend": "3.2.1"} | LATER, "9.0.0", "no: upstream Triton"),
        ({"triton": "3.6.0"}, "8.5.0", "no: it needs torch_npu and triton-ascend"),
    ],
)
def test_npu(findings, packages, cann, verdict):
    found = findings(packages, cann)
    assert found["NPU tensors"].startswith(verdict) and found["CANN"].startswith(cann or "not found")


def test_a_file_that_was_edited_is_accepted_and_one_that_is_gone_is_not(findings, tmp_path):
    findings(LATER)
    (tmp_path / "triton/__init__.py").write_text("edited")
    assert findings({}, "9.0.0")["NPU tensors"].startswith("it should")
    (tmp_path / "triton/__init__.py").unlink()
    assert findings({}, "9.0.0")["NPU tensors"].startswith("no: upstream Triton")


def test_another_chip(findings):
    assert findings(LATER, "9.0.0", "Ascend310P")["NPU tensors"].startswith("no: the kernels are for Atlas")


@pytest.mark.parametrize(
    "packages, hip, verdict",
    [
        ({"triton": "3.6.0"}, None, "yes: a GPU"),
        ({"triton": "3.2.0"}, None, "no: the kernels need Triton 3.6"),
        (LATER, None, "no: triton-ascend overwrites"),
        ({"triton": "3.6.0"}, "7.0", "no: a GPU is an AMD GPU"),
    ],
)
def test_cuda(findings, monkeypatch, packages, hip, verdict):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert findings(packages, device="a GPU")["CUDA tensors"].startswith(verdict)


def test_the_command(capsys):
    assert main(["doctor"]) == 0 and torch.__version__.partition("+")[0] in capsys.readouterr().out
