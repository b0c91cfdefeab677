"""Mistakes in a spec, each made by one edit of a shipped one."""

import re

import pytest
from helpers import ROOT, SPEC_WITHOUT_VARIANTS, replaced, standalone, write_family

from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.project import Project, read_source
from cubeloom.codegen.schedule import make_plan
from cubeloom.codegen.schedule.proof import prove

# The text to replace, its replacement, what the line that is blamed holds, and the message.
MISTAKES = [
    ("acc * keep + part", "acc * kepe + part", "kepe", "unknown value `kepe`; did you mean `keep`"),
    ("log(total)", "lg(total)", "lg(", "unknown function `lg`; did you mean `log`"),
    ("max(logits, over=slot)", "max(logits, over=dim)", "over=dim", r"axes \[head, slot\], and no `dim`"),
    ("dot(q, rows, over=dim)", "dot(q, q, over=dim)", "dot(q, q", "share only `dim`"),
    ('with cube("scores"):', 'with vector("scores", split=head):', "dot(q, rows", "a `dot` runs on the cube"),
    ("z = dot(q, rows, over=dim)", "z = dot(q, rows, over=dim) * scale", "* scale", "move this to a vector stage"),
    ("top + log(total)", "top + (total > 0)", "total > 0", "is a condition: write `where"),
    ("rounded(sums, io)", "rounded(sums, index)", "rounded(sums", "takes an f32 tensor and a float type"),
    ("rounded(sums, io)", "rounded(dq, io)", "rounded(dq", "make their types agree"),
    ("spare=(token, batch), at_most=16", "spare=(token, batch)", '"shares"', r"spare=\(a, b\), at_most=n"),
    ("sm_scale: f32 = dim", "n: size[share], sm_scale: f32 = dim", "def sparse_flash", "the device sizes `share`"),
    ("delta = row_dots(out, dout)", "delta = row_dots(accs, dout)", "row_dots(accs", "unknown value `accs`"),
    ("tile={dim: auto(64)}", "tile={dim: padded(64)}", "padded(64)}, warps=4", "`padded` is for a block"),
    ("\ntoken = axis", "\nversion(1)\ntoken = axis", "version(1)", "put it first"),
    ("acc = carry(0.0, head, dim)", "acc = 0.0", "for _ in", "declare it with `carry"),
    ("acc = carry(0.0, head, dim)", "acc = carry(0.0, head)", "acc = attend", r"has the axes \[head\], not"),
    ("top + log(total)", "top + log(keep)", "log(keep)", "unknown value `keep`"),
    ("top + log(total)", "lse + log(total)", "lse + log", "cannot be read back"),
    ("out, lse = acc * (1 / total), top + log(total)", "out = acc / total", "lse: Out", "`lse` is never written"),
    ("delta = sum(out * dout, over=dim)", "delta = sum(sum(out, over=dim), over=head)", "sum(sum(", "only be added"),
    ('vector("softmax", split=head)', 'vector("softmax", split=slot)', "peak =", "both vector cores would write"),
    ('"softmax": {head', '"sofmax": {head', '"sofmax"', "did you mean `softmax`"),
    ("rows: ring(3, io)", "rows: ring(2, io)", "rows: ring(2", r"3 slots of `rows` .* write `ring\(3\)`"),
    ("p: ring(2, io)", "p: ring(2, f32)", "p: ring(2, f32)", "the cube needs `p` as io"),
    ("part: ring(1, f32)", "prat: ring(1, f32)", "prat", "did you mean `part`"),
    ('"scores": 1, "softmax": 1}', '"scores": 1, "softmax": 2}', "schedule(forward, ascend", "lower its lead"),
    (
        'signal("scores", to="softmax"),',
        "",
        '"softmax"',
        r'can read `z` before .* add `signal\("scores", to="softmax"\)`',
    ),
    (
        'to="scores", ahead=1',
        'to="scores", ahead=3',
        '"scores"',
        '"scores" can overwrite `z` while "softmax" still reads',
    ),
    ('to="gather", ahead=3', 'to="gather", ahead=1', 'to="gather"', 'deadlock: .*"gather" waits for "mix"'),
    ('signal("mix", to="add")', 'signal("mix", to="scores")', 'to="scores"', "both ends are cube stages"),
    ("block={head: padded(64), slot: auto(64)}", "block={head: 48}", "head: 48", "powers of two"),
    ("block={head: auto(64), slot: auto(1024)}", "block={head: 24}", "head: 24", "multiple of 16"),
    ("warps=4", "wraps=4", "wraps", "did you mean `warps`"),
    (
        "forward(q, kv, attn_sink",
        "forward(kv, q, attn_sink",
        "forward(kv",
        r"`q` is io\[token, batch, head, dim\], and",
    ),
    ("{q: dq, kv: dkv", "{q: dq, kv: sums", "kv: sums", "`sums` is f32"),
    ("at_most=16777216, ", "", "gather(kv", "indices are compared in f32"),
    ("variant(topk=128,", "variant(top_k=128,", "top_k", "did you mean `topk`"),
    ("variant(topk=128, head_dim=512)", "variant(head_dim=4096)", "4096", "from 1 to 1024"),
    ("variant(topk=128,", "variant(topk=0,", "topk=0", "from 1 to"),
    ("HUGE = 1e30", "HUGE = 1e30 +", "HUGE =", "invalid syntax"),
    ("HUGE = 1e30", "import os", "import os", "expected a declaration"),
    ("HUGE = 1e30", "HUGE = open('x')", "open(", "expected `axis"),
    ("HUGE = 1e30", "HUGE = " + "-" * 100 + "1", "HUGE =", "nests more than"),
]
ATTNRES_MISTAKES = [
    ("        if norm:\n", "        if eps:\n", "if eps", "`if` tests a `bool` or an `Optional`"),
    ("            out = m\n", "            out = m * norm\n", "out = m * norm", "write it under `if norm:`"),
    ("            out = m\n", "            m = m * 2\n", "if norm", "`m` is from outside this `if`"),
    ("        else:\n            out = m\n", "        out = m\n", "out = m", "`out` is written twice"),
    ("    for _ in source:", "    for _ in reversed(source):", "def forward", "needs the loop `for _ in source:`"),
    ("per_launch=32, ", "dynamic=True, ", "def forward", "a first axis with `per_launch`"),
    ("hold=(v, u)", "hold=(v, uu)", "uu", "did you mean `u`"),
    ("hold=(v, u)", "hold=m", "hold=m", "depends on no carried value"),
    (
        "hold=(du, u), two_powers=dim",
        "hold=(du, u), tile={dim: 64}",
        "dim: 64",
        "is held on chip, so `dim` cannot be tiled",
    ),
    ("    if output_rms_weight:", "    if return_weights:", "through_norm(", "only under `if output_rms_weight:`"),
    ("(out, p) if return_weights else out", "out, p", "return out, p", "only under `if return_weights:`"),
    ("(out, p) if return_weights else out", "(p, out) if return_weights else out", "(p, out)", "at the end"),
    ("acc * keep + p * v", "acc * keep + p * v * norm", "carry(", "cannot depend on `norm`, which is optional"),
    ("eps: f32, scale: f32, out:", "tasks: f32, scale: f32, out:", "tasks: f32", "has its own `tasks`"),
    ("weight_gradients(du, stray, sums,", "weight_gradients(du, stray, None,", "return {", "does not write `dnorm`"),
    ("choice(0, 1) = 1", "choice(0, 1) = 2", "choice(0, 1)", "one of the choices"),
    ("query: query_type[dim], gain", "query: Flat[query_type[dim]], gain", "def forward", "only an operator's"),
]
MHC_MISTAKES = [
    ("products.pre * rstd + bias.pre", "products.per * rstd + bias.pre", "products.per", "did you mean `pre`"),
    (
        "sums.rows, sums.columns = row_sums + eps, rename",
        "sums.columns = rename",
        "sums.columns =",
        "`sums.rows` is not",
    ),
    ("stream * other", "stream * stream", "stream * stream", "give it a `twin`"),
    ("rename(column_sums, other=stream)", "rename(column_sums, other=dim)", "other=dim", "`dim` is not a twin"),
    ("where(position(token) == position(peer), gram, 0.0)", "gram", "squares =", "only reduction over it is the diag"),
    ("h_res = m\n", "h_res = m * position(iteration)\n", "h_res = m", "a position only in the loop"),
    ("h_res[token, pair], h_pre", "h_res[token, flat], h_pre", "h_res[token, flat]", "not a view of the elements"),
    ("num_iters: size[iteration] = 20,", "", "= coefficients(", "gives `iteration` its size"),
    ("0.0, 0.0, out_flag, False", "0.0, 0.0, False, False", "rstd, alpha, bias, sums", "does not write `sums`"),
    ("mix(x, gates)", "mix(x, h_pre)", "mix(x, h_pre)", "only under `if out_flag:`"),
    ("| f32[token, pair]", "| f32[token, pair, 1]", "def npu_mhc_post", "different numbers of axes"),
    ("variant(hc_mult=4,", "variant(hc_mult=1,", "hc_mult=1", "from 2 to 8"),
]
MLA_MISTAKES = [
    ("@kernel(tasks=(sequence, token))", "@kernel(tasks=(token, sequence))", "def find_reach", "begin with `sequence`"),
    (
        "dori: Sum[f32[sequence, near, dim]]",
        "dori: Sum[f32[near, dim]]",
        "f32[near, dim]",
        "`sequence` must come before it",
    ),
    ("ragged=sequence, at_most=16777216", "ragged=sequence", '"tokens"', "a ragged axis with at_most"),
    ("rows = gather(ori, cmp)", "rows = gather(cmp, ori)", "gather(cmp", "`cmp` must end with `near`"),
    ("rows = gather(ori, cmp)", "rows = gather(ori)", "gather(ori)", r"a tensor for each of \[near, far\]"),
    ("    for _ in blocks(slot):", "    for _ in slot:", "def forward", "a chain is walked by the loop"),
    ("window(far, 0, reach.visible,", "window(far, 0.5, reach.visible,", "0.5", "is made of whole numbers"),
    ("window(far_slot, 0,", "window(near_slot, 0,", "reach.far_slots)", "may have one window"),
    ("if sinks else -inf", "if scale else -inf", "if scale", "`if` tests a `bool` or an `Optional`"),
    ("minimum(sinks, HUGE) if sinks else -inf", "minimum(sinks, HUGE)", "out, lse = with", "under `if sinks:`"),
    ("reach.visible = visible", "reach.visible = visible / 2", "visible / 2", "holds integers"),
    ("passed // ratio", "passed // 0.5", "passed //", "takes integers"),
    ("cu_seq_lens_q: Starts[token] = None,", "", "def npu_sparse_flash_mla(", r"needs a parameter `Starts\[token\]`"),
    ("Starts[near] = None", "Starts[head] = None", "Starts[head]", "declared `ragged`"),
    ('= "BSND", return_s', '= "BNSD", return_s', "BNSD", "one of the layouts"),
    ("integer(-1) = 127", "integer(-1) = -2", "= -2", "a whole number from -1"),
    ("dsinks if sinks else empty", "dsinks", "dsinks, ori_norm", "only under `if sinks:`"),
    (', "ori_kv: pass ori_kv, cmp_kv or both"', "", "assert ori_kv", "give the error's text"),
]
INDEXER_MISTAKES = [
    ("tile={token: each}, ", "", "dot(rows, q", "on cuda, tile any other axis by `each`"),
    ("layout=(token, head, past)", "layout=(head, past, token)", "(head, past, token)", "a `layout` that starts"),
    ("block={token: auto(32)", "block={token: each", "token: each, past: auto(256)", "`each` is for a tile"),
    ("rows = gather(k)\n", "rows = rounded(k, io)\n", "= scoring(", "may be in pages here"),
    ("window(past, 0, visible)", "window(past, 1, visible)", "past, 1,", "may be paged begins at 0"),
    ("    return greatest[sequence, 1, token],", "    return scores,", "return scores", "only a part of `past`"),
    ("y = exp(scores - greatest)", "y = position(token) + exp(scores - greatest)", "= dense_loss(", "no position"),
    ("    dk = rounded(sums, io)\n", "        dk = rounded(sums, io)\n", "dk = rounded", "to run on a chunk"),
    ("live = within(idx, past)", "live = within(idx, token)", "= slot_cross_entropy(", "no position, size or index"),
    ("into=slot", "into=past", "into=past", "`into` a plain axis"),
    (" if q_rope and k_rope else 0.0)", " if q_rope else 0.0)", "carry(0.0, token", "cannot depend on `k_rope`"),
]
ALL_MISTAKES = [
    pytest.param(name, *mistake, id=mistake[3])
    for name, mistakes in {
        "sparse_attention": MISTAKES,
        "attnres": ATTNRES_MISTAKES,
        "mhc": MHC_MISTAKES,
        "sparse_mla": MLA_MISTAKES,
        "indexer": INDEXER_MISTAKES,
    }.items()
    for mistake in mistakes
]


