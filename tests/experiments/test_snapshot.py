import json
import subprocess
import sys

import pytest

from parsearch.experiments.snapshot import differences


def test_a_difference_is_named_by_its_place():
    then = {"same": [1], "run": {"loss": 1.5, "gone": 2}}
    now = {"same": [1], "run": {"loss": 1.25}, "new": 3}
    assert list(differences(then, now)) == [
        "run/loss: 1.5 is now 1.25",
        "run/gone: 2 is now None",
        "new: None is now 3",
    ]


@pytest.mark.slow
def test_a_snapshot_repeats_and_shows_a_changed_value(tmp_path):
    file = tmp_path / "snapshot.json"

    def snapshot():
        command = [sys.executable, "-m", "parsearch.experiments.snapshot", file]
        done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        return done.returncode, done.stdout

    status, printed = snapshot()
    content = json.loads(file.read_text())
    assert (status, printed) == (0, f"Recorded {len(content)} results and files.\n")
    assert snapshot() == (0, f"All {len(content)} results and files are identical.\n")
    loss, content["eval"]["loss"] = content["eval"]["loss"], 99
    file.write_text(json.dumps(content))
    assert snapshot() == (1, f"eval/loss: 99 is now {loss}\n")
