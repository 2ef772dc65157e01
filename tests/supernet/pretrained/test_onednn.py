import pytest
import torch

from parsearch.supernet.pretrained.least_squares import Moments
from parsearch.supernet.pretrained.onednn import fast_products

from ...tiny_models import TOKENS, tiny


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_outputs_gradients_and_moments_stay_the_same(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    model = tiny(kind, hidden_size=256, num_hidden_layers=1, initializer_range=0.05)
    rows, weights = torch.randn(300, 256), torch.rand(300)

    def work():
        x = model.get_input_embeddings()(TOKENS).requires_grad_()
        [gradient] = torch.autograd.grad(model(inputs_embeds=x).logits.square().mean(), x)
        moments = Moments()
        for _ in range(2):
            moments.add(rows, weights)
        with torch.inference_mode():
            return gradient, moments.gram, model(TOKENS).logits

    with fast_products(torch.device("cpu")):
        found = work()
    torch.testing.assert_close(found, work(), atol=1e-4, rtol=1e-4)
