import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch.evaluate.config import Lengths
from parsearch.evaluate.measure.perplexity import score
from parsearch.supernet import Model, ModelConfig

SMALL = ModelConfig(d_model=16)
TEXT = np.random.default_rng(0).integers(9, size=200)


def model(architecture="sf"):
    torch.manual_seed(0)
    return Model(architecture, SMALL, 9).eval()


@settings(max_examples=30)
@given(st.integers(2, 60), st.integers(1, 5), st.integers(1, 9), st.integers(0, 4))
def test_every_token_is_scored_once(length, batch_size, segment, memory):
    blind, text = model("f"), torch.tensor(TEXT[:length])  # Its loss ignores where text is cut.
    found = score(
        blind, TEXT[:length], Lengths(batch_size=batch_size, segment=segment, memory=memory)
    )
    assert found.tokens == length - 1
    assert found.loss == pytest.approx(
        blind.loss(text[None, :-1], text[None, 1:]).mean().item(), 1e-5
    )


def test_scoring_with_enough_memory_equals_one_long_pass():
    text, lengths = torch.tensor(TEXT)[None], Lengths(batch_size=8, segment=7, memory=200)
    expected = model().loss(text[:, :-1], text[:, 1:]).mean().item()
    found = score(model(), TEXT, lengths)
    assert (found.loss, found.lengths.batch_size) == (pytest.approx(expected, 1e-5), 1)
