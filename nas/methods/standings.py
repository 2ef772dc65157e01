"""What a race recommends, and the fields of the result that say why."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..config.search import Limit
from ..costs.budgets import price
from ..costs.rules import PLAIN
from ..costs.space import SupernetPath
from ..reporting.evidence import heatmap_probabilities
from ..reporting.statistics import beaten, race_noise, race_weights
from ..runs.run import Result
from .gumbel import SoftMixture
from .halving import Entrant
from .searcher import Searcher

SUPERNET = "supernet"  # the origin of an entrant that a supernet proposed
# So many times `least_lead` always counts. A race's own estimate of its noise has few degrees of
# freedom, and grows with a leader that pulls away.
_SURE = 5

ByWidth = Mapping[int, Sequence[SupernetPath]]


class Standings:
    """The entrants of a finished race within `budget`, the leader first."""

    def __init__(
        self, entrants: Sequence[Entrant], searchers: Mapping[int, Searcher], budget: Limit
    ) -> None:
        self.entrants = sorted(entrants, key=Entrant.standing) if entrants[0].losses else entrants
        self.searchers = searchers
        self.spaces = {width: each.spaces[budget] for width, each in searchers.items()}
        self.settings = searchers[self.entrants[0].width].config.search
        self.controls = [entrant for entrant in self.entrants if entrant.control and entrant.losses]
        self.noise = race_noise([entrant.losses for entrant in self.entrants])

    @property
    def recommended(self) -> Entrant:
        """The simplest entrant of the last rung that the leader does not beat beyond the noise.

        A plain Transformer is simpler than another rule's string, and that than a searched one.
        """
        leader = self.entrants[0]
        last = [entrant for entrant in self.controls if entrant.steps == leader.steps]
        tied = [entrant for entrant in last if not beaten(self._lead(leader, entrant))]
        tied = [leader, *tied] if leader.control else [*tied, leader]
        return min(tied, key=lambda entrant: not _is_plain(entrant))

    @property
    def finalists(self) -> list[Entrant]:
        """Those worth training to the end: the best rule too, since a lead over it may not last."""
        leader = self.entrants[0]
        if leader.control or not self.controls:
            return [self.recommended]
        contest = self._lead(leader, self.controls[0])
        contest["noise"] /= 2  # A lead that is nearly clear may yet become so.
        return [leader, self.controls[0]] if beaten(contest) else [self.recommended]

    def rows(self) -> list[Result]:
        return [
            self._priced(e) | {"origin": e.origin, "steps": e.steps, "losses": e.losses}
            for e in self.entrants
            if e.losses
        ]

    def describe_race(self) -> Result:
        """The recommendation, every entrant that was trained, and the leader's lead over rules."""
        chosen, leader = self.recommended, self.entrants[0]
        result = self._priced(chosen) | {"d_model": chosen.width, "origin": chosen.origin}
        rivals = [
            self._priced(rule) | {"origin": rule.origin} | self._lead(leader, rule)
            for rule in self.controls
        ]
        plain = [row for row, rule in zip(rivals, self.controls, strict=True) if _is_plain(rule)]
        result |= {"race": self.rows(), "rivals": rivals}
        return result | ({"plain": plain[0]} if plain else {})

    def describe(self, proposals: ByWidth) -> Result:
        """`describe_race`, with what the supernet of the recommended width has learned."""
        winner = self.recommended
        searcher, space = self.searchers[winner.width], self.spaces[winner.width]
        method, metrics = searcher.method, searcher.metrics
        probabilities = method.probabilities()
        losses = {"discrete": searcher.path_loss(winner.path)}
        if isinstance(method, SoftMixture):
            weights = torch.from_numpy(probabilities).to(searcher.supernet.logits)
            losses["soft"] = searcher.held_out_loss(searcher.supernet.mixture(weights))
        result = self.describe_race() | {
            "supernet_choice": str(space.architecture(proposals[winner.width][0])),
            "argmax": self._argmax(winner.width),
            "supernet_loss": losses,
            "seed": searcher.seed,
            "steps": metrics[-1]["step"],
            "converged": metrics[-1]["step"] < searcher.alternation.steps,
            "candidates": [{"block": str(s), "name": s.kind.name} for s in space.candidates],
            "path": list(winner.path),
            "packed": space.packed,
            "probabilities": probabilities.tolist(),
            "heatmap": self._heatmap(searcher).tolist(),
            "logits": method.logits().tolist(),
        }
        if self.settings.widths:
            weights_after = race_weights([entrant.losses for entrant in self.entrants])
            result["widths"] = [
                {
                    "d_model": width,
                    "supernet_choice": str(self.spaces[width].architecture(paths[0])),
                    "argmax": self._argmax(width),
                    "supernet_loss": self.searchers[width].path_loss(paths[0]),
                    "probability": float(weights_after @ [e.width == width for e in self.entrants]),
                }
                for width, paths in proposals.items()
            ]
        return result

    def _heatmap(self, searcher: Searcher) -> np.ndarray:
        chosen, by_role = self.recommended, searcher.supernet.sharing == "role"
        searched = next((entrant for entrant in self.entrants if not entrant.control), chosen)
        rule, contest = None, None
        if self.controls:
            rival = chosen if chosen.control else self.controls[0]
            rule, contest = rival.path, self._lead(searched, rival)
        supernet = searcher.method.probabilities()
        return heatmap_probabilities(
            supernet, chosen.path, searched.path, rule, contest, by_role=by_role
        )

    def _lead(self, entrant: Entrant, rival: Entrant) -> Result:
        """The rival's loss in the last rung that both ran, the entrant's lead, and the noise."""
        rung = min(len(entrant.losses), len(rival.losses)) - 1
        loss, ours = rival.losses[rung], entrant.losses[rung]
        lead = None if loss is None or ours is None else loss - ours
        least = self.settings.race.least_lead * (loss or 0)
        noise = np.clip(math.inf if self.noise is None else self.noise, least, _SURE * least)
        return {"loss": loss, "lead": lead, "noise": float(noise)}

    def _argmax(self, width: int) -> str:
        """Each slot's likeliest block. If the search fills the budget, as far as that allows."""
        probabilities, space = self.searchers[width].method.probabilities(), self.spaces[width]
        budgeted = self.settings.widths or self.settings.par.within_budget
        path = space.argmax(probabilities) if budgeted else probabilities.argmax(1)
        return str(space.architecture(path))

    def _priced(self, entrant: Entrant) -> Result:
        space = self.spaces[entrant.width]
        architecture = space.architecture(entrant.path)
        fields: Result = {"architecture": str(architecture)}
        if self.settings.widths:
            fields["d_model"] = entrant.width
        fields |= price(space.table, architecture, self.settings)
        return fields | ({"kept": space.spell(entrant.path)} if self.settings.within else {})


def _is_plain(entrant: Entrant) -> bool:
    return PLAIN in entrant.origin.split(" and ")
