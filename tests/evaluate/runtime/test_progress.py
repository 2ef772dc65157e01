import time

from parsearch.evaluate.runtime.progress import Bar, show_note, show_progress


def work(monkeypatch, total, seconds):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with Bar("train", total) as bar:
        bar.status = "loss 1.5  f[inner=8]"
        for _ in range(4):
            clock[0] += seconds
            bar.advance()


def test_a_log_gets_the_time_left_and_the_status(monkeypatch, capsys):
    with show_progress():
        work(monkeypatch, 4, 6)
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines()[0] == "train 50%, 12 s left  loss 1.5  f[inner=8]"


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress():
        work(monkeypatch, 4, 6)
    err = capsys.readouterr().err
    assert all(part in err for part in ("━", "75%", "f[inner=8]"))


def test_library_calls_and_quick_reads_are_silent(monkeypatch, capsys):
    work(monkeypatch, 4, 6)
    with show_progress():
        work(monkeypatch, None, 1)
    assert capsys.readouterr() == ("", "")


def test_a_note_is_shown_once_and_cannot_steer_the_terminal(capsys):
    show_note("unseen")
    with show_progress() as shown:
        show_note("café\x1b[2J.txt")
        show_note("café\x1b[2J.txt")
    assert capsys.readouterr() == ("", "Note: café\\x1b[2J.txt\n")
    assert shown == ["café\x1b[2J.txt"]
