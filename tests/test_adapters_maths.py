"""The adapters over the operators' float64 references, against each library's maths."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from calls import running_on, targets

from cubeloom import generated
from cubeloom.adapters import cann, mindspeed, sglang, torch_npu, torchtitan, vllm_ascend
from cubeloom.codegen.trials.check import TOLERANCE, relative_error
from cubeloom.generated import indexer, latent_attention


@pytest.fixture
def references(monkeypatch):
    for name in generated.__all__:
        family = getattr(generated, name).__module__.split(".")[2]
        reference = importlib.import_module(f"cubeloom.specs.{family}.reference")
        if hasattr(reference, name):
            monkeypatch.setattr(generated, name, getattr(reference, name))
    torch.manual_seed(0)


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_same(actual, expected, *inputs):
    """And the gradients of the first result, for these inputs."""
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-6, atol=1e-6)
    if inputs:
        first = [each[0] if isinstance(each, tuple | list) else each for each in (actual, expected)]
        seed = torch.randn_like(first[1])
        assert_same(*(torch.autograd.grad(each, inputs, seed, retain_graph=True) for each in first))


def sees(queries, keys, ratio=1, tokens=None):
    """[queries, keys], where the last query is the last of `tokens`, and a key stands for `ratio` of those."""
    passed = torch.arange(1, queries + 1) + (keys * ratio if tokens is None else tokens) - queries
    return (torch.arange(1, keys + 1) * ratio) <= passed[:, None]


def named(lists, keys):
    return (lists[:, 0, :, None] == torch.arange(keys)).any(1)


def some_lists(*lead, keys, count):
    return torch.rand(*lead, 1, keys).argsort()[..., :count].int()


def attention(q, k, v, allowed, scale, sinks=None):
    """One sequence's output, and its logits [S, N, keys]."""
    z = (scale * q @ k[:, 0].T).masked_fill(~allowed[:, None], -torch.inf)
    z = z if sinks is None else torch.cat([z, sinks[:, None].expand(len(q), -1, 1)], -1)
    return z.softmax(-1)[..., : len(k)] @ v[:, 0], z


def index_scores(q, k, w, allowed):
    return (w[..., None] * (q @ k[:, 0].T).relu()).sum(1).masked_fill(~allowed, -torch.inf)


def best(scores, count):
    values, order = F.pad(scores, (0, count), value=-torch.inf).sort(descending=True, stable=True)
    return order.where(values > -torch.inf, -1)[:, None, :count].int(), values[:, None, :count].detach()


def kl_loss(logits, scores):
    p, log_y = logits.detach().softmax(-1).mean(1), scores.log_softmax(-1)
    return (p.xlogy(p) - p * log_y.where(p > 0, 0)).sum()


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize(
    "layout, queries, keys", [("BSND", [4, 2], [6, 7]), ("BSND", [3], [6]), ("TND", [4, 4], [7, 7])]
)
def test_sparse_attention(layout, queries, keys, mode, references):
    inputs = q, q_rope, k, k_rope, v = [
        draw(2, *shape) for shape in ((4, 2, 8), (4, 2, 4), (7, 1, 8), (7, 1, 4), (7, 1, 8))
    ]
    lists = some_lists(2, 4, keys=6, count=5)
    view, count = (lambda x: x.flatten(0, 1), lambda x: x.cumsum(0)) if layout == "TND" else (lambda x: x,) * 2
    options = {"query_rope": view(q_rope), "key_rope": view(k_rope), "sparse_mode": mode}
    used_q, used_k = count(lengths(*queries)), count(lengths(*keys))
    out, top, total = torch_npu.npu_sparse_flash_attention(
        *map(view, (q, k, v, lists)),
        0.3,
        actual_seq_lengths_query=used_q,
        actual_seq_lengths_kv=used_k,
        layout_query=layout,
        layout_kv=layout,
        return_softmax_lse=True,
        **options,
    )
    expected = torch.zeros_like(q)
    for b in range(2):
        m, n = queries[b % len(queries)], keys[b % len(keys)]
        allowed = named(lists[b, :m], n) & (sees(m, n) | (mode == 0))
        whole = torch.cat([q, q_rope], -1)[b, :m], torch.cat([k, k_rope], -1)[b, :n]
        expected[b, :m], z = attention(*whole, v[b, :n], allowed, 0.3)
        assert_same(top.view(2, 4, 2)[b, :m], z.amax(-1))
        assert_same((top + total.log()).view(2, 4, 2)[b, :m], z.logsumexp(-1))
    assert_same(out, view(expected), *inputs)
    with torch.no_grad():
        dq, dk, dv, dq_rope, dk_rope, _ = cann.sparse_flash_attention_grad(
            *map(view, (q, k, v, lists, q)),
            *(out, top, total, None, 0.3, 1),
            actual_seq_qlen=used_q,
            actual_seq_kvlen=used_k,
            layout=layout,
            **options,
        )
    assert_same([dq, dq_rope, dk, dk_rope, dv], list(map(view, torch.autograd.grad(expected, inputs, q))))


