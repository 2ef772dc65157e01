"""Every built-in block against a formula over the whole score matrix, and the shared checks."""

import math
from contextlib import suppress

import pytest
import torch
from torch.nn.functional import linear, pad, rms_norm, silu, softplus

from parsearch.evaluate.measure.block_checks import check_block
from parsearch.search_spaces import BLOCKS, Arrangement, InputError, Span, kernels
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.supernet import Memory, Model, ModelConfig

VARIANTS = parse_blocks(
    """s r r[mean] f f[inner=5] i w w[size=3,dilation=2] w[size=40] w[size=4,globals=3]
    t t[stride=5,pattern=fixed,summary=2] e[radius=4,globals=3] e[residual]
    l l[rank=16,sharing=keyvalue] l[rank=5,sharing=layerwise]
    y y[factorized,mixed] y[form=random] y[form=random,factorized,rank=3]
    y[form=fixed,mixed] a[limit=40,ramp=5] p h h[chunk=3,rounds=3,buckets=6] m b k
    k[form=sasp,values] k[form=shaped] k[form=skipinit] c c[kernel=2] d d[heads=4,key_heads=1]"""
)


def heads(block, x):
    """(n, parts * H * w) to parts of (H, n, w)."""
    return x.view(len(x), -1, block.shape.n_heads, block.shape.head_width).permute(1, 2, 0, 3)


def rope(x):
    width = x.shape[-1]
    angles = torch.arange(x.shape[1])[:, None] * 1e4 ** (
        -torch.arange(0, width, 2).double() / width
    )
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def dots(query, key):
    return rope(query) @ rope(key).mT / math.sqrt(query.shape[-1])


def places(x):
    return torch.arange(len(x))[:, None], torch.arange(len(x))


def visible(block, x):
    i, j = places(x)
    return (j <= i) | block.shape.encoder


def softmax(scores, allowed):
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1)


def merged(block, outputs):
    return block.out(torch.cat(list(outputs), -1))


def patterned(rule):
    def formula(block, x):
        query, key, value = heads(block, block.qkv(x))
        allowed = visible(block, x) & rule(block.options, *places(x))
        return merged(block, softmax(dots(query, key), allowed) @ value)

    return formula


def window(block, x):
    def rule(o, i, j):
        return ((i - j) % o.dilation == 0) & ((i - j).abs() <= o.size * o.dilation) | (
            j < o.globals
        )

    y, count = patterned(rule)(block, x), block.options.globals
    if count:
        query, key, value = heads(block, block.qkv(x) + block.global_change(x))
        y = torch.cat([merged(block, dots(query, key).softmax(-1) @ value)[:count], y[count:]])
    return y