@pytest.mark.parametrize("name, old, new, blamed, message", ALL_MISTAKES)
def test_mistake_is_located_and_explained(tmp_path, name, old, new, blamed, message):
    family = write_family(tmp_path, replaced(standalone(name), old, new), name)
    with pytest.raises(SpecError, match=message) as caught:
        Project(tmp_path / "specs", tmp_path / "generated").emit()
    assert re.match(rf"{family}/spec.py:\d+:\d+: ", str(caught.value))
    assert blamed in (family / "spec.py").read_text().splitlines()[caught.value.where.line - 1]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("where(within(key), cap", "where(position(key) < position(token), cap", r"select them by `where"),
        ("(scale / cap)), -inf)", "(scale / cap)), 0.0)", r"`where\(within\(key\), \.\.\., -inf\)`"),
        ("exp(logits - peak)", "exp(logits - peak) + 1e-9", r"`where\(within\(key\), \.\.\., 0.0\)`"),
        ("p * (dp - delta)", "(p * dp - delta)", "may count outside it"),
        ("exp(where(within(token), cap * t - lse, -inf))", "exp(cap * t - lse)", "the window of `token` moves"),
        ("position(token) - token", "position(token) / 2 - token", "by . - minimum maximum and constant factors"),
        ("    window(key, 0, position(token) - token + key + 1)\n", "", "of a chain or a window that moves"),
        ("\nfrom fragments", "\nversion(2)\nfrom fragments", "up to version 1, not 2: upgrade cubeloom"),
    ],
)
def test_a_mistake_in_the_attention_example(tmp_path, old, new, message):
    spec = (ROOT / "benchmarks/by_hand/flash_attention/spec.py").read_text()
    with pytest.raises(SpecError, match=message):
        read_source(write_family(tmp_path, replaced(spec, old, new), "flash_attention"))


