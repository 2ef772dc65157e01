import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from parsearch.search_spaces import Architecture, Arrangement, InputError, Span, parse_blocks
from parsearch.search_spaces.plugins import all_kinds
from parsearch.supernet import Memory, Model, ModelConfig, Supernet, admin
from parsearch.supernet.beam import BeamSearch
from parsearch.supernet.route import run_route, run_slot

START, END, SIZE = 0, 1, 7
SOURCES = [[2, 3, 4, 5, END], [6, END], [3, 3, 2, END]]
STRINGS = [
    ("(sf)x2|(sxf)x2", {}),
    ("(r[mean]f)x2|(r[mean]x[residual,mean]f)x2", {"norm": "post", "admin": True}),
    ("cs|cxw[size=2]xf", {"qk_norm": True, "kv_heads": 1, "norm_type": "rms", "bias": False}),
    ("i|sx", {"positions": "sinusoidal"}),
]


def build(string, seed=0, **settings):
    torch.manual_seed(seed)
    config = ModelConfig(d_model=8, n_heads=2, d_inner=12, encoder_decoder=True, **settings)
    model = Model(string, config, SIZE).double().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return model


def padded(rows):
    tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, END)
    return tokens, torch.arange(tokens.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]


@torch.no_grad()
def following(model, source, written):
    """Without a cache, a batch or padding."""
    memory = Memory(source=model.encode(torch.tensor([source]), None))
    return model(torch.tensor([[START, *written]]), memory)[0]


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("sfsf | sxf sxf", "sfsf|(sxf)x2"),
        ("|x", "i|x"),
        ("sxf", "i|sxf"),
        ("sx2|xx6", "ss|(x)x6"),
        ("sif|", "sf|i"),
        ("s|x[residual]x 2", "s|(x[residual=true])x2"),
    ],
)
def test_one_string_names_both_stacks(text, canonical):
    assert Architecture(text) == Architecture(canonical)
    assert Architecture(str(Architecture(text))) == Architecture(text)


@given(st.text("sfri", max_size=12), st.text("sxfi", min_size=1, max_size=12))
def test_a_translators_string_survives_printing(encoder, decoder):
    again = Architecture(str(Architecture(f"{encoder}|{decoder}")))
    expected = [(c, True) for c in encoder if c != "i"] + [(c, False) for c in decoder if c != "i"]
    assert [(spec.letter, spec.encodes) for spec in again] == expected


@pytest.mark.parametrize("text", ["s|x|f", "(s|x)x2", "|", "s|x[mean]", "(s)x1000|(x)x25"])
def test_bad_strings_are_refused(text):
    with pytest.raises(InputError):
        Architecture(text)


def test_blocks_must_suit_their_stack():
    with pytest.raises(InputError, match="belongs to the decoder"):
        build("x|sx")
    with pytest.raises(InputError, match="--task translate"):
        Model("s|sf", ModelConfig(), SIZE)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm", ["pre", "post"])
