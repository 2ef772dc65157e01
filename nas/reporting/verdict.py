"""What a search found, and what to be wary of, in words."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...evaluate.measure.latency import describe_speed, speed_warnings, timed_pair
from ...evaluate.tasks.registry import finetuning_tasks
from ...search_spaces import Architecture
from ..config.schema import Config
from ..costs.space import Space
from ..runs.results import SearchResult
from ..runs.run import Result
from .tables import beats_plain, in_runtime, with_width

_CLEAR_LEAD = 0.1  # of a slot's likeliest block over the next
_TIMING_SLACK = 1.05
_NO_SPEED = "The timings here were too noisy to say how fast it is."
_METRICS = {"flops": "FLOPs", "cache": "cache size", "decode": "decoding time"}


def undecided_slots(probabilities: Sequence[Sequence[float]]) -> list[int]:
    """The slots, counted from 1, in which no block has a clear lead."""
    ranked = np.sort(probabilities)
    return (np.flatnonzero(ranked[:, -1] - ranked[:, -2] < _CLEAR_LEAD) + 1).tolist()


def agreement(results: Sequence[Result], with_widths: bool) -> Result:
    """For each slot, the share of the seeds that chose its commonest block."""
    paths = np.array([result["path"] for result in results])
    slots = [Counter(column).most_common(1)[0][1] / len(results) for column in paths.T]
    runs = [
        {key: result[key] for key in ("seed", "architecture", "cost", "origin")}
        | ({"d_model": result["d_model"]} if with_widths else {})
        | {"attention": Architecture(result["architecture"]).attention_count}
        for result in results
    ]
    # Slots that every seed leaves empty would flatter the mean.
    used = [
        share
        for share, column in zip(slots, paths.T, strict=True)
        if any(Architecture(results[0]["candidates"][choice]["block"]) for choice in column)
    ]
    return {"runs": runs, "slots": slots, "mean": float(np.mean(used or [1.0]))}


def verdict(result: SearchResult) -> list[str]:
    architecture = Architecture(result.architecture)
    speed = describe_speed(*timed_pair(result.timing))
    timed = f"Timed side by side here, it takes {speed}." if speed else _NO_SPEED
    budget = "" if result.budget is None else f", within the budget of {result.budget}"
    width, baseline = "", result.baseline
    if result.widths:
        width = f"has the width {result.d_model}, "
        baseline += f"@{result.baseline_d_model}"
    metric = _METRICS.get(result.metric, result.metric) + in_runtime(result.runtime)
    sentences = [
        f"It {width}attends in {architecture.attention_count} of {len(architecture)} blocks, and "
        f"costs {result.cost:.3f} of {baseline} in {metric}{budget}. {timed}",
        _origin(result),
    ]
    if result.cache is not None and result.metric != "cache":
        limit = result.cache_budget
        within = "" if limit is None else f", within the cache budget of {limit}"
        sentences[0] += f" Its cache is {result.cache:.3f} of the baseline's{within}."
    if result.agreement:
        runs = result.agreement["runs"]
        votes = sum(with_width(run) == result.headline for run in runs)
        counts = [run["attention"] for run in runs]
        sentences.append(
            f"{votes} of {len(runs)} seeds chose it. Their strings have {min(counts)} to "
            f"{max(counts)} attention blocks."
        )
    if result.kept:
        sentences.append(f"Each i is a slot left empty. Without them it is {architecture}.")
    if result.plain:
        sentences.append(_against_plain(result.plain, with_width(result.race[0])))
    command = "finetune" if result.task in finetuning_tasks() else "compare"
    return [*sentences, f"It has not been trained in full yet: 'parsearch {command}' does that."]


def _against_plain(plain: Result, winner: str) -> str:
    name = with_width(plain)
    if name == winner:
        return f"Nothing beat the best plain Transformer: use {name}."
    if plain["lead"] is None:
        return f"The best plain Transformer, {name}, diverged in the race."
    lead = f"{plain['lead'] / plain['loss']:.1%}"
    if beats_plain(plain):
        return (
            f"In the race its loss was {lead} lower than that of the best plain Transformer, "
            f"{name}, which is more than the noise."
        )
    noise = "unknown" if plain["noise"] is None else f"{plain['noise'] / plain['loss']:.1%}"
    return (
        f"Nothing beat the best plain Transformer beyond the noise, so use {name}. The race's best "
        f"leads it by {lead}, and the noise is {noise}."
    )


def left_out(result: SearchResult, config: Config) -> list[str]:
    """Notes on the widths and the plain models that were not in the race."""
    if not result.widths:
        return []
    notes = []
    if missing := sorted(set(config.widths) - {row["d_model"] for row in result.widths}):
        notes.append(f"Nothing fits the budget at the width {' or '.join(map(str, missing))}.")
    if result.race and not result.plain:
        notes.append(
            "No plain Transformer was in the race: that needs s and f in search.blocks, and a "
            "budget with room for both."
        )
    return notes


def _origin(result: SearchResult) -> str:
    def named(architecture: str) -> str:
        return result.model_copy(update={"architecture": architecture}).headline

    if result.race:
        same = result.supernet_choice == result.architecture
        won = "It won" if with_width(result.race[0]) == result.headline else "It comes from"
        return (
            f"{won} a race of {len(result.race)} short trainings. Proposed by: "
            f"{result.origin}. The supernet's first choice was "
            f"{'the same' if same else named(result.supernet_choice)}."
        )
    if result.method == "race":
        return "It is the supernet's first choice; there was no race."
    stop = f" The search converged at step {result.steps}." if result.converged else ""
    if result.argmax == result.architecture:
        return f"It is each slot's likeliest block.{stop}"
    return (
        f"It is the likeliest string within the budget; the argmax is {named(result.argmax)}.{stop}"
    )


def warnings(result: SearchResult, space: Space, timed_like_table: bool) -> list[str]:
    sentences = []
    architecture = Architecture(result.architecture)
    if not architecture.mixer_count:
        sentences.append("The result has no attention, so each prediction rests on one token.")
    elif not architecture.attention_count:
        sentences.append(
            "The result has no attention, so it may copy poorly from its context. 'parsearch "
            "compare' measures that as recall."
        )
    if (slots := result.undecided) and not result.race:  # A race decides among close ones.
        which = f"slot{'s' if len(slots) > 1 else ''} {', '.join(map(str, slots))}"
        sentences.append(
            f"The search is undecided in {which}, where no block leads by {_CLEAR_LEAD:.0%}. "
            "Search for longer."
        )
    timing = result.timing
    if noisy := speed_warnings(*timed_pair(timing), "profile.repeats"):
        sentences += noisy
    elif space.limit is not None and timed_like_table:
        whole = space.table.whole(Architecture(result.baseline))
        measured = timing["median_ms"] / timing["baseline_ms"] * whole
        if measured > _TIMING_SLACK * space.limit:
            sentences.append(
                f"Timed again, the result is {measured / space.limit - 1:.0%} over the budget, "
                "though the table puts it within. Search on a quiet machine, or lower the budget."
            )
    for point in result.front:
        budget, ours = point["budget"], point["timing"]
        is_timed = timed_like_table and isinstance(budget, float) and budget != result.budget
        if is_timed and (share := ours["median_ms"] / ours["baseline_ms"]) > _TIMING_SLACK * budget:
            sentences.append(f"Timed again, the result for the budget {budget} takes {share:.2f}.")
    grains = (space.table, space.grain), (space.table.of_cache, space.cache_grain)
    if steps := [table.describe(grain) for table, grain in grains if grain > 1]:
        sentences.append(
            f"With so many blocks, the probabilities are estimates, from a grid with steps up to "
            f"{' and '.join(steps)}. The costs are exact, but the likeliest string may be missed."
        )
    return sentences
