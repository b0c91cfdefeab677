"""Attention and the indexers on paged caches, against the references on each sequence's own keys."""

import importlib
from contextlib import contextmanager

import pytest
import torch
from calls import running_on, targets
from delta_calls import assert_within

from cubeloom.adapters import cann, torch_npu, vllm_ascend

QUICK = ("1.2.0", 2)
NAMES = "paging", "sparse_mla", "latent_attention", "indexer", "int8_indexer"
FAMILIES = [importlib.import_module(f"cubeloom.generated.{name}") for name in NAMES]
PAGE, PAGES, HEADS, COUNT = 16, 14, 4, 6
TOKENS, NEW = [70, 9, 33], [1, 9, 3]  # a step, a whole prompt, and a step with drafts
everywhere = targets(modes=[QUICK, ("1.0.0", 1)])


@contextmanager
def serving(target):
    torch.manual_seed(0)
    with running_on(target, FAMILIES, "f16") as device, torch.device(device):
        yield


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def draw(*shape):
    return torch.randn(shape).half()


def paged(*sets):
    """Pools and their table. What no sequence holds is NaN, or for int8 the greatest value."""
    needed, free = [-(-len(each) // PAGE) for each in sets[0]], torch.randperm(PAGES).int()
    table = torch.full((len(needed), max(needed) + 1), -1, dtype=torch.int32)
    for row, pages in zip(table, free[: sum(needed)].split(needed), strict=True):
        row[: len(pages)] = pages
    pools = []
    for keys in sets:
        pool = keys[0].new_full((PAGES, PAGE, *keys[0].shape[1:]), 127 if keys[0].dtype == torch.int8 else torch.nan)
        for row, own in zip(table, keys, strict=True):
            at = torch.arange(len(own))
            pool[row[at // PAGE].long(), at % PAGE] = own
        pools.append(pool)
    return *pools, table


def sees(new, tokens, ratio=1, span=2**30):
    """[queries, keys]"""
    last, key = torch.arange(tokens - new, tokens)[:, None], torch.arange(tokens // ratio)
    return ((key + 1) * ratio <= last + 1) & (key > last - span)


def some_lists(ratio=1):
    """They also name keys that a query does not see, or that do not exist."""
    lists = [torch.rand(new, 1, tokens // ratio + COUNT).argsort() - 1 for new, tokens in zip(NEW, TOKENS, strict=True)]
    return [each[..., :COUNT].int() for each in lists]


def named(lists, keys):
    return (lists[:, 0, :, None] == torch.arange(len(keys))).any(1)


def attention(q, keys, values, allowed, sinks=None):
    logits = (0.2 * q.double() @ keys[:, 0].double().T).masked_fill(~allowed[:, None], -torch.inf)
    logits = logits if sinks is None else torch.cat([logits, sinks[:, None].expand(len(q), -1, 1)], -1)
    return logits.softmax(-1).nan_to_num(0)[..., : len(keys)] @ values[:, 0].double()


def starts():
    return integers([0, *NEW]).cumsum(0).int()


@everywhere
def test_v32s_attention(target):
    with serving(target):
        q, q_rope, lists = draw(sum(NEW), HEADS, 32), draw(sum(NEW), HEADS, 16), some_lists()
        keys, ropes = ([draw(tokens, 1, width) for tokens in TOKENS] for width in (32, 16))
        pool, rope_pool, table = paged(keys, ropes)
        out, *_ = torch_npu.npu_sparse_flash_attention(
            *(q, pool, pool, torch.cat(lists), 0.2),
            **{"query_rope": q_rope, "key_rope": rope_pool, "block_table": table},
            **{"actual_seq_lengths_query": starts()[1:], "actual_seq_lengths_kv": integers(TOKENS)},
            **{"layout_query": "TND", "layout_kv": "PA_BSND", "sparse_mode": 3},
        )
        each = zip(torch.cat([q, q_rope], -1).split(NEW), keys, ropes, lists, strict=True)
        expected = [
            attention(q, torch.cat([k, r], -1), k, sees(len(q), len(k)) & named(own, k)) for q, k, r, own in each
        ]
        assert_within("out", out, torch.cat(expected), 3e-3)


def by_vllm(q, ratio, **given):
    return vllm_ascend.npu_sparse_attn_sharedkv(q, seqused_kv=integers(TOKENS), layout_kv="PA_ND", **given)


def by_cann(q, ratio, **given):
    tokens = integers(TOKENS)
    given |= {"seqused_cmp_kv": tokens // ratio, "cmp_residual_kv": tokens % ratio} if ratio else {}
    return cann.sparse_flash_mla(q, seqused_ori_kv=tokens, layout_kv="PA_BBND", **given)


@everywhere
@pytest.mark.parametrize("attend", [by_vllm, by_cann])
@pytest.mark.parametrize("ratio, listed", [(0, False), (4, True), (8, False)])
def test_v4s_attention(attend, ratio, listed, target):
    with serving(target):
        q, sinks, lists = draw(sum(NEW), HEADS, 32), torch.randn(HEADS), some_lists(ratio or 1)
        near, far = [draw(tokens, 1, 32) for tokens in TOKENS], [draw(each // (ratio or 99), 1, 32) for each in TOKENS]
        given = dict(zip(("ori_kv", "ori_block_table"), paged(near), strict=True))
        if ratio:
            given |= dict(zip(("cmp_kv", "cmp_block_table"), paged(far), strict=True)) | {"cmp_ratio": ratio}
            given |= {"cmp_sparse_indices": torch.cat(lists) if listed else None, "cmp_mask_mode": 3}
        given |= {"ori_mask_mode": 4, "ori_win_left": 19, "ori_win_right": 0, "layout_q": "TND"}
        out, _ = attend(q, ratio, cu_seqlens_q=starts(), sinks=sinks, softmax_scale=0.2, **given)
        expected = []
        for own, recent, pooled, chosen in zip(q.split(NEW), near, far, lists, strict=True):
            visible = sees(len(own), len(recent), ratio or 99) & (named(chosen, pooled) | (not listed))
            allowed, keys = torch.cat([sees(len(own), len(recent), span=20), visible], 1), torch.cat([recent, pooled])
            expected.append(attention(own, keys, keys, allowed, sinks))
        assert_within("out", out, torch.cat(expected), 3e-3)


def assert_best(indices, values, q, keys, weights, ratio):
    """The named keys have the scores that are returned, and no others have better ones."""
    for own, k, w, tokens, lists, found in zip(
        q.split(NEW), keys, weights.split(NEW), TOKENS, indices.split(NEW), values.split(NEW), strict=True
    ):
        scores = (w[..., None].double() * (own.double() @ k[:, 0].double().T).relu()).sum(1)
        scores = scores.masked_fill(~sees(len(own), tokens, ratio), -torch.inf)
        scores = torch.nn.functional.pad(scores, (0, COUNT), value=-torch.inf)
        for actual in (scores.gather(1, lists[:, 0].long() % scores.shape[1]), found[:, 0].double()):
            torch.testing.assert_close(actual, scores.topk(COUNT).values, rtol=2e-3, atol=2e-3)


@everywhere
@pytest.mark.parametrize("ratio", [1, 4])
def test_the_indexer(ratio, target):
    with serving(target):
        q, weights, tokens = draw(sum(NEW), 16, 32), draw(sum(NEW), 16), integers(TOKENS)
        pool, table = paged(keys := [draw(each // ratio, 1, 32) for each in TOKENS])
        if ratio == 1:
            given = {"actual_seq_lengths_query": starts()[1:], "actual_seq_lengths_key": tokens, "block_table": table}
            given |= {"layout_query": "TND", "layout_key": "PA_BSND", "sparse_count": COUNT}
            found = torch_npu.npu_lightning_indexer(q, pool, weights, **given, return_value=True)
        else:
            given = {"cu_seqlens_q": starts(), "seqused_k": tokens // 4, "cmp_residual_k": tokens % 4, "cmp_ratio": 4}
            given |= {"layout_q": "TND", "layout_k": "PA_BBND", "block_table": table, "mask_mode": 3}
            found = cann.lightning_indexer(q, pool, weights, COUNT, **given, return_value=1)
        assert_best(*found, q, keys, weights, ratio)


@everywhere
@pytest.mark.parametrize("ratio", [1, 4])
def test_the_int8_indexer(ratio, target):
    with serving(target):
        q, weights = torch.randint(-128, 128, (sum(NEW), 16, 32), dtype=torch.int8), draw(sum(NEW), 16)
        keys = [torch.randint(-128, 128, (each // ratio, 1, 32), dtype=torch.int8) for each in TOKENS]
        q_scale, scales = draw(sum(NEW), 16).abs() / 64, [draw(len(each), 1).abs() / 64 for each in keys]
        pool, scale_pool, table = paged(keys, scales)
        found = vllm_ascend.npu_vllm_quant_lightning_indexer(
            *(q, pool, weights, q_scale, scale_pool, 0, 0, starts()[1:], integers(TOKENS), table),
            **{"layout_query": "TND", "layout_key": "PA_BSND", "sparse_count": COUNT},
            **{"cmp_ratio": ratio, "return_value": True},
        )
        keys = [each * scale[..., None].double() for each, scale in zip(keys, scales, strict=True)]
        assert_best(*found, q * q_scale[..., None].double(), keys, weights, ratio)


def test_a_gradient_through_paged_attention_is_refused():
    with torch.device("meta"):
        q, table = draw(1, 1, HEADS, 32).requires_grad_(), integers([[0]])
        out, _ = vllm_ascend.npu_sparse_attn_sharedkv(
            q, ori_kv=draw(2, PAGE, 1, 32), ori_block_table=table, seqused_kv=table[0]
        )
    with pytest.raises(NotImplementedError, match="paged cache has no gradient"):
        out.sum().backward()
