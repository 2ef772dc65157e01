"""With copied weights, the current decoder and its mixers against transformers' own."""

import pytest
import torch
import transformers
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from parsearch import nas
from parsearch.evaluate.config import Lengths
from parsearch.evaluate.measure.memory import measure_size
from parsearch.evaluate.streams import Stream
from parsearch.search_spaces import Architecture, Context, InputError, Span
from parsearch.supernet import Memory, Model, for_inference

TOKENS = torch.randint(30, (2, 75), generator=torch.Generator().manual_seed(0))


def model(architecture, **settings):
    """With noise on all weights: gains start at 1, which would hide a mix-up."""
    torch.manual_seed(0)
    settings = {"d_model": 32, "n_heads": 4} | settings
    built = Model(architecture, nas.load_config("modern", {"model": settings}).model, 30).eval()
    with torch.no_grad():
        for weight in built.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return built


def in_halves(rows):
    """transformers' RoPE pairs channel i with i + w / 2, and ours pairs neighbours."""
    return rows.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)


def llama_weights(ours):
    table = ours.embedding.tables[0]
    found = {"model.embed_tokens": table, "model.norm": ours.final_norm.weight}
    found["lm_head"] = next(iter(ours.head.tables), table)
    for k, (attention, forward) in enumerate(zip(ours.blocks[::2], ours.blocks[1::2], strict=True)):
        query, key, value = attention.qkv.weight.split([32, *[attention.kv_width] * 2])
        gate, up = forward.expand.weight.chunk(2)
        layer = {
            "input_layernorm": attention.norm.weight,
            "self_attn.q_proj": in_halves(query),
            "self_attn.k_proj": in_halves(key),
            "self_attn.v_proj": value,
            "self_attn.o_proj": attention.out.weight,
            "post_attention_layernorm": forward.norm.weight,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": forward.contract.weight,
        }
        if ours.config.qk_norm:
            layer["self_attn.q_norm"] = in_halves(attention.query_norm.weight)
            layer["self_attn.k_norm"] = in_halves(attention.key_norm.weight)
        found |= {f"model.layers.{k}.{name}": weight for name, weight in layer.items()}
    return {f"{name}.weight": weight for name, weight in found.items()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"qk_norm": False, "tie_embeddings": False}),
        ("llama", {"qk_norm": False, "kv_heads": 1, "rope_base": 50}),
        ("qwen3", {}),
        ("qwen3", {"kv_heads": 2, "rope_base": 1e6}),
    ],
)
def test_the_interleaved_model_is_llama_or_qwen3(family, settings):
    ours = model("(sf)x2", **settings)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=30,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=settings.get("kv_heads", 4),
        head_dim=8,
        rms_norm_eps=1e-5,
        tie_word_embeddings=ours.config.tie_embeddings,
        rope_parameters={"rope_type": "default", "rope_theta": float(ours.config.rope_base)},
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.load_state_dict(llama_weights(ours))
    wanted, found = theirs(TOKENS).logits.log_softmax(-1), ours(TOKENS)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)

    for output in wanted, found:
        output.gather(-1, TOKENS.flip(1)[..., None]).mean().backward()
    gradients = [each.grad for each in (ours.embedding.tables[0], theirs.model.embed_tokens.weight)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)

    stream = Stream(for_inference(ours), Span(100))
    steps = [stream.next_token(part) for part in TOKENS.split([70, 1, 1, 3], 1)]
    torch.testing.assert_close(
        torch.stack(steps, 1), wanted[:, [69, 70, 71, 74]], atol=1e-4, rtol=0
    )

    size = measure_size(ours.architecture, ours.config, 30, Lengths(batch_size=2, segment=75))
    cached = theirs(TOKENS, use_cache=True).past_key_values.layers
    assert size.parameters == theirs.num_parameters()
    assert size.cache_bytes == sum(layer.keys.nbytes + layer.values.nbytes for layer in cached)
    layers = [layer for layer in theirs.modules() if isinstance(layer, torch.nn.Linear)]
    assert size.flops == 2 * sum(layer.weight.numel() for layer in layers) + 2 * 4 * 32 * 75


def assert_same_layer(block, layer, weights):
    layer.load_state_dict(weights)
    x = torch.randn(2, 75, 32, requires_grad=True)
    found, wanted = block.transform(x, Context(None)), layer(x)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    upstream = torch.randn_like(x)
    gradients = (torch.autograd.grad(y, x, upstream) for y in (found, wanted))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel", [3, 5])