def test_values_are_left_out_only_if_they_are_the_keys(monkeypatch):
    monkeypatch.setattr(generated, "latent_sparse_attention", lambda *_, value, **rest: (value is None, None, None))

    def merged(k, v):
        return torch_npu.npu_sparse_flash_attention(k, k, v, k, 1.0, query_rope=k, key_rope=k, return_softmax_lse=True)[
            0
        ]

    k = draw(1, 4, 1, 4)
    assert merged(k, k) and not merged(k, k.detach()) and not merged(k[:], k[:])
    with torch.no_grad():
        assert merged(k, k[:]) and not merged(k, k.clone()) and not merged(k, k.transpose(1, 3))


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_selection_with_lengths(layout, references):
    q, k, w = draw(2, 5, 2, 4), draw(2, 6, 1, 4), draw(2, 5, 2)
    given = [each.flatten(0, 1) if layout == "TND" else each for each in (q, k, w)]

    def expected(queries, keys, ratio=1, residuals=(0, 0), causal=True):
        allowed = torch.zeros(2, 5, 6, dtype=torch.bool)
        for b, (m, n) in enumerate(zip(queries, keys, strict=True)):
            allowed[b, :m, :n] = sees(m, n, ratio, n * ratio + residuals[b]) | (not causal)
        found = best(torch.cat([index_scores(q[b], k[b], w[b], allowed[b]) for b in range(2)]), 3)
        return tuple(each.view(*given[0].shape[:-2], 1, 3) for each in found)

    queries, keys = ([5, 10], [6, 12]) if layout == "TND" else ([5, 3], [4, 6])
    options = {"layout_query": layout, "layout_key": layout, "sparse_count": 3, "return_value": True}
    found = torch_npu.npu_lightning_indexer(
        *given, actual_seq_lengths_query=queries, actual_seq_lengths_key=keys, **options
    )
    assert_same(found, expected([5, 5], [6, 6]) if layout == "TND" else expected(queries, keys))
    options = {"layout_q": layout, "layout_k": layout, "return_value": 1}
    options |= {"cu_seqlens_q": lengths(0, 5, 10), "cu_seqlens_k": lengths(0, 6, 12)} if layout == "TND" else {}
    assert_same(cann.lightning_indexer(*given, 3, **options), expected([5, 5], [6, 6], causal=False))
    options |= {"seqused_q": lengths(4, 5), "seqused_k": lengths(2, 9), "cmp_residual_k": lengths(1, 0)}
    found = cann.lightning_indexer(*given, 3, mask_mode=3, cmp_ratio=2, **options)
    assert_same(found, expected([4, 5], [2, 6], 2, (1, 0)))


