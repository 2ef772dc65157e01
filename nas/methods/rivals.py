"""The rivals that `compare` adds: the full model, rule-made strings, and random ones."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ...evaluate.runtime.device import pick_device
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec, spell_blocks
from ..config.schema import Config
from ..costs.budgets import budget_limit, cache_limit, space_within
from ..costs.pricing import make_table, read_table
from ..costs.rules import (
    HYBRID,
    PLAIN,
    RIVALS,
    deepest_plain,
    hybrid_mixers,
    hybrids,
    replacements,
    rule_made,
)
from ..costs.table import CostTable
from ..runs.designs import Design, Designs
from ..runs.pretrained import PretrainedEncoder


def rival_names(config: Config, asked: Sequence[str]) -> list[str]:
    """The rivals `asked` for, with "all" spelled out. Refuses one that does not fit the task."""
    unfit = {"sandwich", "par"} if config.model.encoder_decoder else {"deep-encoder"}
    unfit |= {"plain"} if config.task_kind.finetunes else set()
    if wrong := unfit.intersection(asked):
        raise InputError(f"The rival '{min(wrong)}' is not for the task {config.task}.")
    if asked and config.model.encoder_decoder:
        config.require_search()
    in_all = set(RIVALS) - unfit - (set() if config.search.widths else {"plain"})
    if not hybrid_mixers(config.search):
        if "hybrid" in asked:
            raise InputError("A hybrid needs s, f and a mixer such as c or w in search.blocks.")
        in_all.discard("hybrid")
    return [name for name in RIVALS if name in asked or ("all" in asked and name in in_all)]


def add_rivals(
    given: Designs,
    names: Sequence[str],
    random: int,
    config: Config,
    pretrained: PretrainedEncoder | None,
) -> tuple[dict[Design, str], list[Design], list[str]]:
    """Each design's role; the plain Transformers among them; and notes on rivals that are missing.

    Within a `pretrained` encoder, a rule-made string takes the earliest blocks that fit it.
    """

    def design(blocks: Architecture | str, width: int = config.model.d_model) -> Design:
        if not pretrained:
            return Design(Architecture(blocks), config.model.at_width(width))
        # One spelling for the same blocks, so that they are not trained twice.
        kept, slots = pretrained.kept(str(blocks)), range(len(pretrained.architecture))
        spelled = spell_blocks(kept.get(slot, BlockSpec("i")) for slot in slots)
        return Design(Architecture(kept.values()), config.model, kept=spelled)

    titles = RIVALS | {"full": "full"} if pretrained else RIVALS  # It need not be interleaved.
    settings, wanted, strings = config.search, [titles[name] for name in names], []
    if "shallower" in names and not config.model.encoder_decoder:
        wanted += replacements(settings.candidates)
    designs = (design(d.kept) if d.kept else d._replace(chosen_width=None) for d in given.designs)
    roles = dict.fromkeys(designs, "given")
    rivals = {titles["full"]: [design(settings.baseline)]}
    if random or set(wanted) - set(rivals):
        first = given.designs[0]
        width = first.chosen_width or config.model.d_model
        table = _cost_table(given, config, width)
        budget, cache = budget_limit(table, settings), cache_limit(table, settings)
        limit = table.at_width(width).ticks(first.architecture) if budget is None else budget
        if random or pretrained:
            space = space_within(table.at_width(width), settings, limit, packed=True)

        def fits(width: int) -> Callable[[Architecture], bool]:
            within = partial(table.at_width(width).within, limit=limit, cache=cache)
            return space.allows if pretrained else within

        slots, source_slots = settings.slots, settings.source_slots
        rules = rule_made(slots, fits(config.model.d_model), settings.candidates, source_slots)
        for role, rule in rules.items():
            rivals[role] = [design(space.spell(space.path(rule)) if pretrained else rule)]
        rivals[PLAIN] = [
            design(plain, each)
            for each in (sorted({*config.widths, width}) if PLAIN in wanted else ())
            if (plain := deepest_plain(slots, fits(each), source_slots))
        ]
        if HYBRID in wanted:
            made = hybrids(table.at_width(width), settings, fits(width))
            rivals[HYBRID] = [design(hybrid, width) for hybrid in made.values()]
        if random:
            prior = space.even_blocks if settings.race.prior == "blocks" else space.uniform
            count, generator = random + len(roles) + 4, np.random.default_rng(config.seed)
            paths = space.draw_distinct(count, generator, prior)
            spell = space.spell if pretrained else space.architecture
            strings = [design(spell(path), width) for path in paths]

    notes = []
    for role in wanted:
        if not rivals.get(role):
            notes.append(f"No {role} model fits the budget.")
        for rival in rivals.get(role, []):
            if roles.setdefault(rival, role) != role and role != PLAIN:
                name = rival.kept or rival.architecture
                notes.append(f"The {role} model is {name}, which is compared already.")
    strings = [string for string in strings if string not in roles][:random]
    if len(strings) < random:
        notes.append(f"The budget leaves only {len(strings)} other strings to draw from.")
    return roles | dict.fromkeys(strings, "random"), rivals.get(PLAIN, []), notes


def _cost_table(given: Designs, config: Config, width: int) -> CostTable:
    """The search's cost table, measured anew if there is none. It also has prices at `width`."""
    widths, vocabulary = {"widths": (*config.widths, width)}, config.model.vocabulary or 1
    config = config.model_copy(update={"search": config.search.model_copy(update=widths)})
    if given.search:
        with suppress(InputError):  # The shapes, blocks or metric may have changed since.
            return read_table(given.search.folder, config, vocabulary)
    return make_table(config, vocabulary, pick_device(config.device), given.designs[0].architecture)