def test_the_plain_model_equals_pytorchs_transformer(norm):
    ours = build("(sf)x2|(sxf)x2", norm=norm, positions="sinusoidal")
    theirs = nn.Transformer(8, 2, 2, 2, 12, 0.0, batch_first=True, norm_first=norm == "pre")
    theirs.encoder.norm, theirs.decoder.norm = ours.source_norm, ours.final_norm
    blocks = iter(ours.blocks)
    for layer in *theirs.encoder.layers, *theirs.decoder.layers:
        own = [next(blocks) for _ in range(3 if hasattr(layer, "norm3") else 2)]
        for number, block in enumerate(own, 1):
            setattr(layer, f"norm{number}", block.norm)
        layer.linear1, layer.linear2 = own[-1].expand, own[-1].contract
        for name, block in zip(["self_attn", "multihead_attn"], own[:-1], strict=False):
            parts = [block.qkv] if name == "self_attn" else [block.query, block.kv]
            attention = getattr(layer, name)
            attention.in_proj_weight = nn.Parameter(torch.cat([part.weight for part in parts]))
            attention.in_proj_bias = nn.Parameter(torch.cat([part.bias for part in parts]))
            attention.out_proj = block.out

    def embed(tokens):
        table = [
            [(math.cos if k % 2 else math.sin)(place / 10000 ** (k // 2 / 4)) for k in range(8)]
            for place in range(tokens.shape[1])
        ]
        return ours.embedding.tables[0][tokens] * 8**0.5 + torch.tensor(table, dtype=torch.double)

    (source, real), target = padded(SOURCES), torch.randint(SIZE, (3, 6))
    causal = nn.Transformer.generate_square_subsequent_mask(6, dtype=torch.double)
    masks = {"src_key_padding_mask": ~real, "memory_key_padding_mask": ~real}
    expected = theirs(embed(source), embed(target), tgt_mask=causal, **masks)
    found = ours.hidden(target, Memory(source=ours.encode(source, real)))
    torch.testing.assert_close(found, expected)


def test_realformers_three_chains_are_apart_and_take_the_running_mean():
    model = build("r[mean]r[mean]|(r[mean]x[residual,mean])x2", norm="post", positions="sinusoidal")
    chains = {"encoder": [], "decoder": [], "cross": []}

    def attend(block, x, other, chain):
        if chain == "cross":
            query, (key, value) = block.query(x), block.kv(other).chunk(2, -1)
        else:
            query, key, value = block.qkv(x).chunk(3, -1)
        query, key, value = (part.view(-1, 2, 4).transpose(0, 1) for part in (query, key, value))
        chains[chain].append(query @ key.mT / 2)
        scores = sum(chains[chain]) / len(chains[chain])
        if chain == "decoder":
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        return block.norm(x + block.out((scores.softmax(-1) @ value).transpose(0, 1).flatten(1)))

    source, target = torch.tensor([SOURCES[0]]), torch.tensor([[START, 4, 2]])
    states, x = (model._input(model.embedding(tokens), 0)[0] for tokens in (source, target))
    for block in model.blocks[:2]:
        states = attend(block, states, None, "encoder")
    for block, chain in zip(model.blocks[2:], ["decoder", "cross"] * 2, strict=True):
        x = attend(block, x, states, chain)
    torch.testing.assert_close(
        model.hidden(target, Memory(source=model.encode(source, None)))[0], x
    )


@pytest.mark.parametrize(("string", "settings"), STRINGS)
@torch.no_grad()
def test_padding_and_the_cache_change_nothing(string, settings):
    model, target = build(string, **settings), [4, 2, 6, 3, 3]
    memory = Memory(Span(8), cached=True, source=model.encode(*padded(SOURCES)))
    steps = [model(torch.full((3, 1), token), memory) for token in [START, *target]]
    expected = torch.stack([following(model, source, target) for source in SOURCES])
    torch.testing.assert_close(torch.cat(steps, 1), expected)


def naive_beam_search(model, source, beams, limit, penalty):
    live, ended = [(0.0, [])], []
    for length in range(1, limit + 2):
        allowed = [END] if length > limit else range(1, SIZE)
        steps = [(score, text, following(model, source, text)[-1]) for score, text in live]
        ranked = [(s + float(odds[k]), [*text, k]) for s, text, odds in steps for k in allowed]
        ranked.sort(reverse=True)
        ended += [(s / length**penalty, text[:-1]) for s, text in ranked[:beams] if text[-1] == END]
        live = [(score, text) for score, text in ranked if text[-1] != END][:beams]
        if len(ended) >= beams:
            break
    return max(ended)


@pytest.mark.parametrize(("string", "settings"), STRINGS)
@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (3, 1.0), (2, 2.0)])
def test_beam_search_equals_one_without_a_cache_or_a_batch(string, settings, beams, penalty):
    model, limits = build(string, seed=beams, **settings), [7, 2, 5]
    found = BeamSearch(START, END, beams, penalty).translate(model, *padded(SOURCES), limits)
    for ours, source, limit in zip(found, SOURCES, limits, strict=True):
        score, text = naive_beam_search(model, source, beams, limit, penalty)
        assert (ours.tokens, ours.score) == (text, pytest.approx(score))


@pytest.mark.parametrize("letter", sorted(all_kinds()))
def test_any_block_in_the_decoder_is_searched_rightly_or_refused(letter):
    try:
        model = build(f"s|{letter}x")
    except InputError as error:
        assert "causal" in str(error) or "cannot reorder" in str(error)
        return
    found = BeamSearch(START, END, 2, 2.0).translate(model, *padded(SOURCES), [6] * 3)
    expected = [naive_beam_search(model, source, 2, 6, 2.0) for source in SOURCES]
    assert [(pytest.approx(score), text) for score, text in expected] == found


def test_a_wide_beam_finds_the_best_of_all_translations():
    model, source = build("sf|sxf"), SOURCES[0]

    def score(text):
        odds = following(model, source, text)
        return float(odds[range(len(odds)), [*text, END]].mean())

    every = [list(t) for n in range(4) for t in itertools.product(range(2, SIZE), repeat=n)]
    [found] = BeamSearch(START, END, 200).translate(model, torch.tensor([source]), None, [3])
    assert found.tokens == max(every, key=score)


def test_a_timed_translation_runs_to_its_limit():
    model, lengths = build("sf|sxf"), []
    model.head.bias.data[END] = 50

    def count(route, x, *rest):
        lengths.append(x.shape[1])
        return run_route(route, x, *rest, run=run_slot)

    with model.routed_by(count):
        BeamSearch(START, END, 2, stops=False).translate(
            model, torch.tensor(SOURCES[:1]), None, [4]
        )
    assert lengths == [5, 1, 1, 1, 1, 1]


def test_admin_starts_again_in_the_decoder():
    model = build("sfs|sxf", norm="post", admin=True)
    target = torch.tensor([[START, 2, 3]] * 3)
    admin.profile(model, lambda: model(target, Memory(source=model.encode(*padded(SOURCES)))))
    assert [bool((block.shortcut == 1).all()) for block in model.blocks] == [True, False, False] * 2


def test_a_path_of_the_supernet_equals_its_model_and_the_stacks_share_no_weights():
    config = ModelConfig(d_model=8, n_heads=2, encoder_decoder=True)
    supernet = Supernet(parse_blocks("sf|sxfi"), 6, config, SIZE).eval()
    assert supernet.grid[0][0].qkv is not supernet.grid[0][2].qkv
    path, target = [0, 1, 5, 2, 3, 4], torch.tensor([[START, 2, 3]] * 3)
    model, route = supernet.extract(path), supernet.single(path)
    assert str(model.architecture) == "sf|sxf"
    torch.testing.assert_close(
        supernet(target, Memory(source=supernet.encode(*padded(SOURCES), route)), route),
        model(target, Memory(source=model.encode(*padded(SOURCES)))),
    )


def test_the_auxiliary_losses_of_both_stacks_add_up():
    model = build("m|xm").train()
    source = model.encode(*padded(SOURCES))
    model(torch.tensor([[START, 2]] * 3), Memory(source=source))
    both, own = model.take_penalty(), source.penalty
    source.penalty = None
    model(torch.tensor([[START, 2]] * 3), Memory(source=source))
    torch.testing.assert_close(both, own + model.take_penalty())


def test_one_call_runs_both_stacks_and_returns_the_loss():
    model, target = build("sf|sxf"), torch.tensor([[START, 2, 3]] * 3)
    source, real = padded(SOURCES)
    torch.testing.assert_close(
        model(target, arrangement=Arrangement(real), targets=target, source=source),
        model.loss(target, target, Memory(source=model.encode(source, real))),
    )
