"""A pruning's result in words: for the terminal, the report and the model's own README."""

import math
import re
from pathlib import Path

from ...evaluate.measure.latency import describe_speed, speed_warnings, timed_pair
from ...evaluate.measure.memory import describe_bytes
from ..runs.results import PruneResult
from .tables import TASK_METRIC_NAMES, Record, in_runtime

_FASTER = 0.98  # of the original's time
_HEAVY_LOSS = 1.5  # times the original's perplexity
_GENERAL_EXCESS = 1.2  # how much more the general perplexity may rise than the user's
_LOST_RETRIEVAL = 0.2  # of the planted facts
_HEAVY_TASK_LOSS = 0.95  # the share of a task's metric that is kept
_WIDE_INTERVAL = 0.08  # of that share
_VANISHED, _LEAST_COUNT = 0.5, 5  # a class's share of its recall, and the examples that can tell
_FINDS_LITTLE = 0.1  # nDCG@10
_NEARLY_AS_GOOD = 0.995  # the share of it, with stored vectors
_STALE = "are better computed again"
_PIPELINES = {"classify": "text-classification", "tag": "token-classification"}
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
    if result.context:
        full, layers = len(result.full_attention), len(result.path) // 2
        return f"{name}, with full attention in {full} of its {layers} layers"
    share = result.parameters_after / result.parameters_before
    return f"{name}, pruned to {share:.0%} of its weights"


def verdict(result: PruneResult) -> list[str]:
    """What it saves, what that costs, and what was cut."""
    sizes = f"Parameters go from {result.parameters_before:,} to {result.parameters_after:,}."
    if result.context:
        before, after = map(describe_bytes, (result.cache_bytes_before, result.cache_bytes_after))
        sizes = f"The KV cache goes from {before} to {after}, which is {result.cache:.2f} of it."
    elif not result.masked:
        left = result.cache_bytes_after / result.cache_bytes_before
        sizes += f" The KV cache is {left:.2f} of the original's."
    scores = task_scores(result) if result.task else [_perplexities(result)]
    return [
        f"{_speed(result)} {sizes}",
        *scores,
        *_healing(result),
        *_retrieval(result),
        _cuts(result),
        *_alternatives(result),
    ]


def _speed(result: PruneResult) -> str:
    timing = result.timing
    if not (speed := describe_speed(*timed_pair(timing))):
        return "The timings were too noisy to give a speed."
    work = f"text of {result.scored.get('window')} tokens"
    if result.metric == "decode" or result.context:
        work = "generated token" + (
            f", behind {result.context:,} others," if result.context else ""
        )
    if result.task:
        size, lengths = result.timed["batch_size"], result.timed["lengths"]
        work = "text" if size == 1 else f"batch of {size} texts"
        work += f" of {sum(lengths) / len(lengths):.0f} tokens on average"
    is_faster = timing["median_ms"] < _FASTER * timing["baseline_ms"]
    start = "One" if is_faster else "It is no faster than the original: one"
    return f"{start} {work} takes {speed}{in_runtime(result.runtime)}."


def _perplexities(result: PruneResult) -> str:
    scored, before, after = result.scored, result.perplexity_before, result.perplexity_after
    part = "the answers in " if scored["chat"] else ""
    return (
        f"{'Masked-token perplexity' if result.masked else 'Perplexity'} goes from {before:.2f} "
        f"to {after:.2f}, on {part}{scored['windows']} stretches of "
        f"{scored['window']} tokens of the {result.data['scored_on']} text, which had no part "
        "in the choice. On general text it goes from {perplexity_before:.2f} to "
        "{perplexity_after:.2f}.".format(**result.general)
    )


def _retrieval(result: PruneResult) -> list[str]:
    text = (
        "Of {facts} facts that were planted in {length:,} tokens, it finds {after:.0%}, and the "
        "original {before:.0%}."
    )
    return [text.format(**result.retrieval)] if result.retrieval else []


