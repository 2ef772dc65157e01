import time

import pytest

from parsearch.evaluate.runtime import progress
from parsearch.evaluate.runtime.progress import (
    Bar,
    Stage,
    expect,
    running,
    show_note,
    show_progress,
)


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock on, and draws in place of the thread."""
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_FRAMES", 3600)

    def wait(seconds):
        clock[0] += seconds
        if display := progress._display.get():
            display.draw()

    return wait


def work(wait, total, seconds):
    with Bar("train", total) as bar:
        bar.status = "loss 1.5  f[inner=8]"
        for _ in range(3):
            bar.advance()
            wait(seconds)


def test_a_log_gets_the_time_left_and_the_status(wait, capsys):
    with show_progress():
        work(wait, 4, 4)
    assert capsys.readouterr() == ("", "train 50%, 8 s left  loss 1.5  f[inner=8]\n")


def test_a_terminal_gets_a_bar(wait, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress():
        work(wait, 4, 6)
    err = capsys.readouterr().err
    assert all(part in err for part in ("━", "75%", "f[inner=8]"))


def test_library_calls_and_quick_reads_are_silent(wait, capsys):
    work(wait, 4, 6)
    with show_progress():
        work(wait, None, 1)
        wait(60)
    assert capsys.readouterr() == ("", "")


def test_a_command_is_one_bar_over_its_stages_and_the_gaps_between(wait, capsys):
    with show_progress(), running("search"):
        wait(7)
        expect([Stage("score", 10), Stage("race", 80), Stage("score", 10)])
        with Bar("score", 5) as bar:
            bar.skip(5)  # It was done before a resume.
        with Bar("round 1", 4, "race") as bar:
            bar.advance(2)
            wait(8)
            bar.extend(4)
            wait(8)
        wait(8)
    assert capsys.readouterr().err.splitlines() == [
        "search 7 s so far",
        "search 50%, 10 s left  round 1 50%",
        "search 50%, 20 s left  round 1 25%",
        "search 90%, 3 s left",
    ]


def test_work_that_never_reports_is_not_silent(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_FRAMES", 0.001)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with show_progress(), running("prune"):
        assert any(time.sleep(0.01) or "so far" in capsys.readouterr().err for _ in range(3000))


def test_a_note_is_shown_once_and_cannot_steer_the_terminal(capsys):
    show_note("unseen")
    with show_progress() as shown:
        show_note("café\x1b[2J.txt")
        show_note("café\x1b[2J.txt")
    assert capsys.readouterr() == ("", "Note: café\\x1b[2J.txt\n")
    assert shown == ["café\x1b[2J.txt"]
