"""The supernet of the default method, `race`: one path at a time, always within the budget.

A path is a hard Gumbel sample of the whole space. While the logits are frozen all paths are equally
likely, so each block is trained fairly before any is preferred. The logits then learn by REINFORCE.

The uniform sampling follows Guo et al., "Single Path One-Shot Neural Architecture Search with
Uniform Sampling" (2019), arXiv:1904.00420.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...evaluate.training.checkpoint_files import State
from ...evaluate.training.dataloader import DataLoader
from ...evaluate.training.trainer import Trainer
from ...supernet import Supernet
from ...supernet.network import Route
from ..config.search import RaceConfig
from ..costs.space import Space, SupernetPath
from .phases import Method


class SinglePaths(Method):
    settings: RaceConfig

    def __init__(
        self,
        supernet: Supernet,
        space: Space,
        settings: RaceConfig,
        seed: int,
        others: Sequence[Space] = (),
    ) -> None:
        """`others` are the spaces of further budgets. Each step draws from one space at random."""
        super().__init__(supernet, space, settings)
        self.random = np.random.default_rng(seed)
        self.spaces = [space, *others]
        self.prior = space.even_blocks if settings.prior == "blocks" else space.uniform
        self.from_prior = [each.sampler(self.prior) for each in self.spaces]

    def logits(self) -> np.ndarray:
        return self.prior + super().logits()

    def route(self) -> Route:
        fair = self.random.random() < self.settings.uniform
        return self.supernet.single(self._sampler(fair)(self.random))

    @torch.no_grad()
    def logits_gradient(self, loader: DataLoader, trainer: Trainer) -> Tensor:
        """Move towards the paths that did better than the others on the same batch.

        This is the score-function gradient (REINFORCE), with the paths' mean loss as its baseline.
        The Gumbel-softmax gradient would tell what a small share of a block does to this path,
        which is not what the whole block does.
        """
        draw, supernet = self._sampler(), self.supernet
        paths = [draw(self.random) for _ in range(self.settings.paths)]
        if supernet.training:
            supernet.eval()
        shares = supernet.logits.new_zeros(len(paths))
        for micro_batch in loader.next():
            copies = [micro_batch._replace(memory=micro_batch.memory.fork()) for _ in paths[1:]]
            pairs = zip([*copies, micro_batch], paths, strict=True)
            shares += torch.stack([trainer.loss(p, supernet.single(path)) for p, path in pairs])
        losses = trainer.world.sum(shares)
        # Standardised, so that the good paths are still told apart once the bad ones are gone.
        excess = (losses - losses.mean()) / (losses.std() + 1e-5)
        chosen = torch.eye(len(supernet.candidates))[torch.tensor(paths)].to(excess)
        # Where all paths agree, this leaves exactly 0. Adam would take a full step on rounding.
        chosen = chosen - chosen.mean(0)
        supernet.logits.grad = (excess[:, None, None] * chosen).mean(0) / self.temperature
        return shares.mean()

    def state(self) -> State:
        return {"random": self.random.bit_generator.state}

    def restore(self, state: State) -> None:
        self.random.bit_generator.state = state["random"]

    def probabilities(self) -> np.ndarray:
        return self.space.marginals(self.logits())

    def shortlist(self, space: Space) -> list[SupernetPath]:
        """The most probable paths, and as many sampled ones: logits miss how slots interact."""
        logits, size = self.logits(), self.settings.shortlist
        best = space.best(logits, (size + 1) // 2)
        drawn = space.draw_distinct(size, self.random, logits)
        return list(dict.fromkeys(best + drawn))[:size]

    def _sampler(self, fair: bool = False) -> Callable[[np.random.Generator], SupernetPath]:
        k = self.random.integers(len(self.spaces)) if len(self.spaces) > 1 else 0
        if fair or not (learned := super().logits()).any():
            return self.from_prior[k]
        return self.spaces[k].sampler(self.prior + learned / self.temperature)