def dsa_step(q, q_rope, k, k_rope, iq, ik, w, ends):
    """V3.2's selection, attention and loss, as hyper-parallel and MindSpeed-LLM chain them."""
    packed, ropes = (
        {"actual_seq_lengths_query": ends, "layout_query": "TND"},
        {"query_rope": q_rope, "key_rope": k_rope},
    )
    lists, _ = torch_npu.npu_lightning_indexer(
        iq, ik, w, actual_seq_lengths_key=ends, layout_key="TND", sparse_count=4, **packed
    )
    out, top, total = torch_npu.npu_sparse_flash_attention(
        q, k, k, lists, 0.2, actual_seq_lengths_kv=ends, layout_kv="TND", return_softmax_lse=True, **packed, **ropes
    )
    results = torch_npu.npu_sparse_lightning_indexer_grad_kl_loss(
        q, k, iq, ik, w, lists, top, total, 0.2, actual_seq_qlen=ends, actual_seq_klen=ends, layout="TND", **ropes
    )
    return lists, out, *torch.autograd.grad(out, (q, k), q), *results


def exact_dsa_step(q, q_rope, k, k_rope, iq, ik, w):
    """For sequences of 7 and 5 tokens."""
    visible = torch.block_diag(sees(7, 7), sees(5, 5))
    lists, _ = best(index_scores(iq, ik, w, visible), 4)
    out, z = attention(torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), k, named(lists, 12), 0.2)
    loss = kl_loss(z, index_scores(iq, ik, w, named(lists, 12)))
    lists[7:] = (lists[7:] - 7).clamp(min=-1)
    return lists, out, *torch.autograd.grad(out, (q, k), q), *torch.autograd.grad(loss, (iq, ik, w)), loss[None]


DSA_SHAPES = (12, 4, 32), (12, 4, 16), (12, 1, 32), (12, 1, 16), (12, 4, 16), (12, 1, 16), (12, 4)


def test_the_statistics_feed_the_loss(references):
    inputs = [(draw(*shape) / 2).detach().requires_grad_() for shape in DSA_SHAPES]
    assert_same(dsa_step(*inputs, lengths(7, 12)), exact_dsa_step(*inputs))


@targets(modes=[("1.2.0", 2)])
def test_a_step_on_the_kernels(target):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / 2).half() for shape in DSA_SHAPES]
    with running_on(target, indexer, "f16"), running_on(target, latent_attention, "f16") as device:
        lists, *actual = dsa_step(*(each.to(device, copy=True).requires_grad_() for each in inputs), [7, 12])
    expected_lists, *expected = exact_dsa_step(*(each.double().requires_grad_() for each in inputs))
    assert torch.equal(lists.cpu(), expected_lists)
    assert max(relative_error(a.cpu(), b, 1e-30) for a, b in zip(actual, expected, strict=True)) <= TOLERANCE["f16"]


@targets(modes=[("1.2.0", 2)])
def test_padding_on_the_kernels(target):
    torch.manual_seed(0)
    q, k, w = ((torch.randn(2, 6, *shape[1:]) / 2).half() for shape in DSA_SHAPES[4:])
    with running_on(target, indexer, "f16") as device:
        used = {"actual_seq_lengths_query": [3, 6], "actual_seq_lengths_key": [5, 6]}
        lists, _ = torch_npu.npu_lightning_indexer(q.to(device), k.to(device), w.to(device), sparse_count=4, **used)
    for b, allowed in enumerate([F.pad(sees(3, 5), (0, 1, 0, 3)), sees(6, 6)]):
        assert torch.equal(lists[b].cpu(), best(index_scores(q[b].double(), k[b].double(), w[b], allowed), 4)[0])


