import pytest
import torch

from parsearch.evaluate.streams import next_token_probabilities


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [2, 4, 1, 3]),
        (0.5, None, 1, [4, 16, 1, 9]),
        (1e-300, None, 1, [0, 1, 0, 0]),
        (1, 2, 1, [0, 4, 0, 3]),
        (1, 99, 0.75, [2, 4, 0, 3]),
        (1, None, 0.01, [0, 1, 0, 0]),
    ],
)
def test_sampling_options(temperature, top_k, top_p, weights):
    found = next_token_probabilities(
        torch.tensor([0.2, 0.4, 0.1, 0.3]).log(), temperature, top_k, top_p
    )
    assert found.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=1e-6)
