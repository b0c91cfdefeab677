"""What generated code does about the faults of the compilers that it meets on a device."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from cubeloom.generated import assembler, compiling, device
from cubeloom.simulator import compiler, front_end, processes

OVERFLOW = "echo 'error: ub overflow, requires 1600000 bits while 1572864 bits available' >&2; exit 1"
PTXAS = Path(triton.__file__).parent / "backends/nvidia/bin"


def tool(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return str(folder / name)


def attempts(folder, name, failure, failures):
    """How often a tool is run that fails so many times, and whether it succeeds in the end."""
    log = folder / "log"
    body = f"echo >> {log}\n[ $(wc -l < {log}) -gt {failures} ] && exit\n"
    try:
        compiling.run_tool([tool(folder, name, body + failure)], capture_output=True, check=True)
    except subprocess.CalledProcessError:
        return len(log.read_text()), False
    return len(log.read_text()), True


@pytest.mark.parametrize(
    "name, failure, failures, expected",
    [
        (compiling.FRONT_END, "kill -SEGV $$", 3, (4, True)),
        (compiling.FRONT_END, "echo 'Stack dump:' >&2; exit 1", 1, (2, True)),
        (compiling.FRONT_END, "kill -SEGV $$", 99, (compiling.TRIES, False)),
        (compiling.FRONT_END, "echo 'error: no such op' >&2; exit 1", 1, (1, False)),
        (compiling.BACK_END, "kill -SEGV $$", 1, (1, False)),
        (compiling.BACK_END, OVERFLOW, 2, (3, True)),
        (compiling.BACK_END, OVERFLOW, 99, (compiling.TRIES, False)),
    ],
)
def test_only_what_fails_by_chance_is_tried_again(tmp_path, name, failure, failures, expected):
    assert attempts(tmp_path, name, failure, failures) == expected


def test_what_another_thread_compiles_is_left_alone():
    stand_in = compiling._Subprocess()
    with ThreadPoolExecutor() as other:
        assert other.submit(lambda: stand_in.run).result() is subprocess.run and stand_in.run is compiling.run_tool


def test_a_hang_is_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "TIME_LIMIT", 0.1)
    with pytest.raises(RuntimeError, match="bishengir-compile did not finish within 0.1 s"):
        compiling.run_tool([tool(tmp_path, compiling.BACK_END, "exec sleep 60")])


def test_the_compiler_gets_no_less_than_in_the_simulator(tmp_path, monkeypatch):
    def allocator(printed):
        return {line for line in printed.splitlines() if line.startswith(("MALLOC_", "LD_PRELOAD"))}

    def shipped(name):
        return allocator(compiling.run_tool([tool(tmp_path, name, "env")], capture_output=True, text=True).stdout)

    simulated = allocator(processes.run([tool(tmp_path, "any", "env >&2")], str(tmp_path), 60)[1])
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    monkeypatch.setenv("LD_PRELOAD", "libjemalloc.so.2:libm.so.6")
    before = dict(os.environ)
    assert shipped(compiling.FRONT_END) >= simulated | {"LD_PRELOAD=libm.so.6"} and len(simulated) >= 2
    assert shipped(compiling.BACK_END) == shipped(compiling.FRONT_END) and dict(os.environ) == before
    assert max(front_end.TRIES, compiler.RANDOM_LAYOUT_TRIES) <= compiling.TRIES


def test_a_compiler_that_is_replaced_under_a_running_process_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    tool(tmp_path, compiling.BACK_END, "old")
    first = compiling.installed_back_end()
    monkeypatch.setattr(compiling, "_first_back_end", lambda: first)
    tool(tmp_path, compiling.BACK_END, "newer")
    with pytest.raises(RuntimeError, match="compiler has changed, so start this process again"):
        compiling.compile_with_remedies(None, None)


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match=r"cuda:63 is an AMD GPU \(ROCm 7.0\)"):
        device.device_of(SimpleNamespace(device=torch.device("cuda", 63)))


@pytest.mark.parametrize("ptxas", sorted(PTXAS.glob("ptxas*")), ids=lambda path: path.name)
def test_operands_are_kept_alive_only_for_the_assemblers_that_lose_them(tmp_path, monkeypatch, ptxas):
    (tmp_path / "k.ptx").write_text(".version 8.0\n.target sm_90a\n.address_size 64\n.visible .entry k() { ret; }\n")
    subprocess.run([ptxas, "--gpu-name=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
    product = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1,%r2}, {%r5,%r6,%r7,%r8}, %rd1, 0, 1, 1, 1;"
    ptx = f"\n$L__BB0_1:\n{product}\n@%p1 bra $L__BB0_1;\nret;\n"
    asm, metadata = {"ptx": ptx, "cubin": (tmp_path / "k.cubin").read_bytes()}, SimpleNamespace(_fields=["ir_override"])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton, "compile", lambda _, **given: SimpleNamespace(asm=asm, metadata=metadata, **given))
    release = tuple(map(int, triton.knobs.NvidiaTool.from_path(str(ptxas)).version.split(".")))
    assert ("ir_override" in assembler.compile_mended(None, options={}).options) == (release < (13, 4))
