"""Against `torch.linalg.lstsq` on the tokens themselves."""

import pytest
import torch

from parsearch.supernet.pretrained.least_squares import Moments, nest, removal_order, ridge

TOKENS, INPUTS = 400, 12


def problem(seed):
    torch.manual_seed(seed)
    inputs = torch.randn(TOKENS, INPUTS) @ torch.randn(INPUTS, INPUTS) + torch.randn(INPUTS)
    return inputs, torch.rand(TOKENS) + 0.5, torch.randn(INPUTS, 5)


def moments_of(*given):
    moments = Moments()
    for part in zip(*(each.chunk(3) for each in given), strict=True):
        moments.add(*part)
    return moments


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("units", [12, 4])
def test_the_first_terms_are_the_damped_fit_on_the_first_units(units, centred):
    inputs, weights, matrix = problem(units)
    terms = nest(moments_of(inputs, weights), matrix, units, centred)
    mean = centred * (weights @ inputs) / weights.sum()
    damping = 0.01 * (weights @ inputs.square()).mean()
    rows = torch.cat(
        [(inputs - mean) * weights[:, None].sqrt(), damping.sqrt() * torch.eye(INPUTS)]
    )
    for count in range(1, units + 1):
        kept = torch.arange(INPUTS).view(units, -1)[terms.order[:count]].flatten()
        fitted = torch.linalg.lstsq(rows[:, kept], rows @ matrix).solution
        found = (inputs @ terms.whitening.T - terms.shift)[:, : len(kept)]
        expected = (inputs - mean)[:, kept] @ fitted
        torch.testing.assert_close(found @ terms.outputs[: len(kept)], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("units", [12, 6, 3])
def test_each_unit_that_goes_is_the_one_that_is_missed_least(units):
    inputs, _, matrix = problem(units)
    inputs, matrix = inputs.double(), matrix.double()
    left = list(range(units))

    def error_without(unit):
        kept = inputs.unflatten(1, (units, -1))[:, [k for k in left if k != unit]].flatten(1)
        return torch.linalg.lstsq(kept, inputs @ matrix, driver="gelsd").residuals.sum()

    for unit in removal_order(inputs.T @ inputs, matrix, units).tolist()[:-1]:
        assert unit == min(left, key=error_without)
        left.remove(unit)


def test_ridge_finds_a_planted_layer_and_leaves_out_noise():
    _, weights, matrix = problem(0)
    inputs = torch.randn(TOKENS, INPUTS) + 1
    noise = 100 * torch.randn(TOKENS, 5)
    noise[300:] = -inputs[300:] @ torch.linalg.lstsq(inputs[:300], noise[:300]).solution

    def fitted(targets):
        parts = slice(300), slice(300, None)
        halves = (moments_of(*(t[part] for t in (inputs, weights, targets))) for part in parts)
        return ridge(*halves, centred=True)

    found, bias = fitted(inputs @ matrix + 3)
    torch.testing.assert_close(found, matrix, atol=0.03, rtol=0)
    torch.testing.assert_close(bias, torch.full((5,), 3.0), atol=0.1, rtol=0)
    assert not any(part.any() for part in fitted(noise))