@pytest.mark.parametrize(
    "masked",
    [
        "z + where(within(key), 0.0, -1e9)",
        "where(~within(key), -inf, z) * scale",
        "where(within(key) & (z > 0), z, -inf)",
    ],
)
def test_other_ways_to_select_a_moving_window(tmp_path, masked):
    spec = (ROOT / "benchmarks/by_hand/flash_attention/spec.py").read_text()
    spec = replaced(spec, "where(within(key), cap * tanh(z * (scale / cap)), -inf)", masked)
    assert read_source(write_family(tmp_path, spec, "flash_attention")).family.kernels


def test_a_mistake_in_a_file_of_fragments_is_located_there(tmp_path):
    """A project's own file takes the place of the shipped one."""
    spec = (ROOT / "specs/sparse_attention/spec.py").read_text()
    family, own = write_family(tmp_path, spec), tmp_path / "specs/fragments/attention.py"
    own.parent.mkdir()
    own.write_text(replaced((ROOT / "specs/fragments/attention.py").read_text(), "acc * keep", "acc * kepe"))
    with pytest.raises(SpecError, match=rf"^{own}:\d+:\d+: unknown value `kepe`.*\n.*acc \* kepe"):
        read_source(family)
    for old, new, message in [
        (" attend,", " atend,", "`attend`"),
        (".attention", ".atention", "`attention`"),
    ]:
        with pytest.raises(SpecError, match=f"spec.py:3:.*did you mean {message}"):
            read_source(write_family(tmp_path, replaced(spec, old, new)))


