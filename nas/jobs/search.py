"""The `search` command, in the order in which it runs.

1. Check that the supernet fits in memory.
2. Price the blocks. The prices and the budget give the space of allowed paths.
3. For each seed, train a supernet, take its best paths, and choose among them by successive
   halving, which the settings and reports call the race.
4. Time the winner beside the baseline, and write the run.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...evaluate.data import Corpus
from ...evaluate.measure.memory import Footprint, model_footprint, training_footprint
from ...evaluate.measure.perplexity import sample_loss
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.files import atomic
from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.world import World
from ...evaluate.tasks.base import Task
from ...evaluate.tasks.examples import Dataset
from ...search_spaces import Architecture, InputError
from ...supernet import Supernet
from ...supernet.network import Route
from ...supernet.weights import inherit, write_network
from ..config.schema import Config
from ..costs.budgets import price, rule_made, search_space
from ..costs.pricing import make_table, read_table, table_warnings
from ..costs.space import Space, SupernetPath
from ..costs.table import CostTable
from ..methods.gumbel import SoftMixture
from ..methods.halving import Entrant, race, total_steps
from ..methods.phases import Alternation, Method
from ..methods.single_path import SinglePaths
from ..reporting import verdict
from ..reporting.report import write_search
from ..runs.finetune_config import FinetuneSetup
from ..runs.new_run import NewRun
from ..runs.pretrained import PretrainedEncoder
from ..runs.run import Result
from ..trials.pool import TrialRunner
from ..trials.trial import Rung, TrialContext, split_text
from .common import (
    open_checkpointer,
    provenance,
    require_memory,
    save_choice,
    text_task,
    time_architectures,
)
from .finetune import prepare

_SUPERNET = "supernet"  # the origin of an entrant that the supernet proposed


class _Outcome(NamedTuple):
    """What the search with one seed leaves."""

    result: Result
    metrics: list[Result]
    supernet: Supernet


def search_text(
    run: NewRun, config: Config, corpus: Corpus, data: Result, seeds: int, costs: str | Path | None
) -> Result:
    """Search from scratch, on a corpus."""
    task = text_task(config, corpus.tokenizer)
    return _search(run, config, task, corpus.tokens("train"), data, seeds, costs)


def search_downstream(
    run: NewRun, setup: FinetuneSetup, dataset: Dataset, seeds: int, costs: str | Path | None
) -> Result:
    """Search for the blocks of a pretrained encoder to keep, on a downstream task."""
    config, task, rows, pretrained, head = prepare(setup, dataset)
    data = dataset.describe()
    if finished := run.identify(config, data, seeds=seeds, weights=pretrained.fingerprint):
        return finished
    if len(rows) < 2:
        raise InputError("A search needs two training examples at least.")
    return _search(run, config, task, rows, data, seeds, costs, pretrained, head.warnings)


def _search(
    run: NewRun,
    config: Config,
    task: Task,
    text: Any,
    data: Result,
    seeds: int,
    costs: str | Path | None,
    pretrained: PretrainedEncoder | None = None,
    warnings: Sequence[str] = (),
) -> Result:
    started = time.perf_counter()
    device = pick_device(config.device)

    _check_fit(config, task, text, device, run.world)
    given = None if costs is None else read_table(Path(costs), config, task.vocabulary)
    checkpointer = open_checkpointer(run, config, device)
    context = TrialContext(config, {"train": text}, task, device, checkpointer)

    table = _price_blocks(context, given, costs)
    space = search_space(table, config.search)
    chosen, by_seed = _search_each_seed(context, space, seeds, pretrained)

    def publish() -> Result:
        result = chosen.result | _against_baseline(chosen.result, context, table) | {"data": data}
        if seeds > 1:
            result["agreement"] = verdict.agreement(by_seed)
        origin = provenance(run, config, device)
        result["verdict"] = verdict.verdict(result)
        result["warnings"] = [
            *verdict.warnings(result, space, table.hardware == origin["hardware"]),
            *table_warnings(table, origin["hardware"]),
            *warnings,
            *checkpointer.warnings,
        ]
        _save(run, result, config, chosen, table)
        return run.finish(result | {"seconds": time.perf_counter() - started} | origin)

    return run.world.on_rank0(publish)


def _check_fit(config: Config, task: Task, text: Any, device: torch.device, world: World) -> None:
    """Refuse too small a corpus, or too large a model, before anything is timed or trained."""
    split_text(task, text, config, config.seed)
    vocabulary = task.vocabulary
    require_memory(search_footprint(config, vocabulary, world.size), "The supernet", device, world)
    if config.search.method == "race" and config.search.race.first_round:
        entrant = model_footprint(config.search.baseline, config.model, vocabulary, config.train, 1)
        require_memory(entrant, "An entrant of the race", device, world)


def search_footprint(config: Config, vocabulary: int, ranks: int) -> Footprint:
    with torch.device("meta"):
        supernet = build_supernet(config, vocabulary)
    if config.search.method == "par":
        route = supernet.mixture(supernet.logits)
    elif config.search.within:
        route = supernet.single([supernet.candidates.index(s) for s in config.search.baseline])
    else:  # Paths differ in size. One that cycles through the candidates is about average.
        blocks = [k for k, spec in enumerate(supernet.candidates) if not spec.kind.skips]
        route = supernet.single([blocks[slot % len(blocks)] for slot in range(len(supernet.grid))])
    return training_footprint(supernet, route, config.supernet_recipe, ranks)


def build_supernet(config: Config, vocabulary: int) -> Supernet:
    settings = config.search
    model = config.model.model_copy(update={"norm": settings.norm or config.model.norm})
    sharing: Any = "slot" if settings.method == "par" or settings.within else "role"
    return Supernet(settings.candidates, settings.slots, model, vocabulary, sharing, settings.menu)


def _price_blocks(
    context: TrialContext, given: CostTable | None, given_path: str | Path | None
) -> CostTable:
    """The given cost table or a new one. A resumed run keeps the table that it began with."""
    checkpointer = context.checkpointer

    def compute() -> Result:
        table = given or make_table(context.config, context.vocabulary, context.device)
        return table.model_dump(mode="json")

    stored = checkpointer.once("setup-costs", lambda: checkpointer.world.on_rank0(compute))
    table = CostTable.model_validate(stored)
    if given and given != table:
        raise InputError(
            f"Cannot resume {checkpointer.folder}: it began with another cost table than "
            f"{given_path}."
        )
    return table


def _search_each_seed(
    context: TrialContext, space: Space, seeds: int, pretrained: PretrainedEncoder | None
) -> tuple[_Outcome, list[Result]]:
    """The outcome of the first seed to find the commonest architecture, and each seed's result."""
    results = []
    outcomes: dict[str, _Outcome] = {}  # by architecture
    for seed in range(context.config.seed, context.config.seed + seeds):
        searcher = Searcher(context, space, seed, pretrained)
        found = searcher.run()
        results.append(found)
        outcomes.setdefault(
            found["architecture"], _Outcome(found, searcher.metrics, searcher.supernet.cpu())
        )
        del searcher  # Free its memory before the next supernet is built.
    [(commonest, _)] = Counter(found["architecture"] for found in results).most_common(1)
    return outcomes[commonest], results


