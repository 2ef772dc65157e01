"""A pruning's result in words: for the terminal, the report and the model's own README."""

import math
import re
from pathlib import Path

from ...evaluate.measure.speed import describe_speed, speed_warnings, timed_pair
from ..runs.results import PruneResult
from . import task_card
from .tables import in_runtime

_FASTER = 0.98  # of the original's time
_HEAVY_LOSS = 1.5  # times the original's perplexity
_GENERAL_EXCESS = 1.2  # how much more the general perplexity may rise than the user's
_ADAPTED = (
    "Healing trained on your text's own targets, so part of the gain is adaptation, from which the "
    "original would gain too."
)
_DROPPED = (
    "The last healing made it worse on held-out text, so the model from before is kept. A lower "
    "prune.heal.lr may help."
)


def title(result: PruneResult) -> str:
    # Only the name's last parts: a model gets shared, and a path is nobody else's business.
    parts = re.split(r"[/\\]", result.model)
    is_on_the_hub = len(parts) <= 2 and not Path(result.model).is_absolute()
    name = re.sub(r"[^\w./-]", "_", "/".join(parts) if is_on_the_hub else parts[-1])
    share = result.parameters_after / result.parameters_before
    return f"{name}, pruned to {share:.0%} of its weights"


def verdict(result: PruneResult) -> list[str]:
    """What it saves, what that costs, and what was cut."""
    sizes = f"Parameters go from {result.parameters_before:,} to {result.parameters_after:,}."
    if not result.masked:
        left = result.cache_bytes_after / result.cache_bytes_before
        sizes += f" The cache is {left:.2f} of the original's."
    scores = task_card.scores(result) if result.task else [_perplexities(result)]
    return [f"{_speed(result)} {sizes}", *scores, *_healing(result), _cuts(result)]


def _speed(result: PruneResult) -> str:
    timing = result.timing
    if not (speed := describe_speed(*timed_pair(timing))):
        return "The timings were too noisy to give a speed."
    work = "generated token" if result.metric == "decode" else "window"
    if result.task:
        size, lengths = result.timed["batch_size"], result.timed["lengths"]
        work = "text" if size == 1 else f"batch of {size} texts"
        work += f" of {sum(lengths) / len(lengths):.0f} tokens on average"
    is_faster = timing["median_ms"] < _FASTER * timing["baseline_ms"]
    start = "One" if is_faster else "It is no faster than the original: one"
    return f"{start} {work} takes {speed}{in_runtime(result.runtime)}."


def _perplexities(result: PruneResult) -> str:
    scored, before, after = result.scored, result.perplexity_before, result.perplexity_after
    return (
        f"{'Masked-token perplexity' if result.masked else 'Perplexity'} goes from {before:.2f} "
        f"to {after:.2f}, on {'the answers in ' * scored['chat']}{scored['windows']} windows of "
        f"{scored['window']} tokens of the {result.data['scored_on']} text, which had no part "
        "in the choice. On general text it goes from {perplexity_before:.2f} to "
        "{perplexity_after:.2f}.".format(**result.general)
    )


def _healing(result: PruneResult) -> list[str]:
    if not (healing := result.healing):
        return []
    adapted = [_ADAPTED] if healing["adapted"] else []
    if not healing["kept"]:
        return [_DROPPED, *adapted]
    if result.task:
        unhealed = result.metrics_unhealed[result.task_metric]
        return [f"Before {healing['steps']} steps of healing it was {unhealed:.3f}."]
    before, after = result.perplexity_before, result.perplexity_after
    unhealed = result.perplexity_unhealed
    text = f"Before healing it was {unhealed:.2f}"
    if not adapted and unhealed > max(before, after):
        regained = math.log(unhealed / after) / math.log(unhealed / before)
        text += f": {healing['steps']} steps won back {regained:.0%} of the lost log-perplexity"
    return [f"{text}.", *adapted]


def _cuts(result: PruneResult) -> str:
    """How many of each kind. The architecture has each one's place and size."""
    parts = []
    for verb, cuts in ("removed", result.removed), ("narrowed", result.narrowed):
        counts = [f"{len(layers)} {kind}" for kind, layers in cuts.items() if layers]
        parts += [f"{' and '.join(counts).replace('_', '-')} {verb}"] if counts else []
    return f"Sublayers: {'; '.join(parts)}."


def warnings(result: PruneResult) -> list[str]:
    sentences = task_card.warnings(result) if result.task else _language_warnings(result)
    return sentences + speed_warnings(*timed_pair(result.timing), "prune.repeats")


def _language_warnings(result: PruneResult) -> list[str]:
    sentences = []
    after = result.perplexity_after
    if after > _HEAVY_LOSS * result.perplexity_before:
        advice = "Heal for longer" if result.healing else "Add --heal 300"
        sentences.append(f"Much is lost. {advice}, or remove less.")
    rise = after / result.perplexity_before
    general = result.general["perplexity_after"] / result.general["perplexity_before"]
    if general > _GENERAL_EXCESS * max(1, rise):
        sentences.append(
            f"On general text the perplexity rises {general:.2f} times, and on yours {rise:.2f} "
            "times. If the model must do more than your text shows, give a more varied one"
            + (", or raise prune.own_text." if result.method == "narrow" else ".")
        )
    if new := sum(each["loops"] and not each["looped_before"] for each in result.answers):
        sentences.append(
            f"{new} of {len(result.answers)} sample answers now go round in a loop. See the "
            "report, and heal the model or remove less."
        )
    return sentences


def pruned_loading_lines(result: PruneResult, folder: str) -> str:
    if result.task:
        lines = task_card.loading_lines(result, folder)
        return lines or loading_lines("AutoModelForQuestionAnswering", result.stock, folder)
    auto = "AutoModelForMaskedLM" if result.masked else "AutoModelForCausalLM"
    return loading_lines(auto, result.stock, folder)


def loading_lines(auto: str, stock: bool, folder: str) -> str:
    given = repr(folder) + ("" if stock else ", trust_remote_code=True")
    return (
        f"from transformers import {auto}, AutoTokenizer\n\n"
        f"model = {auto}.from_pretrained({given})\n"
        f"tokenizer = AutoTokenizer.from_pretrained({given})"
    )


def readme(result: PruneResult) -> str:
    code = (
        "It is a stock model, with fewer or narrower layers."
        if result.stock
        else "Its layers differ, which the stock class cannot express. The code that is "
        "trusted here is the `modeling_*.py` in this folder, which needs only transformers. "
        "`parsearch.nas.load_pruned(folder)` loads the same without running it."
    )
    paragraphs = [
        f"# {title(result)}",
        "\n".join(f"- {sentence}" for sentence in result.verdict),
        "From inside this folder, or with its path in place of the dot:",
        f"```python\n{pruned_loading_lines(result, '.')}\n```",
        code,
        f"Its sublayers, where `s` is attention and `f` feed-forward: `{result.architecture}`",
        "The original's licence applies.",
    ]
    return "\n\n".join(paragraphs) + "\n"
