"""A pruning's result in words: for the terminal, the report and the model's own README."""

import math
import re

from ...evaluate.measure.speed import describe_speed, speed_warnings, timed_pair
from .tables import Record, in_runtime

_HEAVY_LOSS = 1.5  # times the original's perplexity


def verdict(result: Record) -> list[str]:
    def layers(kind: str) -> str:
        return ", ".join(map(str, result["removed"][kind])) or "none"

    speed = describe_speed(*timed_pair(result["timing"]))
    scored = result["scored"]
    work = "generated token" if result["metric"] == "decode" else "window"
    timed = (
        f"One {work} takes {speed}{in_runtime(result)}."
        if speed
        else "The timings were too noisy to give a speed."
    )
    before, after, unhealed = (result[f"perplexity_{k}"] for k in ("before", "after", "unhealed"))
    sentences = [
        f"Removed, by layer from 0: attention {layers('attention')}; feed-forward "
        f"{layers('feed_forward')}.",
        f"{'Masked-token perplexity' if result['masked'] else 'Perplexity'} goes from {before:.2f} "
        f"to {after:.2f}, on {scored['windows']} windows of {scored['window']} tokens of the "
        f"{result['data']['scored_on']} text, which had no part in the choice.",
        f"{timed} Parameters go from {result['parameters_before']:,} to "
        f"{result['parameters_after']:,}.",
    ]
    if not result["masked"]:
        left = result["cache_bytes_after"] / result["cache_bytes_before"]
        sentences[-1] += f" The cache is {left:.2f} of the original's."
    if result["healing"] and unhealed > before:
        sentences.append(
            f"Before healing it was {unhealed:.2f}: {result['healing']['steps']} steps won back "
            f"{math.log(unhealed / after) / math.log(unhealed / before):.0%} of the lost "
            "log-perplexity."
        )
    return sentences


def warnings(result: Record) -> list[str]:
    found = []
    after = result["perplexity_after"]
    if after > _HEAVY_LOSS * result["perplexity_before"]:
        advice = "Heal for longer" if result["healing"] else "Add --heal 300"
        found.append(f"Much is lost. {advice}, or remove less.")
    if after > result["perplexity_unhealed"]:
        found.append("Healing made the perplexity worse. Lower prune.heal.lr, or leave it out.")
    return found + speed_warnings(*timed_pair(result["timing"]), "prune.repeats")


def pruned_loading_lines(result: Record, folder: str) -> str:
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
        "It is a stock model with fewer layers."
        if result["stock"]
        else "Single sublayers are gone, which the stock class cannot express. The code that is "
        "trusted here is `modeling_pruned.py` in this folder, which needs only transformers. "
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
