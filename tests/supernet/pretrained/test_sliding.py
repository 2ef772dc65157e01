import pytest
import torch

from parsearch.search_spaces.architecture import parse_blocks
from parsearch.supernet.pretrained.network import PretrainedNetwork, PretrainedStream
from parsearch.supernet.pretrained.sliding import sliding_attention
from parsearch.supernet.pretrained.supernet import PretrainedSupernet
from parsearch.supernet.pretrained.windowed import build_windowed, sink_logits

from ...tiny_models import WORDS, tiny, without_windows

BLOCKS = parse_blocks("w[size=5]fsfw[size=5]fw[size=5]f")
TOKENS = torch.randint(5, len(WORDS), (2, 30), generator=torch.Generator().manual_seed(0))


def naive(query, key, value, scale, window, sinks, first_tokens):
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    rows, columns = torch.arange(query.shape[2])[:, None], torch.arange(query.shape[2])
    allowed = (columns <= rows) & ((rows - columns < window) | (columns < first_tokens))
    weights = (scale * query @ key.mT).exp() * allowed
    sink = 0 if sinks is None else sinks.exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + sink) @ value


@pytest.mark.parametrize(("length", "window"), [(1, 4), (9, 1), (300, 7), (600, 280)])
@pytest.mark.parametrize(("has_sinks", "first_tokens"), [(False, 0), (True, 0), (False, 4)])
def test_the_kernel_and_its_gradients_agree_with_the_formula(
    length, window, has_sinks, first_tokens
):
    torch.manual_seed(length)
    inputs = [torch.randn(2, heads, length, 6).double().requires_grad_() for heads in (4, 2, 2)]
    sinks = torch.randn(4).double().requires_grad_() if has_sinks else None
    results = []
    for attend in sliding_attention, naive:
        output = attend(*inputs, 0.3, window, sinks, first_tokens)
        wanted = [*inputs, sinks] if has_sinks else inputs
        results.append([output, *torch.autograd.grad(output.square().sum(), wanted)])
    torch.testing.assert_close(*results)


def test_what_the_backward_pass_keeps_grows_linearly():
    def kept(length):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        inputs = [torch.randn(1, 2, length, 8, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            sliding_attention(*inputs, 1.0, 32, torch.zeros(2))
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    assert kept(4096) < 4.4 * kept(1024)


@pytest.mark.parametrize("kind", ["llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3"])
@torch.no_grad()
def test_transformers_computes_the_same_with_and_without_its_cache(kind):
    original = PretrainedNetwork(without_windows(kind))
    windowed = build_windowed(original, BLOCKS, [TOKENS])
    assert list(windowed.architecture) == BLOCKS
    ours = windowed(TOKENS)
    torch.testing.assert_close(
        ours, windowed.library_output(TOKENS).log_softmax(-1), atol=1e-4, rtol=0
    )
    stream = PretrainedStream(windowed)
    decoded = [stream.next_token(token) for token in TOKENS.split(1, 1)]
    torch.testing.assert_close(ours, torch.stack(decoded, 1), atol=1e-4, rtol=0)
    assert (ours - original(TOKENS))[:, 5:].abs().max() > 0.1


LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ("llama", "mistral", "qwen3")),
        ("llama", {"rope_parameters": LLAMA_3, "mlp_bias": True, "head_dim": 12}),
    ],
)
@torch.no_grad()
def test_within_the_window_and_without_sinks_it_is_the_original(kind, settings):
    original = PretrainedNetwork(without_windows(kind, **settings))
    windowed = build_windowed(original, BLOCKS)
    for name, weight in windowed.model.named_parameters():
        if name.endswith("sinks"):
            weight.fill_(-1e4)
    short = TOKENS[:, :5]
    torch.testing.assert_close(windowed.library_output(short), original.library_output(short))


@torch.no_grad()
def test_a_sink_takes_the_share_of_the_first_tokens_in_heads_that_park_there():
    model = without_windows("llama", attention_bias=True)
    attention = model.model.layers[0].self_attn
    # In its slowest channel, the first head's queries all match the key of the token 4.
    model.model.embed_tokens.weight[:, 0] = 3 * (torch.arange(len(WORDS)) == 4)
    attention.k_proj.weight[3] = 3 * (torch.arange(16) == 0)
    attention.q_proj.weight[[3, 11]] = 0
    attention.q_proj.bias[[3, 11]] = torch.tensor([1.5, -1.5])
    tokens = torch.cat([torch.full((2, 1), 4), TOKENS], 1)
    original = PretrainedNetwork(model)
    logits = sink_logits(original, [tokens], 5)[0]
    assert logits[1] == -1e4

    model.set_attn_implementation("eager")
    wanted = model(tokens, output_attentions=True).attentions[0][:, 0, 9:, :4].sum(-1).mean()
    windowed = build_windowed(original, BLOCKS, [tokens]).model
    # With values of 1, a head's output is the share that its sink leaves.
    attention = windowed.model.layers[0].self_attn
    attention.v_proj.register_forward_hook(lambda module, args, values: torch.ones_like(values))
    left = []
    attention.o_proj.register_forward_pre_hook(lambda module, args: left.append(args[0]))
    windowed(tokens)
    assert 0.5 < wanted < 0.99
    torch.testing.assert_close(1 - left[0][:, 9:, 0].mean(), wanted, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_path_of_the_supernet_keeps_the_first_tokens():
    model = without_windows("llama")
    supernet = PretrainedSupernet(model, windows=[3])
    hidden = supernet.hidden(TOKENS, route=supernet.single(supernet.sliding_path([], 3)))
    rows, columns = torch.arange(30)[:, None], torch.arange(30)
    allowed = (columns <= rows) & ((rows - columns < 3) | (columns < 4))
    expected = model(TOKENS, attention_mask=allowed.expand(2, 1, -1, -1)).logits
    torch.testing.assert_close(supernet.head.logits(hidden), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3"])
@torch.no_grad()
def test_a_model_with_its_own_windows_gets_more_as_its_class_computes_them(kind):
    supernet = PretrainedSupernet(tiny(kind), windows=[3])
    assert (str(supernet.architecture), supernet.full_layers) == ("(sfw[size=4]f)x2", [0, 2])
    expected = supernet.library_output(TOKENS).log_softmax(-1)
    torch.testing.assert_close(supernet(TOKENS), expected, atol=1e-4, rtol=0)

    path = supernet.sliding_path([2], 3)
    route = supernet.single(path)
    route[0].blocks[0].first_tokens = 0
    windowed = build_windowed(supernet, supernet.architecture_of(path).blocks)
    ours = supernet.head.logits(supernet.hidden(TOKENS, route=route))
    torch.testing.assert_close(ours, windowed.library_output(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "smollm3"])
@torch.no_grad()
def test_skipped_positions_are_those_that_transformers_takes(kind):
    network = PretrainedNetwork(tiny(kind), slides=True)
    positions = torch.cat([torch.arange(12), torch.arange(22, 40)])
    hidden = network.hidden(TOKENS, route=network.route_at(positions))
    given = {"position_ids": positions[None], "attention_mask": torch.ones_like(TOKENS)}
    expected = network.model(TOKENS, **given).logits
    torch.testing.assert_close(network.head.logits(hidden), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(network.library_output(TOKENS), expected, atol=1e-2)