def sparse_rule(o, i, j):
    if o.pattern == "strided":
        return ((i - j).abs() < o.stride) | ((i - j) % o.stride == 0)
    return (i // o.stride == j // o.stride) | (j % o.stride >= o.stride - o.summary)


def global_local(block, x, state=None, earlier=0):
    """Also returns the global tokens and the scores."""
    radius, count, n = block.options.radius, block.options.globals, len(x)
    state = block.seeds + (0 if state is None else state)
    query, key, value = heads(block, block.qkv(torch.cat([x, block.norm(state)])))
    none = len(block.labels[0])
    labels, allowed = torch.full((n + count, n + count), none), torch.ones(n + count, n + count) > 0
    i, j = places(x)
    labels[:n, :n], allowed[:n, :n] = (i - j + radius).clamp(0, 2 * radius), (i - j).abs() <= radius
    owners = n + j // radius % count
    labels[j, owners], labels[owners, j] = none - 2, none - 1
    vectors = torch.nn.functional.pad(block.labels, (0, 0, 0, 1))[:, labels]
    bias = torch.nn.functional.pad(block.label_bias.view(2, -1), (0, 1))[:, labels]
    scores = (query[:, :, None] * (key[:, None] + vectors)).sum(-1) + bias
    scores = scores / math.sqrt(key.shape[-1])
    y = merged(block, softmax(scores + earlier, allowed) @ value)
    return y[:n], state + y[n:], scores


def linformer(block, x):
    query, key, value = heads(block, block.qkv(x))
    first, last = block.compress[[0, -1], :, : len(x)] / math.sqrt(block.shape.max_length)
    scores = rope(query) @ (first @ rope(key)).mT / math.sqrt(key.shape[-1])
    return merged(block, scores.softmax(-1) @ (last @ value))


def synthesizer(block, x):
    o, n, (*dotted, value) = block.options, len(x), heads(block, block.qkv(x))
    table = block.table.detach() if o.form == "fixed" else block.table
    if o.form == "dense":
        logits, side, j = heads(block, block.hidden(x).relu())[0] @ table, 9, torch.arange(n)
        logits = logits[..., j // side] * logits[..., side + j % side] if o.factorized else logits
    else:
        logits = table[0] @ table[1].mT if o.factorized else table
    logits = logits[:, :n, :n]
    if o.mixed:
        logits = torch.lerp(dots(*dotted), logits, block.blend.sigmoid())
    return merged(block, softmax(logits, visible(block, x)) @ value)


def adaptive_span(block, x):
    (query, key, value), (i, j), o = heads(block, block.qkv(x)), places(x), block.options
    ramp = (o.ramp + o.limit * block.share[:, None, None] - (i - j).abs()) / o.ramp
    weights = softmax(dots(query, key), visible(block, x)) * ramp.where(ramp > 0, 0).clamp(max=1)
    return merged(block, weights / weights.sum(-1, keepdim=True) @ value)


def entmax(block, x):
    """Newton's method for the threshold, with autograd through its steps."""
    query, key, value = heads(block, block.qkv(x))
    alpha = 1 + block.sparsity.sigmoid()[:, None, None]
    y = (alpha - 1) * dots(query, key).masked_fill(~visible(block, x), -1e3)
    threshold = y.amax(-1, keepdim=True) - 1
    for _ in range(25):
        above = (y - threshold).clamp(min=1e-30)
        weights = above ** (1 / (alpha - 1))
        slope = (weights / above / (alpha - 1)).sum(-1, keepdim=True)
        threshold = threshold + (weights.sum(-1, keepdim=True) - 1) / slope
    return merged(block, weights @ value)


def hashed(block, x):
    (shared, value), (i, j) = heads(block, block.qkv(x)), places(x)
    query = rope(shared)
    scores = query @ rms_norm(query, query.shape[-1:], eps=0).mT / math.sqrt(query.shape[-1])
    rounds = []
    for rotation in block.rotations.unbind(1):
        buckets = torch.cat([query @ rotation, -query @ rotation], -1).argmax(-1)
        same = buckets[:, :, None] == buckets[:, None]
        rank = (same & (j < i)).sum(-1)
        near = (rank[:, :, None] - rank[:, None]).abs() <= block.options.chunk
        allowed = same & near & visible(block, x)
        rounds.append(scores.masked_fill(i == j, -1e4).masked_fill(~allowed, -torch.inf))
    # To weigh the rounds by their sums is to take one softmax over them all.
    return merged(block, torch.cat(rounds, -1).softmax(-1) @ value.repeat(1, len(rounds), 1))


def experts(block, x):
    gates = block.router(x).softmax(-1)
    gates = gates * (gates >= gates.sort(-1).values[:, -2:-1])
    gates = gates / gates.sum(-1, keepdim=True)
    return sum(gates[:, k, None] * expert(x) for k, expert in enumerate(block.experts))


def bistable(block, x):
    def run(rows):
        states = [torch.zeros_like(x[0])]
        for row in rows:
            h = states[-1]
            a, c = (block.gates(row) + h @ block.feedback).chunk(2)
            a, c = 1 + a.tanh(), c.sigmoid()
            states.append(c * h + (1 - c) * (block.drive(row) + a * h).tanh())
        return torch.stack(states[1:])

    return both_ways(block, run, x)


def both_ways(block, run, x):
    return block.out(torch.cat([run(x), run(x.flip(0)).flip(0)][: 1 + block.shape.encoder], -1))


def convolved(block, x):
    taps = block.convolution.taps
    return (pad(x, (0, 0, len(taps) - 1, 0)).unfold(0, len(taps), 1) * taps.T).sum(-1)


def short_convolution(block, x):
    def run(rows):
        b, c, u = block.expand(rows).chunk(3, -1)
        return c * convolved(block, b * u)

    return both_ways(block, run, x)


def delta_net(block, x):
    def run(rows):
        mixed = silu(convolved(block, block.qkv(rows))).view(len(x), -1, 4)
        query, key, value = mixed.split([block.key_heads, block.key_heads, block.heads], 1)
        query, key = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (query, key))
        b, a = block.rates(rows)[..., None, None].chunk(2, 1)
        decays = (-block.log_rate.exp() * softplus(a.flatten(1) + block.step_bias)).exp()
        serving = torch.arange(block.heads) * block.key_heads // block.heads
        state, outputs = x.new_zeros(block.heads, 4, 4), []
        for t, (q, k) in enumerate(
            zip(query[:, serving, None], key[:, serving, None], strict=True)
        ):
            state = decays[t, :, None, None] * state
            state = state + b[t].sigmoid() * k.mT @ (value[t, :, None] - k @ state)
            outputs.append(rms_norm(q / 2 @ state, [4], block.head_norm.weight, 1e-5).flatten())
        return torch.stack(outputs) * silu(block.gate(rows))

    return both_ways(block, run, x)


def feed_forward(block, x):
    return block.contract(block.expand(x).relu())


def skipless(block, x):
    normed, form, allowed = block.norm(x), block.options.form, visible(block, x)
    query, key, *value = heads(block, block.qkv(normed))
    own = normed
    if block.options.values:
        a, b = block.value_gains
        own = linear(normed, a * torch.eye(8) + b * block.value_change)
    matrix = block.own[:, None, None] * torch.eye(len(x))
    matrix = matrix + block.attended[:, None, None] * softmax(dots(query, key), allowed)
    if form != "skipinit":
        matrix = matrix - block.centred[:, None, None] * allowed / allowed.sum(1, keepdim=True)
    y = block.gain * merged(block, matrix @ (value or heads(block, own))[0])
    if form == "sas":
        return block.skip_gain * y + block.forward_gain * feed_forward(block, block.second_norm(y))
    return y + block.forward_gain * feed_forward(block, normed) if form == "sasp" else y


BRANCHES = dict.fromkeys("sr", patterned(lambda o, i, j: j >= 0)) | {
    "f": feed_forward,
    "w": window,
    "t": patterned(sparse_rule),
    "e": lambda block, x: global_local(block, x)[0],
    "l": linformer,
    "y": synthesizer,
    "a": adaptive_span,
    "p": entmax,
    "h": hashed,
    "m": experts,
    "b": bistable,
    "c": short_convolution,
    "d": delta_net,
}


def naive(block, x):
    if block.letter in "ik":
        return skipless(block, x) if block.letter == "k" else x
    return x + BRANCHES[block.letter](block, block.norm(x))


def test_every_built_in_block_is_covered():
    ours = {letter for letter, block in BLOCKS.items() if block.__module__.startswith("parsearch")}
    ours -= {*"gx"}  # They need more than one row of tokens, and their tasks' tests have formulas.
    assert ours == {spec.letter for spec in VARIANTS}


@pytest.mark.parametrize("spec", VARIANTS, ids=str)
def test_the_shared_checks(spec):
    outcomes = list(check_block(spec, naive))
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []
    decodes = spec.letter not in "el" and "globals" not in str(spec)
    replays = spec.letter not in "amy" and "fixed" not in str(spec)
    passed = sum(outcome.status == "passed" for outcome in outcomes)
    assert passed == 5 + replays + (8 + replays) * decodes


@pytest.mark.parametrize("spec", parse_blocks("r[kv_heads=1]w[globals=1]fm"), ids=str)
def test_the_shared_checks_with_todays_conventions(spec):
    current = {"norm_type": "rms", "activation": "swiglu", "bias": False, "qk_norm": True}
    outcomes = list(check_block(spec, **current, kv_heads=1))
    assert {outcome.status for outcome in outcomes if outcome.check == "gradients"} == {"passed"}
    assert [outcome for outcome in outcomes if outcome.status == "failed"] == []


def test_etc_hands_on_its_global_tokens_and_scores():
    torch.manual_seed(0)
    config = ModelConfig(d_model=8, encoder=True, final_norm=False)
    model = Model("(e[radius=3,globals=2,residual]f)x2", config, 5).double()
    x, (first, between, second, last) = torch.randn(50, 8).double(), model.blocks
    y, state, scores = global_local(first, first.norm(x))
    y = naive(between, x + y)
    y = naive(last, y + global_local(second, second.norm(y), state, scores)[0])
    torch.testing.assert_close(model.transform(x[None])[0], y)


@pytest.mark.parametrize("spec", VARIANTS, ids=str)
@pytest.mark.parametrize("kind", ["encoder", "rotary", "relative"])
def test_no_row_of_a_fused_kernels_mask_is_without_a_key(spec, kind, monkeypatch):
    """On CUDA, such a row has a gradient of NaN."""
    encodes = kind == "encoder"
    own = {"encoder": True} if encodes else {"positions": kind}
    config = ModelConfig(d_model=16, max_length=150, **own)
    with suppress(InputError):
        spec.require_fit(config)
        fused = kernels.scaled_dot_product_attention

        def checked(query, key, value, mask, *given, **named):
            assert mask is None or (mask.amax(-1) > -1e3).all()
            return fused(query, key, value, mask, *given, **named)

        monkeypatch.setattr(kernels, "scaled_dot_product_attention", checked)
        model, tokens = Model(f"{spec}f", config, 11), torch.zeros(3, 150, dtype=torch.long)
        if encodes:
            real = torch.arange(150) < torch.tensor([[150], [41], [3]])
            assert model(tokens, arrangement=Arrangement(real)).isfinite().all()
        else:
            memory = Memory(Span(20))
            assert all(model(part, memory).isfinite().all() for part in tokens.split(75, 1))
