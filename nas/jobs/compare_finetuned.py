"""`compare` on a downstream task: the rows are parts of one pretrained model, each fine-tuned."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...evaluate.tasks.examples import Dataset
from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec, spell_blocks
from ..costs.budgets import RIVALS, budget_limit, replacements, rule_made, space_within
from ..runs.designs import Design
from ..runs.finetune_config import FinetuneSetup
from ..runs.new_run import NewRun
from ..runs.run import Result, Run
from ..trials.finetuning import FinetuningContext
from .compare import cost_table, timed_rows, train_and_report
from .finetune import open_context, prepare

Roles = dict[str, str]  # by a string with an `i` for each pretrained block that it lacks


def compare(
    run: NewRun,
    setup: FinetuneSetup,
    dataset: Dataset,
    given: Sequence[str],
    search: Run | None,
    seeds: int,
    rivals: list[str],
    random: int,
) -> Result:
    """Each of `given` is as `finetune.keep`."""
    config, _, _, pretrained, _ = prepared = prepare(setup, dataset)
    data = dataset.describe()
    asked: Result = {"architectures": list(given), "seeds": seeds, "add": rivals, "random": random}
    if finished := run.identify(config, data, weights=pretrained.fingerprint, **asked):
        return finished

    def architecture(kept: str) -> Architecture:
        return Architecture(pretrained.kept(kept).values())

    largest = [*map(architecture, given), *[setup.architecture] * ("full" in rivals)]
    context, warnings = open_context(run, prepared, dataset, largest, ranks=1)

    def plan() -> Result:
        roles = {_in_slots(kept, context): "given" for kept in given}
        found, missing = _rivals(context, architecture(given[0]), search, rivals, random, roles)
        for kept, role in found:
            if roles.setdefault(kept, role) != role:
                missing.append(f"The {role} model is {kept}, which is compared already.")
        designs = [(Design(architecture(kept), config.model), role) for kept, role in roles.items()]
        rows = zip(timed_rows(designs, context), roles, strict=True)
        return {
            "rows": [row | {"kept": kept} for row, kept in rows],
            "notes": missing,
            "warnings": warnings,
        }

    return train_and_report(run, context, plan, seeds, data, search)


def _rivals(
    context: FinetuningContext,
    first: Architecture,
    search: Run | None,
    names: Sequence[str],
    random: int,
    given: Iterable[str],
) -> tuple[list[tuple[str, str]], list[str]]:
    """Their strings with their roles, and notes on those that the budget has no room for.

    A rule-made string takes the earliest blocks that fit it, as in the search's race.
    """
    config, settings = context.config, context.config.search
    found = [(_in_slots(str(settings.baseline), context), "full")] * ("full" in names)
    if not (random or set(names) - {"full"}):
        return found, []
    table = cost_table(config, search, first, config.model.d_model, context.vocabulary)
    budget = budget_limit(table, settings)
    space = space_within(table, settings, table.ticks(first) if budget is None else budget, True)
    made, notes = rule_made(space.slots, space.allows, space.candidates), []
    for name in (name for name in names if name != "full"):
        roles = [RIVALS[name], *(replacements(space.candidates) if name == "shallower" else ())]
        own = [(space.spell(space.path(made[role])), role) for role in roles if role in made]
        notes += [] if own else [f"No {RIVALS[name]} model fits the budget."]
        found += own
    taken = {*given, *dict(found)}
    generator = np.random.default_rng(config.seed)
    paths = space.draw_distinct(random + len(taken), generator, space.uniform) if random else []
    drawn = [kept for kept in map(space.spell, paths) if kept not in taken][:random]
    if len(drawn) < random:
        notes.append(f"The budget leaves only {len(drawn)} other strings to draw from.")
    return found + [(kept, "random") for kept in drawn], notes


def _in_slots(kept: str, context: FinetuningContext) -> str:
    """The one spelling of `kept`, so that the same blocks are not trained twice."""
    blocks, slots = context.pretrained.kept(kept), len(context.pretrained.architecture)
    return spell_blocks(blocks.get(k, BlockSpec("i")) for k in range(slots))