def test_the_dense_warm_up(references):
    q, k, iq, ik, w = draw(1, 4, 2, 8), draw(1, 6, 1, 8), draw(1, 4, 2, 4), draw(1, 6, 1, 4), draw(1, 4, 2)
    _, z = attention(q[0], k[0], k[0], sees(4, 6), 0.3)
    statistics = z.amax(-1)[None, None], (z.logsumexp(-1) - z.amax(-1)).exp()[None, None]
    statistics += torch_npu.npu_dense_lightning_indexer_softmax_lse(iq, ik, w)
    loss = kl_loss(z, index_scores(iq[0], ik[0], w[0], sees(4, 6)))
    found = torch_npu.npu_dense_lightning_indexer_grad_kl_loss(q, k, iq, ik, w, *statistics, 0.3)
    assert_same(found, (*torch.autograd.grad(loss, (iq, ik, w)), loss[None]))


@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize("masked", [False, True])
def test_sparse_mla(masked, layout, references):
    """By default a query sees every key, and the scale is 1."""
    inputs = q, near, far, sinks = draw(7, 2, 4), draw(7, 1, 4), draw(3, 1, 4), draw(2)
    view = (lambda x: x) if layout == "TND" else (lambda x: x[None])
    options = {"ori_kv": view(near), "cmp_kv": view(far), "sinks": sinks, "layout_q": layout, "layout_kv": layout}
    if layout == "TND":
        options |= {
            "cu_seqlens_q": lengths(0, 7),
            "cu_seqlens_ori_kv": lengths(0, 7),
            "cu_seqlens_cmp_kv": lengths(0, 3),
        }
    allowed = torch.ones(7, 10, dtype=torch.bool)
    if masked:
        options |= {"ori_mask_mode": 4, "ori_win_left": 2, "ori_win_right": 1, "cmp_mask_mode": 3, "cmp_ratio": 2}
        options |= {"cmp_residual_kv": lengths(1), "softmax_scale": 0.5}
        allowed = torch.cat([allowed[:, :7].tril(1).triu(-2), sees(7, 3, 2, 7)], 1)
    expected, z = attention(q, *[torch.cat([near, far])] * 2, allowed, 0.5 if masked else 1.0, sinks)
    out, lse = cann.sparse_flash_mla(view(q), return_softmax_lse=True, **options)
    assert_same((out, lse), (view(expected), view(z.logsumexp(-1)[None])))
    *wanted, dsinks = torch.autograd.grad(expected, inputs, q)
    assert_same(
        cann.sparse_flash_mla_grad(view(q), view(q), out, lse, **options), (*map(view, wanted), dsinks, None, None)
    )


def test_the_loss_for_a_given_target_is_packed_and_causal_by_default(references):
    q, k, w = draw(5, 2, 4), draw(5, 1, 4), draw(5, 2)
    lists = torch.arange(5).where(sees(5, 5), -1)[:, None].int()
    p, log_y = torch.rand(5, 5).double().tril(), index_scores(q, k, w, sees(5, 5)).log_softmax(-1)
    bounds = {"cu_seqlens_q": lengths(0, 5), "cu_seqlens_k": lengths(0, 5)}
    found = cann.sparse_lightning_indexer_kl_loss_grad(q, k, w, lists, p[:, None], **bounds)
    assert_same(found, (*torch.autograd.grad(log_y, (q, k, w), -p), log_y.exp()[:, None]))


