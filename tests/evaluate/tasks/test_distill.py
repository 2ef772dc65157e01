import numpy as np
import pytest
import torch

from parsearch.evaluate.config import HealConfig
from parsearch.evaluate.tasks.distill import Healing, Student
from parsearch.nas.pruning.evaluator import path_damage, path_losses
from parsearch.supernet.pretrained.families import FAMILIES
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import TOKENS, silenced, text_windows, tiny, without


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_losses_are_those_of_transformers(kind):
    slots, windows = PretrainedSupernet(tiny(kind)), text_windows(FAMILIES[kind].masked)
    paths = [
        slots.without(slots.whole, 5),
        slots.whole,
        slots.without(slots.whole, 0, 5),
        slots.without(slots.whole, 5, 6),
    ]
    batch, rows = windows.get(range(3)), []
    assert (batch.tokens[:, 0] == 2).all()
    assert ((batch.tokens == 4) == batch.scored).all() == (kind == "bert")
    for removed in (5,), (), (0, 5), (5, 6):
        rows.append(silenced(kind, removed)(batch.tokens).logits[batch.scored].log_softmax(1))
    losses = [torch.nn.functional.nll_loss(row, batch.targets).item() for row in rows]
    assert path_losses(slots, windows, range(3), paths) == pytest.approx(losses, abs=1e-4)
    divergences = [(rows[1].exp() * (rows[1] - row)).sum(1).mean().item() for row in rows]
    expected = np.column_stack([np.subtract(losses, losses[1]), divergences])
    np.testing.assert_allclose(path_damage(slots, windows, range(3), paths), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
@pytest.mark.parametrize("weight", [0, 0.25, 1])
def test_healing_mixes_the_divergence_with_the_cross_entropy(kind, weight):
    teacher = PretrainedSupernet(tiny(kind))
    batch = text_windows(FAMILIES[kind].masked).get(range(3))
    whole, cut = (silenced(kind, gone)(batch.tokens).logits[batch.scored] for gone in ((), (5,)))
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=logits) for logits in (whole, cut))
    ).mean()
    loss = torch.nn.functional.cross_entropy(cut, batch.targets)
    student = Student(teacher, without(teacher, 5), HealConfig(cross_entropy=weight))
    torch.testing.assert_close(student(batch), (1 - weight) * divergence + weight * loss)


def test_healing_may_also_match_the_last_hidden_states():
    teacher, batch = PretrainedSupernet(tiny("bert")), text_windows(True).get(range(3))
    whole, cut = (silenced("bert", gone).bert(batch.tokens)[0] for gone in ((), (5,)))
    plain, both = (
        Student(teacher, without(teacher, 5), HealConfig(hidden=k))(batch) for k in (0, 3)
    )
    errors = (torch.pairwise_distance(whole, cut, eps=0) / whole.norm(dim=-1)) ** 2
    torch.testing.assert_close(both - plain, 3 * errors.mean())


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "roberta"])
def test_healing_nears_the_original_and_leaves_it_alone(kind):
    teacher, windows = PretrainedSupernet(tiny(kind)), text_windows(FAMILIES[kind].masked)
    pruned, before = without(teacher, 2, 5), teacher.model(TOKENS).logits
    healing = Healing(teacher, pruned, windows, HealConfig(steps=40, batch_size=16, lr=0.01))
    while not healing.finished:
        healing.step()
    losses = [entry["loss"] for entry in healing.metrics]
    assert np.mean(losses[-5:]) < 0.85 * np.mean(losses[:3])
    with torch.no_grad():
        adapted = healing.model.networks[1](TOKENS)
    merged = healing.model.merged().model
    torch.testing.assert_close(merged(TOKENS).logits.log_softmax(-1), adapted, atol=1e-3, rtol=1e-3)
    assert torch.equal(teacher.model(TOKENS).logits, before)
