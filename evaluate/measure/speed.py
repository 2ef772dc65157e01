"""Whether two timings can be compared, and the sentences that report it. It needs no PyTorch.

A timing here is what `latency.Timing.summary` gives. Both of a pair come from the same rounds.
"""

import math
from collections.abc import Mapping
from typing import Any

Summary = Mapping[str, Any]

NOISY_SPREAD = 0.15
_NOISY = "The machine is noisy"
_DISAGREEMENT = 0.05  # between the ratio of the medians and the median of the ratios


def timing_noise(timing: Summary, baseline: Summary) -> str | None:
    """Why the two timings are too noisy to compare. None if they are not."""
    if (spread := max(timing["spread"], baseline["spread"])) > NOISY_SPREAD:
        return describe_spread(spread)
    ratio = timing["median_ms"] / baseline["median_ms"]
    if (gap := _gap(ratio, timing["relative"] / baseline["relative"])) > _DISAGREEMENT:
        return f"the medians' ratio and the ratio round by round differ by {gap:.0%}"
    # On a busy core, the scheduler may hold up one model in most rounds and the other in few.
    if "fastest_ms" in timing and "fastest_ms" in baseline:
        gap = _gap(ratio, timing["fastest_ms"] / baseline["fastest_ms"])
        if gap > NOISY_SPREAD:
            return f"the medians' ratio and that of the fastest rounds differ by {gap:.0%}"
    return None


def describe_speed(timing: Summary, baseline: Summary) -> str | None:
    """Such as "0.79 of the time (819 ms against 1043 ms)". None if the timings are noisy."""
    if timing_noise(timing, baseline):
        return None
    ours, theirs = (milliseconds(each["median_ms"]) for each in (timing, baseline))
    # From the figures as they are printed, so that a reader's own division agrees.
    return f"{float(ours) / float(theirs):.2f} of the time ({ours} ms against {theirs} ms)"


def speed_warnings(timing: Summary, baseline: Summary, setting: str) -> list[str]:
    """`setting` is the one that gives more rounds."""
    cause = timing_noise(timing, baseline)
    return [describe_noise(cause, setting)] if cause else []


def timed_pair(record: Summary) -> tuple[Summary, Summary]:
    """The two timings in what `latency.Timing.with_baseline` gives."""
    baseline = {
        "median_ms": record["baseline_ms"],
        "spread": record["baseline_spread"],
        "fastest_ms": record["baseline_fastest_ms"],
        "relative": 1.0,
    }
    return record, baseline


def describe_spread(spread: float) -> str:
    return f"the middle half of the timings spans {spread:.0%} of the median"


def describe_noise(cause: str, setting: str) -> str:
    return f"{_NOISY}: {cause}. Close other programs, or raise {setting}."


def noise_once(warnings: list[str]) -> list[str]:
    """Without repeats. Those on a noisy machine count as one, whatever their figures."""
    kinds: dict[str, str] = {}
    for text in warnings:
        kinds.setdefault(_NOISY if text.startswith(_NOISY) else text, text)
    return list(kinds.values())


def _gap(first: float, second: float) -> float:
    return max(first, second) / min(first, second) - 1


def milliseconds(value: float) -> str:
    """To three significant digits at least."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"
