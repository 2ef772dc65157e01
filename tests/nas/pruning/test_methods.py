from itertools import combinations

import numpy as np
import pytest

from parsearch import nas
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.pruning import heuristics
from parsearch.nas.pruning.choosing import choose_sublayers
from parsearch.nas.pruning.evaluator import Evaluator
from parsearch.nas.pruning.gates import Gates
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import budget, text_windows, tiny


def test_methods_find_the_sublayers_that_do_nothing(tmp_path):
    slots, idle = PretrainedSupernet(tiny("llama")), (2, 5)
    for slot in idle:
        list(slots.blocks[slot].parts[-1].parameters())[-1 if slot % 2 == 0 else 2].mul_(1e-3)
    evaluator = Evaluator(slots, text_windows(), 8, Checkpointer(tmp_path))
    assert heuristics.cosine(evaluator, budget(slots, 16)) == slots.without(slots.whole, *idle)
    gates = Gates(
        evaluator, budget(slots, 16), nas.Config().prune.model_copy(update={"windows": 1}), 0
    )
    gates.run()
    assert (np.equal(gates.samples, slots.empty).mean(0)[list(idle)] > 0.9).all()
    assert heuristics.last(evaluator, budget(slots, 15)) == slots.without(slots.whole, 4, 5, 6, 7)
    assert heuristics.last(evaluator, budget(slots, 3, 1, 0)) == slots.without(slots.whole, 4, 6)
    [best] = min(
        combinations(range(0, 8, 2), 1),
        key=lambda k: evaluator.losses([slots.without(slots.whole, *k)], range(8)),
    )
    assert heuristics.greedy(evaluator, budget(slots, 4, 1, 0)) == slots.without(slots.whole, best)


@pytest.mark.parametrize("method", ["gates", "greedy", "cosine", "last"])
@pytest.mark.parametrize("ticks", [3, 12])
def test_every_method_keeps_the_budget_and_an_attention(method, ticks, tmp_path):
    slots = PretrainedSupernet(tiny("gpt2"))
    evaluator = Evaluator(slots, text_windows(), 1, Checkpointer(tmp_path))
    config = nas.load_config(None, {"prune.method": method})
    path = choose_sublayers(evaluator, budget(slots, ticks), config)[0]["path"]
    assert budget(slots, ticks).fits(path) and slots.architecture_of(path).attention_count
