"""What a search found, and what to be wary of, in words."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...evaluate.measure.latency import describe_speed, speed_warnings, timed_pair
from ...evaluate.tasks.registry import finetuning_tasks
from ...search_spaces import Architecture
from ..config.search import Budget
from ..costs.space import Space
from ..runs.results import SearchResult
from ..runs.run import Result
from .tables import in_runtime, with_width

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
    """What to use, what it saves, why it was chosen, and how far it is trained."""
    sentences = [_what(result), _saving(result), _reason(result)]
    if result.plain and result.plain != result.rivals[0] and not _is_result(result.plain, result):
        sentences.append(_against_plain(result.plain))
    if result.agreement:
        runs = result.agreement["runs"]
        votes = sum(with_width(run) == result.headline for run in runs)
        counts = [run["attention"] for run in runs]
        sentences.append(
            f"{votes} of {len(runs)} seeds chose it. Their strings have {min(counts)} to "
            f"{max(counts)} attention blocks."
        )
    if result.model:
        return [
            *sentences,
            f"It is trained, with a loss of {result.loss:.3f} on the validation text. How much "
            "loss the saving costs, 'parsearch compare' shows by training from scratch.",
        ]
    command = "finetune" if result.task in finetuning_tasks() else "compare"
    return [*sentences, f"It has not been trained in full yet: 'parsearch {command}' does that."]


def blocks_in_words(architecture: Architecture) -> str:
    """Such as "3 blocks (2 c for short convolution, 1 f for feed-forward)"."""
    counts = Counter(spec.kind for spec in architecture).most_common()
    kinds = ", ".join(f"{count} {kind.letter} for {kind.name}" for kind, count in counts)
    return f"{len(architecture)} block{'s' * (len(architecture) != 1)} ({kinds})"


def _what(result: SearchResult) -> str:
    architecture = Architecture(result.architecture)
    width = f" of width {result.d_model}" if result.widths else ""
    sentence = f"Use {result.kept or result.headline}: {blocks_in_words(architecture)}{width}."
    if result.kept:
        sentence += f" Each i is a slot left empty. Without them it is {architecture}."
    return sentence


def _saving(result: SearchResult) -> str:
    baseline = result.baseline + (f"@{result.baseline_d_model}" if result.widths else "")
    metric = _METRICS.get(result.metric, result.metric) + in_runtime(result.runtime)
    budget = "" if result.budget is None else f", within the budget of {result.budget}"
    if isinstance(result.budget, str) and (parsed := Budget.parse(result.budget)).of_blocks:
        budget = f", within the budget of {float(parsed.amount):.0%} for its blocks"
    speed = describe_speed(*timed_pair(result.timing))
    sentence = (
        f"It costs {result.cost:.3f} of the ordinary Transformer {baseline}, in {metric}{budget}. "
    )
    sentence += f"Timed side by side here, it takes {speed}." if speed else _NO_SPEED
    if result.cache is not None and result.metric != "cache":
        limit = result.cache_budget
        within = "" if limit is None else f", within the cache budget of {limit}"
        sentence += f" Its KV cache is {result.cache:.3f} of that model's{within}."
    return sentence


def _reason(result: SearchResult) -> str:
    if not result.race:
        return _without_race(result)
    race = f"a race of {len(result.race)} short trainings"
    if not result.rivals:
        return f"It had the lowest loss in {race}. No rule-made model was in it."
    if chosen := [rule for rule in result.rivals if _is_result(rule, result)]:
        sentence = (
            f"The search found nothing better than this model, which a fixed rule gives "
            f"({chosen[0]['origin']})."
        )
        if _is_result(result.race[0], result):
            return f"{sentence} It had the lowest loss in {race}."
        return f"{sentence} In {race}, the best was {_name(result.race[0])}{_tie(chosen[0])}"
    rule = result.rivals[0]
    name = f"the best model that a fixed rule gives, {_name(rule)} ({rule['origin']})"
    if rule["lead"] is None:
        return f"It had the lowest loss in {race}, in which {name}, diverged."
    return (
        f"In {race}, its loss was {rule['lead'] / rule['loss']:.1%} lower than that of {name}, "
        "which is more than the noise."
    )


def _tie(rule: Result) -> str:
    if rule["lead"] is None:
        return ", and diverged."
    lead, noise = rule["lead"] / rule["loss"], rule["noise"] / rule["loss"]
    return f", by {lead:.1%} of the loss, which is within the noise of {noise:.1%}."


def _against_plain(plain: Result) -> str:
    """Without a figure: early in a race, a plain model trails by more than it does in the end."""
    fate = "diverged" if plain["loss"] is None else "did worse"
    return f"The best plain Transformer within the budget, {_name(plain)}, {fate} in the race."


def _without_race(result: SearchResult) -> str:
    if result.method == "race":
        return "It is the supernet's first choice; there was no race."
    stop = f" The search converged at step {result.steps}." if result.converged else ""
    if result.argmax == result.architecture:
        within = ", as far as the budget allows" if result.packed else ""
        return f"It is each slot's likeliest block{within}.{stop}"
    argmax = result.model_copy(update={"architecture": result.argmax}).headline
    return f"It is the likeliest string within the budget; the argmax is {argmax}.{stop}"


def _name(entrant: Result) -> str:
    return entrant.get("kept") or with_width(entrant)


def _is_result(entrant: Result, result: SearchResult) -> bool:
    return _name(entrant) == (result.kept or result.headline)


def left_out(result: SearchResult, missing: Sequence[int]) -> list[str]:
    """Notes on the `missing` widths, and on plain models that were not in the race."""
    if not result.widths:
        return []
    notes = []
    if missing:
        notes.append(f"Nothing fits the budget at the width {' or '.join(map(str, missing))}.")
    if result.race and not result.plain:
        notes.append(
            "No plain Transformer was in the race: that needs s and f in search.blocks, and a "
            "budget with room for both."
        )
    return notes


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
