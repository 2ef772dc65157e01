"""The supernet: every candidate block for every slot, and the logits that choose among them.

A path is one candidate's index for each slot. The mixture of candidates under a Gumbel softmax is
that of Mandava et al., "Pay Attention when Required", 2020, arXiv:2009.04534.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from ..search_spaces import Architecture, Block, Sublayer
from ..search_spaces.architecture import BlockSpec
from ..search_spaces.transfer import to_device
from .config import ModelConfig
from .nesting import host_of, nest, unnested_state
from .network import Model, Network
from .route import Route, Slot


class Supernet(Network):
    """Runs one path, or a weighted mixture in each slot; by default the argmax path.

    Blocks of one family, such as `s` and `r`, share their weights. Beyond that:

    - With `sharing="slot"`, weights belong to a slot.
    - With `sharing="role"`, they belong to a block's role on the path, whatever its slot, and only
      single paths can run. Attention is counted from the input ("the second attention"), and the
      other blocks from the output ("the last feed-forward"). Two groups are roles of their own: the
      blocks before any attention, and the attention after all other blocks.

    `menu` (slots, candidates) says which candidates each slot allows. The others are not built.
    If `nested`, a block with fewer heads or channels uses a part of the widest one's weights.
    """

    routes_vary = True

    def __init__(
        self,
        candidates: Sequence[BlockSpec],
        slots: int,
        config: ModelConfig,
        vocabulary: int,
        sharing: Literal["slot", "role"] = "slot",
        menu: Sequence[Sequence[bool]] | None = None,
        nested: bool = False,
    ) -> None:
        if nested and menu:
            raise ValueError("Nested weights need every candidate in every slot.")
        self.candidates = tuple(candidates)
        self.sharing = sharing
        self.menu = menu or [[True] * len(candidates)] * slots
        with torch.device("meta"):
            samples = [spec.build(config) for spec in candidates]
        self.owners = list(map(_weights_key, samples, candidates))
        self.hosts = self.owners  # for each candidate, the owner of the weights that it trains
        if nested:
            self.hosts = [self.owners[host_of(block, samples)] for block in samples]
        self.grid = [self._build_row(allowed, config) for allowed in self.menu]
        super().__init__([block for row in self.grid for block in row], config, vocabulary)
        self.logits = nn.Parameter(torch.zeros(slots, len(candidates)))
        # ADMIN's closed-form initialisation. Paths differ too much for one profiling pass.
        weight = math.sqrt((slots + 1) / math.log(slots + 1) - 1)
        for block in self.blocks:
            if isinstance(block, Sublayer) and block.shortcut is not None:
                nn.init.constant_(block.shortcut, weight)

    def _build_row(self, allowed: Sequence[bool], config: ModelConfig) -> list[Block]:
        """One slot's candidates, with identities for those that are not allowed."""
        specs = zip(self.candidates, allowed, strict=True)
        row = [(spec if wanted else BlockSpec("i")).build(config) for spec, wanted in specs]
        built = [k for k, wanted in enumerate(allowed) if wanted]
        firsts = {self.owners[k]: row[k] for k in reversed(built)}
        for owner, host in dict(zip(self.owners, self.hosts, strict=True)).items():
            if owner != host:
                nest(firsts[owner], firsts[host])
        for k in built:  # Tie its weights to those of the first candidate that can share them.
            first = firsts[self.owners[k]]
            for name, part in *first.named_children(), *first.named_parameters(recurse=False):
                setattr(row[k], name, part)
        return row

    @property
    def allowed_logits(self) -> Tensor:
        """The logits, with minus infinity for the candidates that `menu` does not allow."""
        if all(map(all, self.menu)):
            return self.logits
        return self.logits.where(torch.tensor(self.menu, device=self.device), -torch.inf)

    def weights(self) -> list[nn.Parameter]:
        """All parameters but the architecture logits."""
        return [parameter for parameter in self.parameters() if parameter is not self.logits]

    def default_route(self) -> Route:
        return self.single(self.allowed_logits.argmax(-1).tolist())

    def single(self, path: Sequence[int]) -> Route:
        """The route that computes the blocks of `path` and no others."""
        rows = range(len(path)) if self.sharing == "slot" else self._roles(path)
        return [Slot([self.grid[row][choice]]) for row, choice in zip(rows, path, strict=True)]

    def _roles(self, path: Sequence[int]) -> Iterator[int]:
        """For each block of `path`, the row of the grid that holds its weights."""
        before: Counter[Hashable] = Counter()
        after = Counter(self.hosts[choice] for choice in path)
        kinds = [self.candidates[choice].kind for choice in path]
        local = [slot for slot, kind in enumerate(kinds) if not (kind.attends or kind.skips)]
        first_attention = next((slot for slot, kind in enumerate(kinds) if kind.attends), len(path))
        last_row = len(self.grid) - 1
        for slot, choice in enumerate(path):
            owner = self.hosts[choice]
            after[owner] -= 1
            if kinds[slot].attends:
                yield before[owner] if local and slot < local[-1] else last_row - after[owner]
            else:
                yield after[owner] if slot > first_attention else last_row - before[owner]
            before[owner] += 1

    def mixture(self, weights: Tensor) -> Route:
        """The route that mixes each slot's candidates by `weights` (slots, candidates)."""
        if self.sharing != "slot":
            raise ValueError("A mixture needs weights that belong to slots.")
        return [Slot(row, mix) for row, mix in zip(self.grid, weights, strict=True)]

    def extract(self, path: Sequence[int]) -> Model:
        """The fixed model of `path`, with a copy of its weights."""
        architecture = Architecture(self.candidates[choice] for choice in path)
        model = Model(architecture, self.config, self.vocabulary).to(self.logits)
        kept = [slot.blocks[0] for slot in self.single(path) if not slot.blocks[0].skips]
        state = {
            k: v for k, v in self.state_dict().items() if not k.startswith(("blocks.", "logits"))
        }
        model.load_state_dict(state | unnested_state(nn.ModuleList(kept), "blocks"))
        return model.train(self.training)


def _weights_key(block: Block, spec: BlockSpec) -> Hashable:
    """Equal for blocks that can use the same weights."""
    shapes = tuple((name, weight.shape) for name, weight in block.named_parameters())
    return block.family or spec, spec.encodes, shapes


def gumbel_like(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Finite float32 noise. Drawn on the CPU, so that a seed means the same on every device."""
    uniform = torch.rand(logits.shape, generator=generator, dtype=torch.float32)
    return to_device(-(-uniform.clamp(1e-20, 1 - 1e-7).log()).log(), logits)


def gumbel_softmax(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """Soft one-hot rows (slots, candidates), in float32 even under autocast."""
    return ((logits.float() + gumbel_like(logits, generator)) / temperature).softmax(-1)
