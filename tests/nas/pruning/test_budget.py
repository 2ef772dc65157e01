from itertools import product

import pytest

from parsearch.evaluate.config import Lengths
from parsearch.evaluate.measure.memory import size_of
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import TOKENS, budget, tiny


def test_the_cache_is_counted_as_transformers_fills_it():
    slots = PretrainedSupernet(tiny("llama"))
    layer = slots.model(TOKENS[:1], use_cache=True).past_key_values.layers[0]
    size = size_of(slots, Lengths(batch_size=1, segment=12))
    assert size.parameters == slots.model.num_parameters()
    assert size.cache_bytes == 4 * (layer.keys.nbytes + layer.values.nbytes)


@pytest.mark.parametrize("ticks", [3, 9, 14, 20])
def test_the_space_is_every_choice_that_leaves_less_than_a_sublayer_unused(ticks):
    space = budget(PretrainedSupernet(tiny("llama")), ticks).space(anchor=2)
    expected = {
        kept
        for kept in product([True, False], repeat=8)
        if kept[2] and ticks - 3 < 1 + 2 * sum(kept[::2]) + 3 * sum(kept[1::2]) <= ticks
    }
    assert {tuple(k != 2 for k in path) for path in space.best(space.uniform, 999)} == expected