def test_the_proof_needs_every_derived_flag_and_no_more():
    for folder in (ROOT / "specs/sparse_attention", ROOT / "specs/sparse_mla", ROOT / "tests/specs/toys"):
        source = read_source(folder)
        for schedule in (schedule for schedule in source.family.schedules if schedule.pipelined):
            schedule.signals = None
            plan = make_plan(source.family, schedule)
            flags = plan.flags
            assert len(flags) >= 2
            for flag in flags:
                plan.flags = [other for other in flags if other is not flag]
                with pytest.raises(SpecError):
                    prove(plan)


def test_line_endings_a_bom_and_comments_change_nothing(tmp_path):
    def generated(data):
        (write_family(tmp_path, "") / "spec.py").write_bytes(data)
        return Project(tmp_path / "specs", tmp_path / "generated").emit()

    plain = generated(SPEC_WITHOUT_VARIANTS.encode())
    assert (
        generated(replaced(SPEC_WITHOUT_VARIANTS, "# a slot", "# 越界").replace("\n", "\r\n").encode("utf-8-sig"))
        == plain
    )


def test_a_docstring_cannot_become_code(tmp_path):
    write_family(
        tmp_path, replaced(SPEC_WITHOUT_VARIANTS, '"""The softmax\'s correction term."""', repr('"""; boom() \\'))
    )
    text = Project(tmp_path / "specs", tmp_path / "generated").emit()["sparse_attention/cuda.py"]
    assert "boom" in text and "boom" not in str(
        [c.co_names for c in compile(text, "", "exec").co_consts if hasattr(c, "co_names")]
    )


def test_the_generator_names_no_operator():
    files = [
        path
        for folder in ("codegen", "templates")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".j2")
    ]
    assert len(files) > 30 and not [
        path
        for path in files
        if re.search(
            "attention|topk|attnres|residual|mhc|sinkhorn|lightning|indexer|mla\\b|delta|kda|gdn",
            path.read_text(),
            re.I,
        )
    ]