@pytest.mark.parametrize("queries, tokens", [(15, 15), (16, 16), (4, 16)])
def test_a_v4_step_of_torchtitan(queries, tokens, references):
    groups, modes = tokens // 4, (4, 4, 3)
    q, near, far, sinks = draw(1, queries, 2, 4), draw(1, tokens, 1, 4), draw(1, groups, 1, 4), draw(2)
    iq, ik, w = draw(1, queries, 2, 4), draw(1, groups, 1, 4), draw(1, queries, 2)
    visible = sees(queries, groups, 4, tokens)
    lists, scores = torchtitan.npu_lightning_indexer(iq, ik, w, *[None] * 3, *["BSND"] * 2, 2, 3, 99, 99, 4, True)
    assert_same((lists[0], scores[0]), best(index_scores(iq[0], ik[0], w[0], visible), 2))

    chosen, window = named(lists[0], groups), sees(queries, tokens).triu(tokens - queries - 2)
    expected, _ = attention(q[0], *[torch.cat([near[0], far[0]])] * 2, torch.cat([window, chosen], 1), 0.5, sinks)
    out, lse = torchtitan.npu_sparse_attn_sharedkv(
        q, near, far, None, lists, *[None] * 7, sinks, None, 0.5, *modes, 0, 0, 2, 0, "BSND", "BSND", True
    )
    found = torchtitan.npu_sparse_attn_sharedkv_grad(
        q, near, far, q, out, lse, None, lists, *[None] * 3, sinks, 0.5, *modes, 2, 0, "BSND"
    )
    assert_same((out[0], *found), (expected, *torch.autograd.grad(expected, (q, near, far, sinks), q[0])))

    live = chosen.any(1)
    _, z = attention(q[0, live], far[0], far[0], chosen[live], 0.5)
    loss = kl_loss(z, index_scores(iq[0, live], ik[0], w[0, live], chosen[live]))
    hidden = lists.where(lists >= 0, groups - 1)  # slots that name a key from the future
    found = torchtitan.npu_sparse_lightning_indexer_grad_kl_loss(
        q, far, iq, ik, w, hidden, *[None] * 6, "BSND", 3, 99, 99, 4, 0.5, False
    )
    assert_same(found, (*torch.autograd.grad(loss, (iq, ik, w)), loss[None]))


def unit_rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def test_hyper_connections(references):
    inputs = x, phi, alpha, bias = draw(2, 3, 2, 4), draw(8, 8), draw(3), draw(8)
    flat, layer = x.flatten(2), draw(2, 3, 4)

    def pre(hc_eps, norm_eps):
        z = unit_rms(flat, norm_eps) @ phi.T * alpha[[0, 0, 1, 1, 2, 2, 2, 2]] + bias
        logits, gates = z[..., 4:].unflatten(-1, (2, 2)), z[..., :2].sigmoid() + hc_eps
        mixer = logits.softmax(-1) + hc_eps
        for dim in (-2, -1, -2):
            mixer = mixer / (mixer.sum(dim, keepdim=True) + hc_eps)
        return (gates[..., None] * x).sum(2), 2 * z[..., 2:4].sigmoid(), mixer, logits, gates

    y, post, mixer, logits, gates = pre(0.01, 0.3)
    assert_same(cann.mhc_pre_sinkhorn(*inputs, 2, 2, 0.01, 0.3), (y, post, mixer.flatten(2)), *inputs)
    assert_same(vllm_ascend.npu_hc_pre_v2(*inputs, 2, 2, 0.3, 0.01), (y, post, mixer))
    assert_same(torchtitan.MHCPreTriton.apply(flat, *inputs[1:], None, False, 2, 2, 0.1), pre(0.1, 0.1)[:3], *inputs)
    records = (flat.square().mean(-1) + 0.3).rsqrt(), flat @ phi.T, gates
    assert_same(torch_npu.npu_mhc_pre(*inputs, norm_eps=0.3, hc_eps=0.01, out_flag=1), (y, post, logits, *records))

    written = post[..., None] * layer[:, :, None]
    assert_same(cann.mhc_post(x, None, layer, post), written + x)
    assert_same(vllm_ascend.npu_hc_post(layer, x, post, mixer), written + mixer.mT @ x)
    assert_same(torchtitan.MHCPostTriton.apply(layer, flat, post, mixer), (written + mixer.mT @ x).flatten(2), x, layer)

    head, gamma = (flat, phi[:2], alpha[:1], bias[:2]), draw(8)
    y, *_, gates = pre(0.1, 0.1)
    assert_same(mindspeed.MHCPreOnlyTriton.apply(*head, gamma, False, 2, 0.1), (y, gates), *inputs)
    assert_same(torchtitan.MHCPreOnlyTriton.apply(flat, phi[:2] / gamma, *head[2:], gamma, True, 0.1, 2), y)


