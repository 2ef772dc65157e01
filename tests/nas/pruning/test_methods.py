from itertools import combinations

import pytest

from parsearch import nas
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.pruning import heuristics
from parsearch.nas.pruning.budget import without
from parsearch.nas.pruning.choosing import choose
from parsearch.nas.pruning.evaluator import Evaluator
from parsearch.nas.pruning.gates import Gates
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import budget, text_windows, tiny


def test_methods_find_the_sublayers_that_do_nothing(tmp_path):
    slots, idle = PretrainedSupernet(tiny("llama"), 12), (2, 5)
    for slot in idle:
        list(slots.modules(slot)[-1].parameters())[-1 if slot % 2 == 0 else 2].mul_(1e-3)
    evaluator = Evaluator(slots, text_windows(), 8, Checkpointer(tmp_path))
    assert heuristics.cosine(evaluator, budget(16)) == without(slots.whole, *idle)
    gates = Gates(evaluator, budget(16), nas.Config().prune.model_copy(update={"windows": 1}), 0)
    gates.run()
    assert (gates.probabilities[idle, 2] > 0.9).all()
    assert heuristics.last(evaluator, budget(15)) == without(slots.whole, 4, 5, 6, 7)
    assert heuristics.last(evaluator, budget(3, 1, 0)) == without(slots.whole, 4, 6)
    [best] = min(
        combinations(range(0, 8, 2), 1),
        key=lambda k: evaluator.losses([without(slots.whole, *k)], range(8)),
    )
    assert heuristics.greedy(evaluator, budget(4, 1, 0)) == without(slots.whole, best)


@pytest.mark.parametrize("method", ["gates", "greedy", "cosine", "last"])
@pytest.mark.parametrize("ticks", [3, 12])
def test_every_method_keeps_the_budget_and_an_attention(method, ticks, tmp_path):
    evaluator = Evaluator(
        PretrainedSupernet(tiny("gpt2"), 12), text_windows(), 1, Checkpointer(tmp_path)
    )
    config = nas.load_config(None, {"prune.method": method})
    kept, _, _ = choose(evaluator, budget(ticks), config)
    assert budget(ticks).fits(kept) and any(kept[::2])
