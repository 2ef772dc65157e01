import pytest
import torch
from x_transformers import Decoder

from parsearch import nas
from parsearch.search_spaces import Architecture, InputError
from parsearch.supernet import Model, ModelConfig
from parsearch.supernet.convert.x_transformers import as_python, decoder_arguments


def copy_weights(model, decoder):
    """x-transformers' norms have no bias and store their gain less one. Its gate comes second."""
    for block, (norms, layer, _) in zip(model.blocks, decoder.layers, strict=True):
        next((norms[0] or norms[2]).parameters()).copy_(block.norm.weight - 1)
        if block.attends:
            qkv = block.qkv.weight.split([block.width, block.kv_width, block.kv_width])
            parts = [*qkv, block.out.weight]
            for name, weight in zip(["to_q", "to_k", "to_v", "to_out"], parts, strict=True):
                getattr(layer, name).weight.copy_(weight)
        else:
            theirs = [part for part in layer.modules() if isinstance(part, torch.nn.Linear)]
            for part, ours in zip(theirs, [block.expand, block.contract], strict=True):
                part.weight.copy_(ours.weight)
                if part.bias is not None:
                    part.bias.zero_()
            if model.config.activation == "swiglu":
                theirs[0].weight.copy_(torch.cat(block.expand.weight.chunk(2)[::-1]))
    if model.config.norm == "pre":
        next(decoder.final_norm.parameters()).copy_(model.final_norm.weight - 1)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("(sfff)x2ff", {}),
        ("fssf[inner=29]", {"d_model": 14, "d_head": 8, "activation": "gelu"}),
        ("sfrrf", {"norm": "post"}),
        ("(rf)x3", {"dropout": 0.0}),
        ("sfsf", {"norm_type": "rms", "activation": "swiglu", "bias": False, "rope_base": 50}),
        ("sfsf", {"qk_norm": True, "kv_heads": 1, "norm_eps": 1e-8}),
    ],
)
@torch.no_grad()
def test_x_transformers_builds_the_same_network(architecture, settings):
    config = ModelConfig(**{"d_model": 16} | settings)
    text = as_python(decoder_arguments(Architecture(architecture), config), config)
    decoder = eval(f"Decoder({text})", {"Decoder": Decoder, "torch": torch}).eval()
    model, x = Model(architecture, config, 5).eval(), torch.randn(2, 9, config.d_model)
    copy_weights(model, decoder)
    torch.testing.assert_close(decoder(x), model.transform(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [("srs", "all layers or in none"), ("sr[mean]", "mean"), ("i", "one layer")],
)
def test_x_transformers_is_refused_what_it_cannot_express(architecture, cause):
    with pytest.raises(InputError, match=cause):
        decoder_arguments(Architecture(architecture), ModelConfig())


def test_a_trained_folder_is_a_module_and_exports_its_layers(trained):
    model, tokenizer = nas.load_model(trained[0])
    assert isinstance(model, torch.nn.Module)
    assert model(torch.tensor(tokenizer.encode("def"))[None]).shape == (1, 3, tokenizer.size)
    assert nas.export(trained[0])["text"] == "sfrf"
    found = nas.export(trained[0], format="x-transformers")
    assert found["arguments"]["custom_layers"] == ("a", "f", "a", "f")
