import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import layer_norm
from torch.utils.flop_counter import FlopCounterMode

from parsearch.evaluate.config import Lengths
from parsearch.evaluate.measure.memory import measure_size
from parsearch.search_spaces import Architecture, Span
from parsearch.supernet import Memory, Model, ModelConfig
from parsearch.supernet.route import scores_wanted

norms = pytest.mark.parametrize("norm", ["pre", "post"])
positions = pytest.mark.parametrize("positions", ["rotary", "relative"])


def build(architecture, vocabulary=23, **settings):
    torch.manual_seed(0)
    return Model(architecture, ModelConfig(**{"d_model": 16} | settings), vocabulary).eval()


def text(length, vocabulary=23):
    return torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(1))


def in_segments(model, tokens, sizes, memory):
    return torch.cat([model(part, memory) for part in tokens.split(sizes, 1)], 1)


def naive_rotary(x):
    """(n, width), one plane and one position at a time."""
    rotated = torch.empty_like(x)
    for t in range(x.shape[0]):
        for k in range(0, x.shape[1], 2):
            angle = t * 10000 ** (-k / x.shape[1])
            rotated[t, k] = x[t, k] * math.cos(angle) - x[t, k + 1] * math.sin(angle)
            rotated[t, k + 1] = x[t, k] * math.sin(angle) + x[t, k + 1] * math.cos(angle)
    return rotated


def naive_post_norm(model, tokens):
    """RealFormer's formulas for one sequence, head by head."""
    x, n = model.embedding.tables[0][tokens] * 4, len(tokens)
    future = torch.ones(n, n).triu(1).bool()
    previous, depth = [0, 0], 0
    for spec, block in zip(model.architecture, model.blocks, strict=True):
        if spec.letter == "f":
            inner = (x @ block.expand.weight.T + block.expand.bias).clamp(min=0)
            change = inner @ block.contract.weight.T + block.contract.bias
        else:
            if spec.letter == "s":
                previous, depth = [0, 0], 0
            depth += 1
            parts, heads = (x @ block.qkv.weight.T).split(8, 1), []
            for h in range(2):
                own = naive_rotary(parts[h]) @ naive_rotary(parts[2 + h]).T / math.sqrt(8)
                previous[h] = previous[h] + own
                used = previous[h] / depth if spec.options else previous[h]
                heads.append(used.masked_fill(future, -math.inf).softmax(1) @ parts[4 + h])
            change = torch.cat(heads, 1) @ block.out.weight.T
        x = layer_norm(x + change, [16], block.norm.weight, block.norm.bias)
    return (x @ model.embedding.tables[0].T + model.head.bias).log_softmax(1)


@torch.no_grad()
@pytest.mark.parametrize("architecture", ["(rf)x3", "(r[mean]f)x3", "sfsf", "srsffr[mean]s"])
def test_equals_the_naive_formula(architecture):
    model, tokens = build(architecture, norm="post"), text(7)
    torch.testing.assert_close(model(tokens)[1], naive_post_norm(model, tokens[1]))


@norms
@positions
def test_later_tokens_never_change_earlier_outputs(norm, positions):
    model, tokens = build("sfrfr[mean]s", norm=norm, positions=positions), text(12)
    changed = tokens.clone()
    changed[:, 8:] = (changed[:, 8:] + 1) % 23
    before, after = (in_segments(model, t, 6, Memory(Span(4))) for t in (tokens, changed))
    assert torch.equal(before[:, :8], after[:, :8])
    assert not torch.allclose(before[:, 8], after[:, 8])


@norms
@positions
@pytest.mark.parametrize("cached", [False, True])
@torch.no_grad()
def test_segments_equal_one_long_pass(norm, positions, cached):
    model, tokens = build("sfsrf", norm=norm, positions=positions), text(15)
    segments = in_segments(model, tokens, [3, 5, 1, 6], Memory(Span(9), cached))
    torch.testing.assert_close(segments, model(tokens))


@positions
@pytest.mark.parametrize("span", [Span(5), Span(5, clamp=3), Span(2, same_length=True)])
@torch.no_grad()
def test_the_cache_equals_recomputing_the_memory(positions, span):
    model, tokens, sizes = build("sfsr", positions=positions), text(60), [1, 1, 7, *[3] * 14, 9]
    torch.testing.assert_close(
        in_segments(model, tokens, sizes, Memory(span, cached=True)),
        in_segments(model, tokens, sizes, Memory(span)),
    )


@torch.no_grad()
def test_rotary_positions_stay_exact_far_into_a_stream():
    model, tokens, memory = build("sf"), text(12), Memory(Span(4), cached=True)
    near = in_segments(model, tokens, 4, memory)[:, 8:]
    memory.seen += 10**8
    torch.testing.assert_close(in_segments(model, tokens, 4, memory)[:, 8:], near)


def test_scores_are_built_only_where_they_are_read():
    wanted = scores_wanted(build("ssfrrsf").default_route())
    assert wanted == [False, True, True, True, False, False, False]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cutoffs": [20000]},
        {"cutoffs": [5, 20, 20000]},
        {"cutoffs": [5, 20, 49], "div_val": 2},
        {"cutoffs": [5, 20], "div_val": 2, "tie_embeddings": False, "tie_projections": False},
        {"cutoffs": [5, 20], "d_embed": 6},
        {"d_embed": 6, "tie_embeddings": False},
    ],
)
def test_probabilities_sum_to_one_and_agree_with_the_loss(settings):
    model, tokens = build("sf", 50, **settings), torch.arange(50).view(2, 25)
    log_probabilities, loss = model(tokens), model.loss(tokens, tokens.flip(1))
    torch.testing.assert_close(log_probabilities.exp().sum(-1), torch.ones(2, 25))
    torch.testing.assert_close(
        loss, -log_probabilities.gather(2, tokens.flip(1)[..., None])[..., 0]
    )
    loss.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("setting", ["dropout", "attention_dropout"])
@pytest.mark.parametrize("architecture", ["s", "rr"])
def test_dropout_acts_in_training_alone(setting, architecture):
    model, tokens = build(architecture, **{setting: 0.5}), text(6)
    assert torch.equal(model(tokens), build(architecture)(tokens))
    assert not torch.allclose(model(tokens), model.train()(tokens))


@positions
@torch.no_grad()
def test_counted_flops_match_pytorchs_counter(positions):
    model, memory = build("sfrf[inner=8]", positions=positions, cutoffs=[9]), Memory(Span(96), True)
    in_segments(model, text(96), 4, memory)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(text(4), memory)
    lengths = Lengths(batch_size=2, segment=4, memory=96)
    size = measure_size(Architecture("sfrf[inner=8]"), model.config, 23, lengths)
    assert 8 * size.flops == pytest.approx(counter.get_total_flops(), rel=0.005)
    assert size.cache_bytes == 2 * 2 * 2 * 100 * 16 * 4  # blocks, keys and values, batch, rows


def test_one_call_returns_the_loss_of_any_criterion():
    model, tokens, outputs = build("sf"), text(6), []
    model.register_forward_hook(lambda _, given, output: outputs.append(output))
    losses = model.loss(tokens, tokens.flip(1))
    assert len(outputs) == 1 and outputs[0] is losses

    def of_last_token(network, hidden, targets):
        return network.token_loss(hidden[:, -1], targets)

    last = model(tokens, targets=tokens[:, 0], criterion=of_last_token)
    torch.testing.assert_close(last, losses[:, -1])
