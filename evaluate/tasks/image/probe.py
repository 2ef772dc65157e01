"""Linear probes: how well the images' classes can be read from each layer of a frozen model.

Shapes: N images, n pixels, d model width, F features.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, layer_norm

from ....search_spaces import Context
from ....supernet.network import Model
from ....supernet.route import Slot, run_route, run_slot
from ..base import Record

_PENALTIES = 1e-4, 1e-2  # on the squared weights, which apply to standardised features
_ITERATIONS = 100  # of L-BFGS
_FEWEST = 10  # images to fit to


class Labelled(NamedTuple):
    tokens: Tensor  # (N, n): the model's input
    pixels: Tensor  # (N, 3n): the same images' colours
    labels: Tensor  # (N,)


class _Fit(NamedTuple):
    held_out: float  # the accuracy on a fifth of the fitted images, which alone chooses
    scored: float


def probe_layers(model: Model, fitted: Labelled, scored: Labelled, batch_size: int) -> Record:
    """Layer k is the input of block k + 1, and the last is the output. Empty without classes."""
    if len(fitted.labels) < _FEWEST or not len(scored.labels) or len(fitted.labels.unique()) < 2:
        return {}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        untrained = Model(model.architecture, model.config, model.vocabulary).to(model.device)

    def fits(network: Model) -> list[_Fit]:
        features = (layer_means(network, part.tokens, batch_size) for part in (fitted, scored))
        return [_fit(a, fitted.labels, b, scored.labels) for a, b in zip(*features, strict=True)]

    def best(by_layer: list[_Fit]) -> int:
        return max(range(len(by_layer)), key=lambda layer: by_layer[layer].held_out)

    ours, chance = fits(model), fits(untrained)
    from_pixels = _fit(fitted.pixels, fitted.labels, scored.pixels, scored.labels)
    return {
        "probe_accuracy": ours[best(ours)].scored,
        "probe": {
            "layer": best(ours),
            "by_layer": [fit.scored for fit in ours],
            "untrained_accuracy": chance[best(chance)].scored,
            "untrained_by_layer": [fit.scored for fit in chance],
            "pixel_accuracy": from_pixels.scored,
            "fitted": len(fitted.labels),
            "scored": len(scored.labels),
        },
    }


@torch.no_grad()
def layer_means(model: Model, tokens: Tensor, batch_size: int) -> Tensor:
    """(blocks + 1, N, d): each layer's normalised states, averaged over the pixels."""
    means: list[Tensor] = []

    def keep(x: Tensor) -> None:
        means.append(layer_norm(x, x.shape[-1:]).mean(1).cpu())

    def run(slot: Slot, x: Tensor, context: Context) -> Any:
        keep(x)
        return run_slot(slot, x, context)

    with model.eval().routed_by(partial(run_route, run=run)):
        for rows in tokens.split(batch_size):
            keep(model.hidden(rows))
    layers = len(model.architecture) + 1
    return torch.stack([torch.cat(means[layer::layers]) for layer in range(layers)])


def _fit(features: Tensor, labels: Tensor, others: Tensor, truths: Tensor) -> _Fit:
    held = len(labels) // 5

    def accuracy(penalty: float, first: int, rows: Tensor, wanted: Tensor) -> float:
        predicted = logistic_regression(features[first:], labels[first:], penalty, rows)
        return float((predicted == wanted).double().mean())

    tried = {each: accuracy(each, held, features[:held], labels[:held]) for each in _PENALTIES}
    penalty = max(tried, key=lambda each: tried[each])
    return _Fit(tried[penalty], accuracy(penalty, 0, others, truths))


@torch.enable_grad()
def logistic_regression(features: Tensor, labels: Tensor, penalty: float, rows: Tensor) -> Tensor:
    """Fit to `features` (N, F), and return the label of each of `rows`."""
    classes, targets = labels.unique(return_inverse=True)
    mean, scale = features.mean(0), features.std(0, correction=0)
    scale = scale.clamp(min=1e-6 + 0.01 * float(scale.mean()))  # A corner may be all but constant.
    features = (features - mean) / scale
    weight = torch.zeros(features.shape[1], len(classes), requires_grad=True)
    bias = torch.zeros(len(classes), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = cross_entropy(features @ weight + bias, targets)
        total = total + penalty / 2 * weight.square().sum()
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return classes[((rows - mean) / scale @ weight + bias).argmax(1)]
