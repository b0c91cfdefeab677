"""Operators on DTensors, over gloo. One rank with whole tensors is what each is compared with."""

import pytest
from helpers import shipped
from ranks import Pool
from shard_calls import compiled_call, sharded_call
from torch.distributed.tensor import Replicate, Shard

from cubeloom import generated
from cubeloom.codegen.host.splits import splits

DELTA = {"batch_size": 2, "tokens": 20, "heads": 2, "group_size": 2, "key_dim": 16, "value_dim": 16, "chunk_size": 16}
ATTENTION = {"tokens": 4, "batch_size": 2, "keys": 21, "heads": 4, "head_dim": 32, "topk": 7}
MLA = {"batch_size": 2, "tokens": 8, "ori_keys": 8, "cmp_keys": 2, "cmp_topk": 2, "heads": 4, "head_dim": 32}
INDEXER = {"batch_size": 2, "tokens": 4, "keys": 20, "index_heads": 4, "index_dim": 32, "sparse_count": 12}
INDEXER |= {"heads": 4, "latent_dim": 32, "rope_dim": 16}
CONVOLUTION = {"batch_size": 2, "tokens": 6, "channels": 24}
PACKED = {"cu_seqlens": [0, 2, 6]}
WHOLE = Replicate()


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "family, name, sizes, extents, options, placements",
    [
        ("short_conv", "causal_short_conv", CONVOLUTION, ["batch_size", "channels"], {}, [Shard(0), Shard(2)]),
        ("short_conv", "causal_short_conv", CONVOLUTION, ["tokens"], {}, [WHOLE]),
        ("short_conv", "causal_short_conv", CONVOLUTION | {"batch_size": 1}, ["channels"], PACKED, [Shard(2)]),
        slow("short_conv", "causal_short_conv", CONVOLUTION | {"batch_size": 3}, ["batch_size"], {}, [WHOLE]),
        slow("gated_delta", "chunk_gated_delta_rule", DELTA, ["batch_size", "heads"], {}, [Shard(0), Shard(2)]),
        slow("gated_delta", "chunk_gated_delta_rule", DELTA, ["tokens"], {}, [WHOLE]),
        slow("kda", "fused_chunk_kda", DELTA, ["heads"], {}, [Shard(2)]),
        slow("sparse_attention", "sparse_flash_attention", ATTENTION, ["tokens", "heads"], {}, [Shard(0), Shard(2)]),
        slow("sparse_mla", "npu_sparse_flash_mla", MLA, ["batch_size", "heads"], {}, [Shard(0), Shard(2)]),
        slow("latent_attention", "latent_sparse_attention", ATTENTION | {"rope_dim": 16}, ["heads"], {}, [Shard(2)]),
        slow("indexer", "npu_sparse_lightning_indexer_grad_kl_loss", INDEXER, ["batch_size"], {}, [Shard(0)]),
        slow("attnres", "fused_attnres", {"tokens": 4, "sources": 3, "width": 40}, ["tokens"], {}, [Shard(0)]),
        slow("mhc", "npu_mhc_pre_sinkhorn", {"tokens": 4, "width": 40, "num_iters": 3}, ["tokens"], {}, [Shard(0)]),
    ],
    ids=lambda each: each if isinstance(each, str) else "-".join(map(str, each)) if isinstance(each, list) else "",
)
def test_it_equals_one_rank(pool, family, name, sizes, extents, options, placements):
    """Where a split is exact, the forward needs no collective. Otherwise the tensors are gathered."""
    order = range(2 ** len(extents))
    for errors, found, messages in pool.run(
        sharded_call, order, [(family, name, sizes, extents, options)] * len(order)
    ):
        assert max(errors.values()) < 2e-3, errors
        assert list(found) == placements and (WHOLE in placements or not messages)


@pytest.mark.matrix
@pytest.mark.toolchain
def test_it_compiles_as_one_graph(pool):
    assert all(max(errors) < 1e-6 for errors in pool.run(compiled_call, (0, 1), [()] * 2))


@pytest.mark.parametrize(
    "family, name, extents",
    [
        ("gated_delta", "chunk_gated_delta_rule", {"batch_size", "heads", "value_dim"}),
        ("sparse_attention", "sparse_flash_attention", {"tokens", "batch_size", "heads"}),
        ("sparse_mla", "npu_sparse_flash_mla", {"batch_size", "heads"}),  # its masks depend on a token's position
        ("sparse_mla", "npu_sparse_flash_mla_grad", {"batch_size"}),  # it averages over the heads
        ("indexer", "npu_lightning_indexer", {"batch_size"}),
        ("mhc", "npu_mhc_pre_sinkhorn", {"tokens"}),
        ("compressor", "pool_overlapping_groups", {"batch_size"}),
    ],
)
def test_only_exact_splits_are_found(family, name, extents):
    family = shipped(family).family
    assert splits(family, next(each for each in family.operators if each.name == name)).keys() == extents


def test_a_halo_rules_out_splitting_the_batch():
    assert generated.short_conv._causal_short_conv.sharding.splits["batch_size"].unless == ("halo",)
