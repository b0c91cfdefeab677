"""Operators against their references, at the references' own shapes, with every option and on hard inputs."""

import pytest
from calls import running_on
from helpers import shipped

from cubeloom.codegen.trials.cases import Case, small_case
from cubeloom.codegen.trials.check import check
from cubeloom.codegen.trials.probes import all_probes

QUICK = ("1.2.0", 2)
# The first is quick. With three types and both numbers of vector cores, the others cover each back end.
WAYS = [
    (QUICK, "bf16"),
    (("1.1.0", 2), "f16"),
    (("1.0.0", 1), "f32"),
    ("cuda", "bf16"),
    ("cuda", "f16"),
    ("cuda", "f32"),
]
KDA = {"batch_size": 2, "tokens": 37, "heads": 1, "group_size": 2, "key_dim": 24, "value_dim": 40, "chunk_size": 16}
# By family: its operators, and their sizes unless the reference has those.
OPERATORS = {
    "swiglu": (["clamped_swiglu"], None),
    "rope": (["partial_rope"], None),
    "gated_norm": (["gated_rms_norm", "rms_norm"], None),
    "mhc_head": (["mhc_head"], None),
    "compressor": (["pool_groups", "pool_overlapping_groups"], None),
    "delta_gates": (["gdn_log_decay", "gdn_strength", "transpose_state"], None),
    "latent_attention": (["latent_sparse_attention", "latent_sparse_attention_grad"], None),
    "short_conv": (["causal_short_conv", "last_inputs"], None),
    "kda": (["chunk_kda", "chunk_kda_states"], KDA),
    "recurrent": (
        [f"{name}{order}" for name in ("recurrent_delta_rule", "delta_rule_update") for order in ("", "_v_first")]
        + ["read_states", "write_states"],
        None,
    ),
    "conv_cache": (["conv_update", "conv_update_rows"], None),
    "paging": (["paged_rows"], None),
    "int8_indexer": (["int8_lightning_indexer"], None),
    "sparse_mla": (["listed_sparse_mla"], None),
}
SLOW = ("kda", "latent_attention", "mhc_head", "short_conv", "recurrent", "conv_cache", "int8_indexer", "sparse_mla")


def shipped_types(family):
    return ("bf16", "f16") if family == "sparse_mla" else ("bf16", "f16", "f32")


def runs():
    for family, (names, _) in OPERATORS.items():
        for name, (target, dtype) in ((name, way) for way in WAYS for name in names):
            if dtype not in shipped_types(family):
                continue
            marks = [pytest.mark.cuda_kernels if target == "cuda" else pytest.mark.toolchain]
            marks += [pytest.mark.matrix] * (family in SLOW or target not in (QUICK, "cuda"))
            place = target if target == "cuda" else target[0]
            yield pytest.param(family, name, target, dtype, marks=marks, id=f"{name}-{place}-{dtype}")


@pytest.mark.parametrize("family, name, target, dtype", list(runs()))
def test_against_the_reference(family, name, target, dtype):
    """A GPU takes every shape, and the virtual core the first."""
    subject, sizes = shipped(family), OPERATORS[family][1]
    operator = next(each for each in subject.family.operators if each.name == name)
    shapes = [sizes] if sizes else subject.shapes() or [{}]
    with running_on(target, subject.module(family), dtype) as device:
        for shape in [*shapes, {}] if device == "cuda" else shapes[:1]:
            case = Case(small_case(subject.family).extents | shape, {"io": dtype})
            assert not check(subject, operator, case, device, probes=all_probes(subject, operator, case)).failures
