"""What every block must get right, checked on a small random model in float64."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close

from ...search_spaces import Architecture, Arrangement, Block, Context, InputError, Span
from ...search_spaces.architecture import BlockSpec
from ...supernet import Memory, Model, ModelConfig, Supernet
from ...supernet.network import N
from ...supernet.weights import read_model, write_network
from ..streams import Stream

# From a block and one row (n, d) without padding, to the block's output (n, d).
Naive = Callable[[Block, Tensor], Tensor]

_LENGTH = 75  # several tiles of sparse attention, the last of them not full
_VOCABULARY = 11
_MOST_WEIGHTS = 10**7
_SHAPE = {"d_model": 8, "n_heads": 2, "d_inner": 12, "max_length": 80}


class Outcome(NamedTuple):
    model: str  # "decoder" or "encoder"
    check: str
    status: str  # "passed", "failed" or "skipped"
    detail: str = ""


def check_block(
    spec: BlockSpec, naive: Naive | None = None, **settings: object
) -> Iterator[Outcome]:
    """`settings` are those of `ModelConfig`. Without `naive`, a method of that name is used."""
    for model in "decoder", "encoder":
        try:
            config = ModelConfig.model_validate(_SHAPE | settings | {"encoder": model == "encoder"})
            spec.require_fit(config)
        except (InputError, ValueError) as error:
            yield Outcome(model, "all", "skipped", str(error))
            continue
        with torch.device("meta"):
            block = spec.build(config)
        if sum(weight.numel() for weight in block.parameters()) > _MOST_WEIGHTS:
            raise InputError(f"'{spec}' is too large to check. Give it smaller options.")
        checks = _Checks(spec, config, naive or getattr(spec.kind, "naive", None))
        if config.encoder:
            specific = [checks.padding]
        else:
            specific = [checks.later_tokens, checks.memory, checks.cache, checks.short_memory]
        if block.replayable:
            specific.append(checks.replay)
        for check in checks.formula, checks.gradients, *specific, checks.supernet, checks.storage:
            name = check.__name__.replace("_", " ")
            if check == checks.formula and checks.naive is None:
                yield Outcome(model, name, "skipped", "The block has no method 'naive'.")
                continue
            try:
                with torch.random.fork_rng([]):
                    torch.manual_seed(0)
                    check()
            except Exception as error:  # Whatever a block raises is a finding.
                detail = f"{check.__doc__} {type(error).__name__}: {error}"
                yield Outcome(model, name, "failed", detail)
            else:
                yield Outcome(model, name, "passed")


@torch.no_grad()
def _with_noise(network: N) -> N:
    """Add noise to the weights. Many start at 0 or 1, which would hide a mistake in their use."""
    for weight in network.double().parameters():
        weight.add_(torch.randn_like(weight), alpha=0.2)
    network.constrain()
    for weight in network.parameters():  # Exactly on a bound, the gradient may not exist.
        weight.add_(torch.randn_like(weight), alpha=1e-4)
    return network.eval()


class _Checks:
    """One method for each check. The user sees its name, and its docstring if it fails."""

    def __init__(self, spec: BlockSpec, config: ModelConfig, naive: Naive | None) -> None:
        self.spec = spec
        self.config = config
        self.naive = naive
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(_VOCABULARY, (2, _LENGTH), generator=generator)

    def _model(self) -> Model:
        blocks = Architecture([self.spec, BlockSpec("f"), self.spec])
        return _with_noise(Model(blocks, self.config, _VOCABULARY))

    def _alone(self) -> tuple[Block, Tensor, Callable[[], Tensor]]:
        """A block, an input, and a function that runs the block on that input."""
        network = _with_noise(Supernet([self.spec], 1, self.config, _VOCABULARY))
        x = torch.randn(2, _LENGTH, self.config.d_model, dtype=torch.float64, requires_grad=True)
        [[block]] = network.grid

        def run() -> Tensor:
            return block(x, Context(network.positions.place(x, _LENGTH, Span())))

        return block, x, run

    def formula(self) -> None:
        """Outputs and gradients must be those of the naive formula."""
        assert self.naive is not None
        block, x, run = self._alone()
        actual = run()
        expected = torch.stack([self.naive(block, row) for row in x])
        assert_close(actual, expected, atol=1e-5, rtol=1e-5)
        inputs = [x, *block.parameters()]
        upstream = torch.randn_like(actual)
        gradients = (
            torch.autograd.grad(y, inputs, upstream, materialize_grads=True)
            for y in (actual, expected)
        )
        assert_close(*gradients, atol=1e-4, rtol=1e-4)

    def gradients(self) -> None:
        """The gradient must be the slope of the output."""
        block, x, run = self._alone()
        upstream = torch.randn_like(x)
        inputs = [x, *block.parameters()]
        step = 1e-7  # of a central finite difference, along a random direction
        gradients = torch.autograd.grad(run(), inputs, upstream, allow_unused=True)
        moves = [
            (t, g, torch.randn_like(t))
            for t, g in zip(inputs, gradients, strict=True)
            if g is not None
        ]
        heights = []
        with torch.no_grad():
            for distance in step, -2 * step:
                for tensor, _, direction in moves:
                    tensor += distance * direction
                heights.append((run() * upstream).sum())
        slope = sum((gradient * direction).sum() for _, gradient, direction in moves)
        assert_close((heights[0] - heights[1]) / (2 * step), slope, atol=1e-4, rtol=1e-4)

    @torch.no_grad()
    def later_tokens(self) -> None:
        """No output may depend on a later token."""
        model = self._model()
        for cut in 1, 33, _LENGTH - 1:
            changed = torch.cat([self.tokens[:, :cut], (self.tokens[:, cut:] + 1) % _VOCABULARY], 1)
            assert_close(model(changed)[:, :cut], model(self.tokens)[:, :cut])

    @torch.no_grad()
    def padding(self) -> None:
        """A padded row must give what that row gives alone."""
        model = self._model()
        real = torch.arange(_LENGTH) < torch.tensor([[3], [41]])
        padded = model(self.tokens, arrangement=Arrangement(real))
        assert padded.isfinite().all(), "the padding's own outputs are not finite"
        for row, kept, output in zip(self.tokens, real, padded, strict=True):
            assert_close(output[kept], model(row[kept][None])[0])

    def memory(self) -> None:
        """Segments behind `context.past` must give what one pass does."""
        self._in_segments(cached=False)

    def cache(self) -> None:
        """Decoding with `context.cache` must give what one pass does."""
        self._in_segments(cached=True)

    @torch.no_grad()
    def _in_segments(self, cached: bool) -> None:
        model = self._model()
        memory = Memory(Span(_LENGTH), cached)
        parts = [
            model(part, memory) for part in self.tokens.split([1, 1, 5, 35, 1, 1, 29, 1, 1], 1)
        ]
        assert_close(torch.cat(parts, 1), model(self.tokens), atol=1e-6, rtol=1e-6)

    @torch.no_grad()
    def short_memory(self) -> None:
        """Past the end of the memory, training must carry what the cache does: see `Recurrent`."""
        model = self._model()
        outputs = [
            torch.cat([model(part, memory) for part in self.tokens[:, :30].split(5, 1)], 1)
            for memory in (Memory(Span(4)), Memory(Span(4), cached=True))
        ]
        assert_close(*outputs, atol=1e-6, rtol=1e-6)

    def replay(self) -> None:
        """With its state at fixed addresses, as in a CUDA graph, a step must give the same."""
        model = self._model()
        span = Span(0 if self.config.encoder else 20)
        replayed = Stream(model, span, replay=True)
        plain = Stream(model, span)
        for part in self.tokens.split([*[7] * 7, 5, *[7] * 3], 1):
            assert_close(replayed.hidden(part), plain.hidden(part), atol=1e-5, rtol=1e-5)

    @torch.no_grad()
    def supernet(self) -> None:
        """A one-hot supernet must equal the model that is taken from it."""
        candidates = list(dict.fromkeys([self.spec, *map(BlockSpec, "sfir")]))
        supernet = _with_noise(Supernet(candidates, 5, self.config, _VOCABULARY))
        path = [candidates.index(spec) for spec in (self.spec, BlockSpec("s"), self.spec)]
        path += [candidates.index(BlockSpec(letter)) for letter in "ir"]
        weights = torch.eye(len(candidates), dtype=torch.float64)[path]
        soft = supernet(self.tokens, route=supernet.mixture(weights))
        assert_close(soft, supernet.extract(path)(self.tokens))

    @torch.no_grad()
    def storage(self) -> None:
        """A model must give the same after it is saved and loaded."""
        model = self._model().float()
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            write_network(model, path, architecture=str(model.architecture))
            assert_close(read_model(path)(self.tokens), model(self.tokens), atol=0, rtol=0)