def task_scores(result: PruneResult) -> list[str]:
    key, scored, (low, high) = result.task_metric, result.scored, result.intervals["kept"]
    before, after = result.metrics_before, result.metrics_after
    name, count = TASK_METRIC_NAMES.get(key, key), scored["labelled"] or scored["examples"]
    where = f"On {count:,} examples that had no part in the choice"
    if passages := scored.get("passages"):
        where = f"On {count:,} queries that had no part in the choice, with {passages:,} passages"
    interval = f"{low:.1%} to {high:.1%}, at 95%"
    if scored["labelled"]:
        text = (
            f"{where}, {name} goes from {before[key]:.3f} to {after[key]:.3f}, "
            f"which keeps {result.kept:.1%} of it ({interval})."
        )
    elif key == "neighbours":
        text = f"{where}, {after[key]:.1%} of each text's ten nearest neighbours stay ({interval})."
    else:
        text = f"{where}, it agrees with the original on {after[key]:.1%} ({interval})."
    return [text, *_stored_vectors(after), *_chosen_budget(result)]


def _stored_vectors(after: Record) -> list[str]:
    if (stored := after.get("stored_ndcg")) is not None:
        can_stay = stored >= _NEARLY_AS_GOOD * after["ndcg"]
        return [
            f"Vectors stored with the original {'can stay' if can_stay else _STALE}: among them, "
            f"new queries have an nDCG@10 of {stored:.3f}."
        ]
    if (share := after.get("stored_neighbours")) is None:
        return []
    advice = "can stay" if share >= after["neighbours"] else _STALE
    return [
        f"Vectors stored with the original {advice}: among them, a new query finds {share:.1%} of "
        "the original's ten nearest neighbours. Among new vectors it finds "
        f"{after['neighbours']:.1%}."
    ]


def _chosen_budget(result: PruneResult) -> list[str]:
    if not (front := result.front):
        return []
    chosen = next(point for point in front if point["budget"] == result.budget)
    missed = "The share was not kept. " if result.kept < (result.keep or 0) else ""
    return [
        f"{missed}Of {len(front)} budgets, {chosen['budget']} was chosen for --keep "
        f"{result.keep}: it kept {chosen['kept']:.1%} on {chosen['examples']:,} other examples, "
        "to which nothing was fitted."
    ]


def _healing(result: PruneResult) -> list[str]:
    if not (healing := result.healing):
        return []
    adapted = [_ADAPTED] if healing["adapted"] else []
    if not healing["kept"]:
        return [_DROPPED, *adapted]
    if result.task:
        unhealed = result.metrics_unhealed[result.task_metric]
        return [f"Before {healing['steps']} steps of distillation (healing) it was {unhealed:.3f}."]
    before, after = result.perplexity_before, result.perplexity_after
    unhealed = result.perplexity_unhealed
    text = f"Before distillation (healing) it was {unhealed:.2f}"
    if not adapted and unhealed > max(before, after):
        regained = math.log(unhealed / after) / math.log(unhealed / before)
        text += f": {healing['steps']} steps won back {regained:.0%} of the lost log-perplexity"
    return [f"{text}.", *adapted]


def _cuts(result: PruneResult) -> str:
    """Which layers have no window, or how many sublayers were removed and narrowed."""
    is_narrowed = any(result.narrowed.values())
    if result.context:
        kept = result.parameters_after / result.parameters_before
        return (
            f"The layers that keep full attention, counted from 0: "
            f"{', '.join(map(str, result.full_attention))}. The others see the last "
            f"{result.sliding_window:,} tokens."
        ) + (f" Narrower feed-forwards leave {kept:.0%} of the weights." if is_narrowed else "")
    parts = []
    for verb, cuts in ("removed", result.removed), ("narrowed", result.narrowed):
        counts = [f"{len(layers)} {kind}" for kind, layers in cuts.items() if layers]
        parts += [f"{' and '.join(counts).replace('_', '-')} {verb}"] if counts else []
    return f"Sublayers: {'; '.join(parts)}."


def _alternatives(result: PruneResult) -> list[str]:
    """A small language model often loses more by narrowing than by either of these."""
    if not (quantized := result.quantized):
        return []
    size, halved = quantized["bytes"], 2 * result.parameters_after
    text = (
        f"Quantized to 8 bits instead, the original has a perplexity of "
        f"{quantized['perplexity']:.2f} and takes {describe_bytes(size)}, where this model takes "
        f"{describe_bytes(halved)} in 16 bits."
    )
    windows = " Where long texts are the cost, --context shrinks the KV cache and cuts no weights."
    return [text if result.context else text + windows]


