import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.training.dataloader import DataLoader, TextBatches
from parsearch.search_spaces import InputError

TEXT = np.random.default_rng(0).integers(9, size=200)


@given(st.integers(13, 200), st.integers(0, 3), st.integers(0, 9))
def test_an_epoch_repeats_no_token_and_streams_go_on(length, memory, seed):
    batches = TextBatches(
        np.arange(length), TrainConfig(batch_size=3, segment=4, memory=memory), seed
    )
    epoch = torch.from_numpy(np.stack([batches.get(step) for step in range(batches.per_epoch)], 1))
    tokens, targets = epoch[..., :-1].flatten(1), epoch[..., 1:].flatten(1)
    assert length - 12 <= len(tokens.unique()) == tokens.numel()
    assert torch.equal(targets, (tokens + 1) % length)
    assert not memory or torch.equal(tokens[:, 1:], targets[:, :-1])


def test_memory_is_emptied_where_the_streams_jump():
    loader = DataLoader(TextBatches(TEXT, TrainConfig(batch_size=4, segment=20, memory=5), 0))
    first, second, third = (loader.next()[0].memory for _ in range(3))
    assert first is second is not third


def test_a_corpus_too_small_for_the_batch_is_refused():
    with pytest.raises(InputError, match=r"has 200 tokens.*needs 1,025"):
        TextBatches(TEXT, TrainConfig(), 0)
