"""The example's tiny preset: on the generated operators, on plain torch, and on two processes."""

import json
import os
import subprocess
import sys

import plot
import pytest
import torch
import torch_operators
import train
from delta_calls import LIMITS, assert_within
from helpers import ROOT

from cubeloom.simulator import simulate
from cubeloom.specs.gated_delta.reference import chunk_gated_delta_rule
from cubeloom.specs.kda.reference import fused_chunk_kda

ON_CPU = ["--preset", "tiny", "--device", "cpu"]
CLOSE = 1e-4  # of losses in f32, a few steps of Adam apart


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def plain(folder):
    with simulate() as run:
        train.main([*ON_CPU, "--operators", "torch", "--out", str(folder / "torch.json")])
    assert not run.launches
    return json.loads((folder / "torch.json").read_text())


@pytest.mark.toolchain
@pytest.mark.matrix
def test_the_loss_falls_as_on_torch_operators(plain):
    with simulate(cores=2) as run:
        losses = train.main(ON_CPU)["losses"]
    assert run.launches
    assert losses[-1] < losses[0] - 0.3
    assert losses == pytest.approx(plain["losses"], abs=CLOSE)


@pytest.mark.toolchain
@pytest.mark.matrix
@pytest.mark.parametrize("cp_mode", ["p2p", "ulysses"])
def test_two_processes_give_the_losses_of_one(cp_mode, tmp_path):
    options = ["--cp-mode", cp_mode, "--tokens", "8", "--steps", "3"]
    out = tmp_path / "run.json"
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    command = [*torchrun, ROOT / "examples/train.py", *ON_CPU, *options, "--out", out]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=600)
    two, one = json.loads(out.read_text()), train.main([*ON_CPU, *options, "--operators", "torch"])
    assert two["ranks"] == 2
    assert two["losses"] == pytest.approx(one["losses"], abs=CLOSE)


@pytest.mark.parametrize("shift", [-4.0, 6.0], ids=["lasting", "fastest decay"])
@pytest.mark.parametrize("kind", ["gdn", "kda"])
def test_the_torch_delta_rules_hold_at_the_gpu_presets_chunk(kind, shift):
    torch.manual_seed(0)
    shapes = [(2, 150, 2, 8)] * 4 + [(2, 150, 2)]
    q, k, v, gate, beta = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def output(gdn, kda):
        if kind == "kda":
            decay = {"a_log": torch.zeros(2), "dt_bias": torch.full((16,), shift), "lower_bound": -5.0}
            return kda(q, k, v, gate, beta, **decay, chunk_size=64)
        g = -torch.nn.functional.softplus(gate.mean(3) + shift)
        return gdn(q, k, v, g, beta.sigmoid(), use_qk_l2norm_in_kernel=True, chunk_size=64)[0]

    pairs = (torch_operators.gated_delta_rule, torch_operators.kda), (chunk_gated_delta_rule, fused_chunk_kda)
    do, outputs = torch.randn_like(v), [output(*pair) for pair in pairs]
    actual, expected = ([o.detach(), *torch.autograd.grad((o * do).sum(), leaves)] for o in outputs)
    for name, ours, exact in zip(("o", "dq", "dk", "dv", "dgate", "dbeta"), actual, expected, strict=True):
        # Under the fastest decay the gate hardly matters, so its gradient is measured against the output's size.
        assert_within(name, ours, exact.double(), LIMITS[torch.float32][1], 0.01)


def test_the_picture_has_a_curve_and_two_bars_for_each_run(plain, folder):
    on_gpu = plain | {"peak_memory_bytes": 3 * 2**30}
    curves, times, memory = plot.draw([on_gpu, on_gpu | {"operators": "cubeloom"}]).axes
    assert [list(line.get_ydata()) for line in curves.lines] == [plain["losses"]] * 2
    assert [bar.get_height() for bar in times.patches + memory.patches] == [plain["median_step_ms"]] * 2 + [3, 3]

    plot.main([str(folder / "torch.json"), "--out", str(folder / "losses.png")])
    assert (folder / "losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [["--operators", "torch"], ["--tokens", "21"], ["--steps", "0"]])
def test_bad_options_stop_every_rank_before_it_connects(options, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit):
        train.parse(options)
    assert options[0] in capsys.readouterr().err.splitlines()[-1]