def notes(result: PruneResult) -> list[str]:
    text = "{truncated:,} scored texts were cut to {window} tokens."
    return [text.format(**result.scored)] if result.scored.get("truncated") else []


def warnings(result: PruneResult) -> list[str]:
    if result.task:
        sentences = _task_warnings(result)
        is_judged = result.task_metric != "neighbours" and not result.keep
        lost_much = is_judged and result.kept < _HEAVY_TASK_LOSS
    else:
        sentences = _language_warnings(result)
        lost_much = result.perplexity_after > _HEAVY_LOSS * result.perplexity_before
    if lost_much:
        advice = "Heal for longer" if result.healing else "Add --heal 300"
        sentences.insert(0, f"Much is lost. {advice}, or remove less.")
    return sentences + speed_warnings(*timed_pair(result.timing), "prune.repeats")


def _task_warnings(result: PruneResult) -> list[str]:
    sentences = [
        "The recall of {label!r} falls from {recall_before:.0%} to {recall_after:.0%}, on "
        "{count:,} examples. Give more texts of that class, or remove less.".format(**row)
        for row in result.classes
        if row["count"] >= _LEAST_COUNT and row["recall_after"] < _VANISHED * row["recall_before"]
    ]
    if (ndcg := result.metrics_before.get("ndcg", 1)) < _FINDS_LITTLE:
        sentences.append(
            f"Even the original has an nDCG@10 of only {ndcg:.3f}, so the share kept says little. "
            "If the passages do not answer their queries, set finetune.by_query=false."
        )
    low, high = result.intervals["kept"]
    if high - low > _WIDE_INTERVAL:
        sentences.append(
            "So few examples say little. Give more, or a file to score on with --valid."
        )
    return sentences


def _language_warnings(result: PruneResult) -> list[str]:
    sentences = []
    rise = result.perplexity_after / result.perplexity_before
    general = result.general["perplexity_after"] / result.general["perplexity_before"]
    if general > _GENERAL_EXCESS * max(1, rise):
        sentences.append(
            f"On general text the perplexity rises {general:.2f} times, and on yours {rise:.2f} "
            "times. If the model must do more than your text shows, give a more varied one"
            + (", or raise prune.own_text." if result.method == "narrow" else ".")
        )
    if (found := result.retrieval) and found["after"] < found["before"] - _LOST_RETRIEVAL:
        sentences.append(
            "It finds far fewer planted facts than the original, which its perplexity does not "
            "show. Heal the model or remove less."
        )
    if new := sum(each["loops"] and not each["looped_before"] for each in result.answers):
        sentences.append(
            f"{new} of {len(result.answers)} sample answers now go round in a loop. See the "
            "report, and heal the model or remove less."
        )
    return sentences


def pruned_loading_lines(result: PruneResult, folder: str) -> str:
    """The Python code that loads the model in `folder`."""
    given = repr(folder) + ("" if result.stock else ", trust_remote_code=True")
    if result.task == "embed" or (result.task and result.library == "sentence-transformers"):
        kind = "SentenceTransformer" if result.task == "embed" else "CrossEncoder"
        return f"from sentence_transformers import {kind}\n\nmodel = {kind}({given})"
    if name := _PIPELINES.get(result.task or ""):
        return f"from transformers import pipeline\n\nmodel = pipeline({name!r}, {given})"
    head = "QuestionAnswering" if result.task else "MaskedLM" if result.masked else "CausalLM"
    return loading_lines(f"AutoModelFor{head}", result.stock, folder)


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
    letters = "`s` is attention and `f` feed-forward"
    if result.context:
        code = "It is a stock model, with a sliding window in some layers."
        letters = "`s` is full attention, `w` a window and `f` feed-forward"
    paragraphs = [
        f"# {title(result)}",
        "\n".join(f"- {sentence}" for sentence in result.verdict),
        "From inside this folder, or with its path in place of the dot:",
        f"```python\n{pruned_loading_lines(result, '.')}\n```",
        code,
        f"Its sublayers, where {letters}: `{result.architecture}`",
        "The original's licence applies.",
    ]
    return "\n\n".join(paragraphs) + "\n"
