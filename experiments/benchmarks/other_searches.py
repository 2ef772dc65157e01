"""Searches without a supernet, in the same space and on the same held-out text."""

import time
from dataclasses import replace

import numpy as np
import optuna
import torch

from ...evaluate.data import load_corpus
from ...evaluate.measure.perplexity import sample_loss
from ...evaluate.tasks.causal import CausalLM
from ...evaluate.training.checkpointer import Checkpointer
from ...evaluate.training.trainer import Trainer
from ...nas import Config, load_config
from ...nas.costs.budgets import search_spaces
from ...nas.costs.space import Space
from ...nas.costs.table import CostTable
from ...nas.methods.racing import Race
from ...nas.methods.searcher import build_searchers, supernet_steps
from ...nas.trials.trial import TrialContext
from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec
from ...supernet import Model
from .harness import Record
from .ledger import CPU, scratch_workspace

_REPORTS = 9  # of a trial's held-out loss to the pruner, which keeps a third at 1, 3 and 9


def random_race(config: Config, table: CostTable, longer: float) -> Record:
    """The search's race, plain models included, on random strings and from random weights.

    Its rungs are `longer` times as long, for the time that no supernet takes.
    """
    settings, random = config.search, np.random.default_rng([7, config.seed])
    spaces = search_spaces(table, settings, config.widths)
    steps = round(longer * supernet_steps(config, spaces))
    config = load_config(config, {"search.steps": steps, "search.finish": 0})
    with scratch_workspace() as checkpointer:
        searchers = build_searchers(_context(config, checkpointer), spaces, config.seed)
        race = Race(searchers, settings.budget, "random")
        drawn = {
            width: space.draw_distinct(settings.race.entrants, random, space.even_blocks)
            for width, space in race.spaces.items()
        }
        return race.run(drawn).describe_race()


def tpe(config: Config, table: CostTable, seconds: float) -> Record:
    """Optuna's TPE, with its successive-halving pruner. The last trial may run over the time.

    `seconds` are of CPU time, so that a busy machine takes none of them away.
    """
    end = time.process_time() + seconds
    found = search_spaces(table, config.search, config.widths)
    spaces = {width: own[config.search.budget] for width, own in found.items()}
    with scratch_workspace() as checkpointer:
        context = _context(config, checkpointer)
    fitted, held_out = context.split(config.seed)

    def objective(trial: optuna.Trial) -> float:
        width = trial.suggest_categorical("width", list(spaces))
        architecture = _fill(trial, spaces[width])
        trial.set_user_attr("architecture", str(architecture))
        torch.manual_seed(config.seed)
        model = Model(architecture, config.model.at_width(width), context.vocabulary)
        trainer = Trainer(model, replace(fitted, recipe=config.train))
        for report in range(1, _REPORTS + 1):
            while trainer.steps_done < config.train.steps * report // _REPORTS:
                trainer.step()
            loss = sample_loss(model, held_out, config.search.judging_batches)
            trial.report(loss, report)
            if report < _REPORTS and trial.should_prune():
                raise optuna.TrialPruned
        return loss

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        # By default its first ten trials are random, and the time allows few more.
        sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=config.seed),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
    )
    while not study.trials or time.process_time() < end:
        study.optimize(objective, n_trials=1)
    best = study.best_trial
    return best.user_attrs | {"d_model": best.params["width"], "trials": len(study.trials)}


def _fill(trial: optuna.Trial, space: Space) -> Architecture:
    """A block for each slot. One that no longer fits is left out, so every trial is of use."""
    choices = [spec for spec in space.candidates if not spec.kind.skips]
    blocks: list[BlockSpec] = []
    for slot in range(space.slots):
        if not any(space.allows(Architecture([*blocks, spec])) for spec in choices):
            break
        name = trial.suggest_categorical(f"slot {slot}", list(map(str, choices)))
        if space.allows(longer := Architecture([*blocks, *Architecture(name)])):
            blocks = list(longer)
    return Architecture(blocks)


def _context(config: Config, checkpointer: Checkpointer) -> TrialContext:
    corpus = load_corpus(config.data)
    task = CausalLM(vocabulary=corpus.tokenizer.size)
    return TrialContext(config, {"train": corpus.tokens("train")}, task, CPU, checkpointer)