def test_c_is_lfm2s_convolution(kernel):
    [block] = model(f"c[kernel={kernel}]").blocks
    weights = {
        "in_proj.weight": block.expand.weight,
        "conv.weight": block.convolution.taps.T[:, None],
        "out_proj.weight": block.out.weight,
    }
    config = transformers.Lfm2Config(hidden_size=32, conv_L_cache=kernel)
    assert_same_layer(block, Lfm2ShortConv(config, 0), weights)


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 4), (6, 2)])
def test_d_is_qwen3_5s_gated_delta_net(heads, key_heads):
    [block] = model(f"d[heads={heads},key_heads={key_heads}]").blocks
    writing, decay = block.rates.weight.chunk(2)
    weights = {
        "in_proj_qkv.weight": block.qkv.weight,
        "in_proj_z.weight": block.gate.weight,
        "in_proj_b.weight": writing,
        "in_proj_a.weight": decay,
        "conv1d.weight": block.convolution.taps.T[:, None],
        "dt_bias": block.step_bias,
        "A_log": block.log_rate,
        "norm.weight": block.head_norm.weight,
        "out_proj.weight": block.out.weight,
    }
    config = transformers.Qwen3_5TextConfig(
        hidden_size=32,
        linear_num_value_heads=heads,
        linear_num_key_heads=key_heads,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        rms_norm_eps=1e-5,
    )
    assert_same_layer(block, Qwen3_5GatedDeltaNet(config, 0), weights)


@pytest.mark.parametrize("letter", "srwtap")
@pytest.mark.parametrize("positions", ["rotary", "relative"])
@torch.no_grad()
def test_grouped_queries_are_full_attention_with_repeated_keys_and_values(letter, positions):
    grouped = model(f"s{letter}[kv_heads=2]r", positions=positions)
    full, weights = model(f"s{letter}r", positions=positions), grouped.state_dict()
    query, shared = weights["blocks.1.qkv.weight"].split(32)
    repeated = shared.unflatten(0, (4, 8)).repeat_interleave(2, 0).flatten(0, 1)
    full.load_state_dict(weights | {"blocks.1.qkv.weight": torch.cat([query, repeated])})
    wanted = full(TOKENS)
    for cached in False, True:
        memory = Memory(Span(80), cached)
        found = [grouped(part, memory) for part in TOKENS.split([40, 1, 1, 33], 1)]
        torch.testing.assert_close(torch.cat(found, 1), wanted, atol=1e-4, rtol=0)
    assert memory.caches[1]["keys"].rows.shape[1] == 2


@pytest.mark.parametrize(
    ("block", "settings", "reason"),
    [
        ("s[kv_heads=3]", {}, "must divide the number of heads"),
        ("s", {"kv_heads": 3}, "must divide n_heads"),
        ("d[key_heads=3]", {}, "must divide the number of heads"),
        ("s", {"positions": "relative", "rope_base": 5}, "rope_base is for RoPE"),
        *((block, {"kv_heads": 1}, "no grouped-query") for block in "hyk"),
    ],
)
def test_what_cannot_work_is_refused_by_name(block, settings, reason):
    with pytest.raises(InputError, match=reason):
        model(block, **settings)


def test_without_biases_no_block_or_head_has_one():
    built = model("sfw[size=2]mbcdky", qk_norm=False, norm_type="layer", cutoffs=[10])
    assert [name for name in built.state_dict() if name.endswith(".bias")] == []
    losses = built.loss(TOKENS, TOKENS.flip(1))
    torch.testing.assert_close(losses, -built(TOKENS).gather(-1, TOKENS.flip(1)[..., None])[..., 0])


def test_a_block_with_fewer_heads_cannot_start_from_pretrained_weights():
    plain, window, grouped = Architecture("sws[kv_heads=1]")
    assert window.takes_over(plain) and not grouped.takes_over(plain)


def test_the_presets_have_the_sizes_that_their_names_say():
    tiny, modern = (nas.show("(sf)x6", preset)["parameters"] for preset in ("tiny", "modern"))
    assert 0.9 * tiny < modern < tiny
    assert round(nas.show("(sf)x16", "modern-125m")["parameters"] / 5e6) == 25
