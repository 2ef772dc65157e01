import pytest
import torch

from parsearch.supernet.pretrained.refitting import narrowed, nest_each
from parsearch.supernet.pretrained.sensitivity import sensitivities
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import TOKENS, text_windows, tiny

BATCHES = [batch.tokens for batch in text_windows(True).batches(range(280))]


def classifier(kind="bert", **settings):
    return PretrainedSupernet(tiny(kind, "classify", num_labels=1, **settings))


def felt_by(slots, batches):
    return sensitivities(slots, [(tokens, lambda x: slots.head(x).sum()) for tokens in batches])


@pytest.mark.parametrize("kind", ["bert", "distilbert", "modernbert"])
def test_the_weights_follow_the_gradients_of_transformers_own_pass(kind):
    slots = classifier(kind)
    felt, nudge = felt_by(slots, [TOKENS])[3], torch.zeros(2, 12, 16, requires_grad=True)
    slots.sublayers[3].matrices[-1].register_forward_hook(lambda _, __, y: y + nudge)
    slots.model(TOKENS).logits.sum().backward()
    gradients = nudge.grad.flatten(0, 1)
    lengths = gradients.norm(dim=1)
    torch.testing.assert_close(felt.tokens, [lengths / lengths.mean() + 0.02], atol=1e-3, rtol=0)
    fisher = sum(own.outer(own) / length for own, length in zip(gradients, lengths, strict=True))
    wanted = 16 * fisher / fisher.trace() + 0.02 * torch.eye(16)
    torch.testing.assert_close(felt.directions @ felt.directions.T, wanted, atol=1e-3, rtol=0)


def test_only_a_pooled_first_token_counts_for_more():
    slots = classifier()
    assert felt_by(slots, [TOKENS])[-1].first_token == 32
    assert sensitivities(slots, [(TOKENS, lambda x: x[:, 1:, 0].sum())])[-1].first_token == 1


def test_a_model_that_feels_nothing_weighs_all_alike():
    for tokens in TOKENS, TOKENS[:, :1]:
        for felt in sensitivities(classifier(), [(tokens, lambda x: 0 * x.sum())]):
            assert (
                felt.first_token == 1 and len(felt.tokens[0].unique()) == 1 and felt.tokens[0].all()
            )
            assert torch.equal(felt.directions, felt.directions[0, 0] * torch.eye(16))


def test_a_classifier_loses_less_when_it_is_narrowed_by_what_it_feels():
    slots = classifier(intermediate_size=64, num_hidden_layers=2)
    *fitted, unseen = BATCHES[:-1]

    def error(felt):
        orders = [terms.order for terms in nest_each(slots, fitted, felt)]
        units = [order[:16] for order in orders]  # of the feed-forwards' 64
        student = narrowed(slots, units, fitted, lambda: None, [own.first_token for own in felt])
        return (student.model(unseen).logits - slots.model(unseen).logits).square().mean()

    assert error(felt_by(slots, fitted)) < 0.7 * error([])
