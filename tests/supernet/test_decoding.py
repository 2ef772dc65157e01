import pytest
import torch

from parsearch import nas
from parsearch.evaluate.streams import Stream
from parsearch.search_spaces import Span
from parsearch.supernet import Memory, Model, for_inference


@pytest.mark.parametrize("span", [Span(7, same_length=True), Span(1, same_length=True), Span(60)])
@pytest.mark.parametrize(
    ("architecture", "preset", "settings"),
    [
        ("sfrfr[mean]", "tiny", {}),
        ("fsf", "tiny", {"norm": "post", "activation": "gelu"}),
        ("cs[kv_heads=2]f[scale=2]c[kernel=5]", "modern", {"rope_base": 50}),
        ("r[heads=6]rs[heads=1]r[kv_heads=1]", "modern", {"final_norm": False}),
    ],
)
def test_single_tokens_between_segments_equal_one_pass(architecture, preset, settings, span):
    torch.manual_seed(0)
    config = nas.load_config(preset, {"model": {"d_model": 32, "n_heads": 4} | settings}).model
    model, tokens = Model(architecture, config, 30).eval(), torch.randint(30, (1, 50))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
        wanted = model.hidden(tokens, Memory(span))
    stream = Stream(for_inference(model), span)
    found = [stream.hidden(part) for part in tokens.split([1, 1, 1, 3, *[1] * 30, 9, *[1] * 5], 1)]
    torch.testing.assert_close(torch.cat(found, 1), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "precision", "rows"),
    [("sd", "float32", 1), ("w", "float32", 1), ("sf", "float16", 1), ("sf", "float32", 2)],
)
def test_decoding_token_by_token_equals_one_pass(architecture, precision, rows):
    model = Model(architecture, nas.load_config("modern").model, 30).eval()
    stream, tokens = Stream(for_inference(model, precision), Span(8)), torch.randint(30, (rows, 3))
    found = [stream.next_token(part) for part in tokens.split(1, 1)]
    torch.testing.assert_close(torch.stack(found, 1), model(tokens), atol=0.01, rtol=0)