class Searcher:
    """One seed's search. It reads only the training text, part of which it holds out."""

    def __init__(
        self,
        context: TrialContext,
        space: Space,
        seed: int,
        pretrained: PretrainedEncoder | None = None,
    ) -> None:
        self.context, self.config, self.space, self.seed = context, context.config, space, seed
        self.checkpointer, self.world = context.checkpointer, context.checkpointer.world
        self.fitted, self.held_out = context.split(seed)
        settings = self.config.search
        torch.manual_seed(seed)
        self.supernet = build_supernet(self.config, context.vocabulary).to(context.device)
        if pretrained:
            sources = ((block, k) for k, row in enumerate(self.supernet.grid) for block in row)
            inherit(self.supernet, sources, pretrained.body())
        self.method: Method = (
            SoftMixture(self.supernet, space, settings.par, seed)
            if settings.method == "par"
            else SinglePaths(self.supernet, space, settings.race, seed)
        )
        self.alternation = Alternation(self.method, self.fitted, self.held_out, self.world)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The supernet's log. It ends before the planned last step if the method converged."""
        return self.alternation.metrics

    def run(self) -> dict[str, Any]:
        started = time.perf_counter()
        ranked = self.train_supernet()
        trained = time.perf_counter()
        standings = self.race(ranked)
        times = {"supernet": trained - started, "race": time.perf_counter() - trained}
        return self._describe(ranked[0], standings) | {"times": times}

    def train_supernet(self) -> list[SupernetPath]:
        """Returns the paths that the supernet proposes, its first choice first."""
        name = f"search-{self.seed}"
        with Bar("supernet", self.alternation.steps) as bar:
            self.checkpointer.run_loop(name, self.alternation, bar)
        self.alternation.trainer.optimizer.state.clear()  # It is twice the size of the supernet.
        return [tuple(path) for path in self.checkpointer.once(name, self._propose)]

    def _propose(self) -> list[SupernetPath]:
        """A mixture's most probable path, or the single-path shortlist by held-out loss."""
        if not isinstance(self.method, SinglePaths):
            return self.space.best(self.method.logits())
        ranked = sorted(self.method.shortlist(), key=self.path_loss)
        # Paths that use the same weights in the same order hardly differ, so only the best stays.
        kinds: dict[object, SupernetPath] = {}
        for path in ranked:
            kinds.setdefault(tuple(self.supernet.owners[choice] for choice in path), path)
        return list(kinds.values())

    def race(self, proposals: Iterable[SupernetPath]) -> list[Entrant]:
        """Successive halving of the best proposals and the rule-made strings. Winner first."""
        settings, space = self.config.search, self.space
        paths = list(proposals)[: settings.race.entrants]
        if settings.method == "par" or not settings.race.first_round:
            return [Entrant(paths[0], _SUPERNET)]
        origins = dict.fromkeys(paths, _SUPERNET)
        for name, architecture in rule_made(space.slots, space.allows, space.candidates).items():
            path = space.path(architecture)
            origins[path] = f"{origins[path]} and {name}" if path in origins else name
        first = max(1, round(settings.race.first_round * self.alternation.steps))
        entrants = [Entrant(path, origin) for path, origin in origins.items()]
        return self._successive_halving(entrants, first)

    def _successive_halving(self, entrants: list[Entrant], first: int) -> list[Entrant]:
        """Each rung runs one trial for every entrant that is left. The first has `first` steps.

        All entrants start from the supernet's weights, and train on the same batches.
        """
        names = {entrant: f"race-{self.seed}-{k}" for k, entrant in enumerate(entrants, 1)}
        paths = {name: entrant.path for entrant, name in names.items()}

        def trials(running: list[Entrant], until: int) -> list[Rung]:
            return [
                Rung(
                    name=f"{names[entrant]}-to-{until}",
                    entrant=names[entrant],
                    architecture=str(self.space.architecture(entrant.path)),
                    seed=self.seed,
                    steps=until - entrant.steps,
                    first=first,
                    until=until,
                )
                for entrant in running
            ]

        def write_start_weights(trial: Any) -> None:
            model = self.supernet.extract(paths[trial.entrant])
            with atomic(trial.start_file(self.checkpointer)) as temporary:
                write_network(model, temporary, architecture=trial.architecture)

        def run_rung(running: list[Entrant], until: int) -> list[float | None]:
            results = runner.run(trials(running, until), bar, write_start_weights)
            return [result["loss"] for result in results]

        def retire(entrant: Entrant) -> None:
            self.world.on_rank0(lambda: self.checkpointer.discard(names[entrant]))

        total = total_steps(len(entrants), first)
        first_rung = trials(entrants, first)
        with TrialRunner(self.context, first_rung) as runner, Bar("race", total) as bar:
            return race(entrants, first, run_rung, retire)

    def path_loss(self, path: SupernetPath) -> float:
        """The held-out loss of `path` with the supernet's weights."""
        return self._held_out_loss(self.supernet.single(path))

    def _held_out_loss(self, route: Route) -> float:
        count = self.config.search.judging_batches
        return sample_loss(self.supernet, self.held_out, count, route, self.world)

    def _describe(self, choice: SupernetPath, standings: list[Entrant]) -> dict[str, Any]:
        """This seed's result. `choice` is the supernet's first choice, which may have lost."""
        space = self.space
        winner = standings[0]
        probabilities = self.method.probabilities()

        def priced(path: Iterable[int]) -> dict[str, Any]:
            architecture = space.architecture(path)
            costs = price(space.table, architecture, self.config.search)
            kept = {"kept": space.spell(path)} if self.config.search.within else {}
            return {"architecture": str(architecture)} | costs | kept

        losses = {"discrete": self.path_loss(winner.path)}
        if isinstance(self.method, SoftMixture):
            weights = torch.from_numpy(probabilities).to(self.supernet.logits)
            losses["soft"] = self._held_out_loss(self.supernet.mixture(weights))
        return priced(winner.path) | {
            "origin": winner.origin,
            "supernet_choice": str(space.architecture(choice)),
            "argmax": str(space.architecture(probabilities.argmax(1))),
            "supernet_loss": losses,
            "seed": self.seed,
            "steps": self.metrics[-1]["step"],
            "converged": self.metrics[-1]["step"] < self.alternation.steps,
            "race": [
                priced(e.path) | {"origin": e.origin, "steps": e.steps, "losses": e.losses}
                for e in standings
                if e.losses
            ],
            "candidates": [{"block": str(s), "name": s.kind.name} for s in space.candidates],
            "path": list(winner.path),
            "probabilities": probabilities.tolist(),
            "logits": self.method.logits().tolist(),
        }


def _against_baseline(found: Result, context: TrialContext, table: CostTable) -> Result:
    """Time the winner beside the baseline, and record what the search was asked for."""
    config = context.config
    pair = [Architecture(found["architecture"]), config.search.baseline]
    timing, baseline = time_architectures(pair, config, context.vocabulary, context.device)
    return {
        "task": config.task,
        "method": config.search.method,
        "baseline": str(config.search.baseline),
        "budget": config.search.budget,
        "cache_budget": config.search.cache_budget,
        "metric": table.metric,
        "table_check": table.check,
        "timing": timing.beside(baseline),
        "undecided": verdict.undecided_slots(found["probabilities"]),
    }


def _save(run: NewRun, result: Result, config: Config, chosen: _Outcome, table: CostTable) -> None:
    draft = run.publishing(config, chosen.metrics)
    save_choice(draft, result, table)
    supernet = chosen.supernet
    with atomic(draft / "checkpoint" / "supernet.safetensors") as temporary:
        write_network(supernet, temporary, blocks=config.search.blocks, sharing=supernet.sharing)
    write_search(draft, result, config, chosen.metrics, table)
