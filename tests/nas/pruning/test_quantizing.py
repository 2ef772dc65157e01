import gguf
import torch

from parsearch.nas.pruning.quantizing import in_8_bits
from parsearch.supernet.pretrained.network import PretrainedNetwork

from ...tiny_models import TOKENS, tiny


@torch.no_grad()
def test_it_computes_with_the_weights_of_q8_0_and_leaves_the_original():
    model, expected = (tiny("llama", hidden_size=32, intermediate_size=64) for _ in range(2))
    network, kind = PretrainedNetwork(model), gguf.GGMLQuantizationType.Q8_0
    before = network(TOKENS)
    for layer in expected.modules():
        if isinstance(layer, torch.nn.Linear):
            stored = gguf.quantize(layer.weight.numpy(), kind)
            layer.weight.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
    rounded, size = in_8_bits(network)
    torch.testing.assert_close(rounded(TOKENS), expected(TOKENS).logits.log_softmax(-1))
    assert network(TOKENS).equal(before) and not torch.allclose(rounded(TOKENS), before, atol=1e-3)
    assert size == model.num_parameters() * gguf.GGML_QUANT_SIZES[kind][1] // 32