@pytest.mark.parametrize("shape", [(6,), (3, 6), (2, 1, 2, 2, 6)])
def test_the_gated_norm(shape, references):
    inputs = x, weight, bias, z = draw(*shape), draw(6), draw(6), draw(*shape)
    grouped = unit_rms((x * F.silu(z)).unflatten(-1, (2, 3)), 0.1).flatten(-2)
    assert_same(mindspeed.LayerNormFn.apply(*inputs, 0.1, 3, False, True), grouped * weight + bias, *inputs)
    assert_same(mindspeed.rmsnorm_fn(*inputs), (unit_rms(x, 1e-6) * weight + bias) * F.silu(z), *inputs)
    norm = mindspeed.RMSNorm(6, dtype=torch.float64)
    assert list(norm.state_dict()) == ["weight"]
    assert_same(norm(x / 100), unit_rms(x / 100, 1e-5), x)


def test_the_convolution_with_channels_first(references):
    inputs = x, weight, bias, before = draw(2, 3, 2), draw(3, 4), draw(3), draw(2, 3, 3)
    whole = torch.cat([before, x], -1)
    found = mindspeed.causal_conv1d_fn(x, weight, bias, None, before, True, None, "silu")
    assert_same(found, (F.silu(F.conv1d(whole, weight[:, None], bias, groups=3)), whole[..., -3:]), *inputs)
    assert_same(mindspeed.causal_conv1d_fn(x, weight), F.conv1d(F.pad(x, (3, 0)), weight[:, None], groups=3))


def test_the_gates(references):
    A_log, a, b, dt_bias = draw(3), draw(5, 3), draw(5, 3), draw(3)
    expected = -A_log.exp() * F.softplus(a + dt_bias)[None], b.sigmoid()[None]
    assert_same(sglang.fused_gdn_gating_npu(A_log, a, b, dt_bias), expected)


def test_the_delta_rules(references):
    q, k, v, beta, states = draw(5, 2, 3), draw(5, 2, 3) / 2, draw(5, 2, 4), draw(5, 2).sigmoid(), draw(2, 2, 3, 4)
    g, channels, cu = -draw(5, 2).abs(), -draw(5, 2, 3).abs(), lengths(0, 2, 5)

    def recur(q, k, decays, scale):
        out, ends = [], []
        for state, tokens in zip(states, (range(2), range(2, 5)), strict=True):
            for t in tokens:
                state = decays[t].exp().view(2, -1, 1) * state
                state = state + k[t, :, :, None] * beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
                out.append(scale * (q[t, :, None] @ state)[:, 0])
            ends.append(state)
        return torch.stack(out), torch.stack(ends)

    options = {"beta": beta, "initial_state": states.mT, "actual_seq_lengths": lengths(2, 3)}
    for given, decays in (g, g), (None, 0 * g):
        o, end = torch_npu.npu_chunk_gated_delta_rule(q, k, v, g=given, **options)
        assert_same((o, end.mT), recur(q, k, decays, 1.0))
    units, rows = [unit_rms(each, 1e-6 / 3) / 3**0.5 for each in (q, k)], (q[None], k[None], v[None])
    options = {"output_final_state": True, "cu_seqlens": cu, "use_qk_l2norm_in_kernel": True}
    o, end = vllm_ascend.chunk_gated_delta_rule(*rows, g[None], beta[None], initial_state=states, **options)
    assert_same((o[0], end), recur(*units, g, 3**-0.5))
    o, end = mindspeed.ChunkGatedDeltaRuleFunction.apply(*rows, g[None], beta[None], 0.7, states, True, cu, True)
    assert_same((o[0], end), recur(*units, g, 0.7), q, v, states)
    o, end = vllm_ascend.chunk_kda(*rows, channels[None], beta[None], initial_state=states.mT, **options)
    assert_same((o[0], end.mT), recur(*units, channels, 3**-0.5))
