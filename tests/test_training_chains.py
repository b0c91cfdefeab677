"""The indexer, attention and the KL gradient, each fed by the last as DeepSeek's training does it."""

import pytest
import torch
from calls import assert_close, running_on, targets
from helpers import DTYPES

from cubeloom import generated
from cubeloom.specs.indexer import reference as indexer_reference
from cubeloom.specs.sparse_attention import reference as attention_reference
from cubeloom.specs.sparse_mla import reference as mla_reference

QUICK = ("1.2.0", 2)
HEADS, DIM, ROPE, KEPT = 4, 32, 16, 12  # the sizes of the operators' own tests, whose kernels are compiled already


@pytest.fixture
def device(target):
    with (
        running_on(target, generated.indexer, "f16"),
        running_on(target, generated.sparse_attention, "f16"),
        running_on(target, generated.sparse_mla, "f16") as place,
    ):
        yield place


def draw(device, *shape):
    return torch.randn(shape, device=device).to(DTYPES["f16"])


def index_inputs(device, queries, keys):
    """On a grid, so that float32 and float64 choose the same keys."""
    tensors = draw(device, queries, HEADS, DIM), draw(device, keys, 1, DIM), draw(device, queries, HEADS)
    q, k, w = map(indexer_reference.on_grid, tensors)
    return q, k, w / 16


def totals(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_chains_agree(actual, expected):
    """Each stage was fed the rounded results of the last, so all are held to the half type's tolerance."""
    assert all(each.abs().sum() > 0 for each in expected.values())
    assert_close(actual, expected, at_least=2e-3)


@targets(QUICK)
def test_v4(device):
    torch.manual_seed(0)
    cu_q, cu_ori, cu_cmp = totals(device, 0, 9, 14), totals(device, 0, 9, 84), totals(device, 0, 2, 20)
    residual = totals(device, 1, 3)
    query, dout = draw(device, 14, HEADS, DIM), draw(device, 14, HEADS, DIM)
    q, k, w = index_inputs(device, 14, 20)
    index = {
        "cu_seq_lens_q": cu_q,
        "cu_seq_lens_k": cu_cmp,
        "cmp_residual_k": residual,
        "cmp_ratio": 4,
        "layout": "TND",
    }
    main = {"ori_kv": draw(device, 84, 1, DIM), "cmp_kv": draw(device, 20, 1, DIM), "cmp_residual_kv": residual}
    main |= {"cu_seq_lens_q": cu_q, "cu_seq_lens_ori_kv": cu_ori, "cu_seq_lens_cmp_kv": cu_cmp, "layout": "TND"}
    main |= {"sinks": torch.randn(HEADS, device=device), "softmax_scale": DIM**-0.5, "cmp_ratio": 4, "ori_win_left": 7}

    def step(indexer, mla):
        indices, _ = indexer.npu_lightning_indexer(q, k, w, KEPT, sparse_mode=3, **index)
        given = main | {"cmp_sparse_indices": indices}
        out, lse = mla.npu_sparse_flash_mla(query, return_softmax_lse=True, **given)
        *gradients, _, target = mla.npu_sparse_flash_mla_grad(query, dout, out, lse, **given)
        trained = indexer.npu_sparse_lightning_indexer_kl_loss_grad(q, k, w, indices, target, **index)
        return dict(enumerate([indices, out, lse, *gradients, target, *trained]))

    assert_chains_agree(step(generated, generated), step(indexer_reference, mla_reference))


@targets(QUICK)
def test_v32(device):
    """The dense warm-up and a sparse step. The main attention's statistics come from its own kernel in a model."""
    torch.manual_seed(0)
    tokens, keys, scale = 6, 19, (DIM + ROPE) ** -0.5
    query, query_rope = draw(device, tokens, HEADS, DIM), draw(device, tokens, HEADS, ROPE)
    latent, latent_rope = draw(device, keys, 1, DIM), draw(device, keys, 1, ROPE)
    key, key_rope = draw(device, keys, 2, DIM), draw(device, keys, 2, ROPE)
    inputs = index_inputs(device, tokens, keys)
    cu_q, cu_k = totals(device, 0, tokens), totals(device, 0, keys)
    lengths = {"actual_seq_qlen": cu_q[1:], "actual_seq_klen": cu_k[1:], "layout": "TND"}
    whole_query, whole_latent = torch.cat([query, query_rope], -1), torch.cat([latent, latent_rope], -1)

    def step(indexer, attention, widen):
        q, k, w = trained = [widen(each).detach().requires_grad_() for each in inputs]
        indices, _ = indexer.npu_lightning_indexer(
            q, k, w, KEPT, cu_seq_lens_q=cu_q, cu_seq_lens_k=cu_k, layout="TND", sparse_mode=3
        )
        no_sink = torch.full((HEADS,), -torch.inf, device=device)
        out = attention.sparse_flash_attention(whole_query[:, None], whole_latent, no_sink, indices, scale)
        common = lengths | {"query": query, "query_rope": query_rope, "scale_value": scale}
        common |= {"query_index": q, "key_index": k, "weights": w}
        dense = common | {"key": key, "key_rope": key_rope}
        sparse = common | {"key": latent, "key_rope": latent_rope, "sparse_indices": indices}
        for call in (dense, sparse):
            call |= {name: indexer_reference.statistics(call)[name] for name in ("softmax_max", "softmax_sum")}
        most, total = indexer.npu_dense_lightning_indexer_softmax_lse(q, k, w, **lengths)
        losses = [
            indexer.npu_dense_lightning_indexer_grad_kl_loss(**dense, softmax_max_index=most, softmax_sum_index=total)[
                3
            ],
            indexer.npu_sparse_lightning_indexer_grad_kl_loss(**sparse)[3],
        ]
        gradients = [each for loss in losses for each in torch.autograd.grad(loss / tokens, trained)]
        return dict(enumerate([indices, out, most, total, *losses, *gradients]))

    expected = step(indexer_reference, attention_reference, torch.Tensor.double)
    assert_chains_agree(step(generated, generated, lambda tensor: tensor), expected)
