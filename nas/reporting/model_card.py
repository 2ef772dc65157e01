"""A pruning's result in words: for the terminal, the report and the model's own README."""

import math
import re

from ...evaluate.measure.speed import describe_speed, speed_warnings, timed_pair
from . import task_card
from .tables import Record, in_runtime

_HEAVY_LOSS = 1.5  # times the original's perplexity
_GENERAL_EXCESS = 1.2  # how much more the general perplexity may rise than the user's


def verdict(result: Record) -> list[str]:
    has_task = "task" in result
    speed = describe_speed(*timed_pair(result["timing"]))
    work = "generated token" if result["metric"] == "decode" else "window"
    if has_task:
        size, lengths = result["timed"]["batch_size"], result["timed"]["lengths"]
        work = "text" if size == 1 else f"batch of {size} texts"
        work += f" of {sum(lengths) / len(lengths):.0f} tokens on average"
    timed = (
        f"One {work} takes {speed}{in_runtime(result)}."
        if speed
        else "The timings were too noisy to give a speed."
    )
    sizes = f"Parameters go from {result['parameters_before']:,} to {result['parameters_after']:,}."
    if not result["masked"]:
        left = result["cache_bytes_after"] / result["cache_bytes_before"]
        sizes += f" The cache is {left:.2f} of the original's."
    scores = task_card.scores(result) if has_task else [_perplexities(result)]
    remedies = task_card.remedies(result) if has_task else _remedies(result)
    return [_cuts(result), *scores, f"{timed} {sizes}", *remedies]


def _perplexities(result: Record) -> str:
    scored, before, after = (result[k] for k in ("scored", "perplexity_before", "perplexity_after"))
    return (
        f"{'Masked-token perplexity' if result['masked'] else 'Perplexity'} goes from {before:.2f} "
        f"to {after:.2f}, on {'the answers in ' * scored['chat']}{scored['windows']} windows of "
        f"{scored['window']} tokens of the {result['data']['scored_on']} text, which had no part "
        "in the choice. On general text it goes from {perplexity_before:.2f} to "
        "{perplexity_after:.2f}.".format(**result["general"])
    )


def _remedies(result: Record) -> list[str]:
    before, after, unhealed = (result[f"perplexity_{k}"] for k in ("before", "after", "unhealed"))
    sentences = []
    if result["healing"] and result["healing"].get("adapted"):
        sentences.append(
            f"Before healing it was {unhealed:.2f}. Healing trained on your text's own targets, so "
            "part of the gain is adaptation, from which the original would gain too."
        )
    elif result["healing"] and unhealed > before:
        sentences.append(
            f"Before healing it was {unhealed:.2f}: {result['healing']['steps']} steps won back "
            f"{math.log(unhealed / after) / math.log(unhealed / before):.0%} of the lost "
            "log-perplexity."
        )
    if free := result.get("without_stock"):
        sentences.append(
            f"Without --stock, the same budget gives {free['perplexity']:.2f} in place of "
            f"{unhealed:.2f}, before any healing."
        )
    return sentences


def _cuts(result: Record) -> str:
    def listed(cuts: Record) -> str:
        by_kind = ((kind.replace("_", "-"), ", ".join(map(str, own))) for kind, own in cuts.items())
        return "; ".join(f"{kind} {layers or 'none'}" for kind, layers in by_kind)

    text = f"Removed, by layer from 0: {listed(result['removed'])}."
    narrowed = result.get("narrowed", {})
    return f"{text} Narrowed: {listed(narrowed)}." if any(narrowed.values()) else text


def warnings(result: Record) -> list[str]:
    found = task_card.warnings(result) if "task" in result else _of_language(result)
    return found + speed_warnings(*timed_pair(result["timing"]), "prune.repeats")


def _of_language(result: Record) -> list[str]:
    found = []
    after = result["perplexity_after"]
    if after > _HEAVY_LOSS * result["perplexity_before"]:
        advice = "Heal for longer" if result["healing"] else "Add --heal 300"
        found.append(f"Much is lost. {advice}, or remove less.")
    if after > result["perplexity_unhealed"]:
        found.append("Healing made the perplexity worse. Lower prune.heal.lr, or leave it out.")
    rise = after / result["perplexity_before"]
    general = result["general"]["perplexity_after"] / result["general"]["perplexity_before"]
    if general > _GENERAL_EXCESS * max(1, rise):
        found.append(
            f"On general text the perplexity rises {general:.2f} times, and on yours {rise:.2f} "
            "times. If the model must do more than your text shows, give a more varied one"
            + (", or raise prune.own_text." if result["method"] == "narrow" else ".")
        )
    if new := sum(each["loops"] and not each["looped_before"] for each in result["answers"]):
        found.append(
            f"{new} of {len(result['answers'])} sample answers now go round in a loop. See the "
            "report, and heal the model or remove less."
        )
    return found


def pruned_loading_lines(result: Record, folder: str) -> str:
    if "task" in result:
        usual = task_card.loading_lines(result, folder)
        return usual or loading_lines("AutoModelForQuestionAnswering", result["stock"], folder)
    auto = "AutoModelForMaskedLM" if result["masked"] else "AutoModelForCausalLM"
    return loading_lines(auto, result["stock"], folder)


def loading_lines(auto: str, stock: bool, folder: str) -> str:
    given = repr(folder) + ("" if stock else ", trust_remote_code=True")
    return (
        f"from transformers import {auto}, AutoTokenizer\n\n"
        f"model = {auto}.from_pretrained({given})\n"
        f"tokenizer = AutoTokenizer.from_pretrained({given})"
    )


def readme(result: Record) -> str:
    # Only the name's last parts: a README gets shared, and a path is nobody else's business.
    parts = re.split(r"[/\\]", result["model"])
    name = re.sub(r"[^\w./-]", "_", "/".join(parts) if len(parts) <= 2 else parts[-1])
    code = (
        "It is a stock model, with fewer or narrower layers."
        if result["stock"]
        else "Its layers differ, which the stock class cannot express. The code that is "
        "trusted here is the `modeling_*.py` in this folder, which needs only transformers. "
        "`parsearch.nas.load_pruned(folder)` loads the same without running it."
    )
    paragraphs = [
        f"# `{name}`, pruned to `{result['architecture']}`",
        "`s` is an attention sublayer and `f` a feed-forward one. The original's licence applies.",
        "\n".join(f"- {sentence}" for sentence in result["verdict"]),
        "From inside this folder, or with its path in place of the dot:",
        f"```python\n{pruned_loading_lines(result, '.')}\n```",
        code,
    ]
    return "\n\n".join(paragraphs) + "\n"
