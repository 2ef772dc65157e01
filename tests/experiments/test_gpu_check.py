import json
import subprocess
import sys

import psutil
import pytest
import torch

from parsearch.experiments import gpu_check
from parsearch.experiments.gpu_check import StepError


@pytest.mark.slow
def test_every_step_passes_on_the_cpu(tmp_path):
    assert gpu_check.main(["--device", "cpu", "--out", str(tmp_path / "check.json")]) == 0
    report = json.loads((tmp_path / "check.json").read_text())
    figures = {name: step["figures"] for name, step in report["steps"].items()}
    assert report["passed"] and report["versions"]["torch"] == torch.__version__
    assert figures["tests"]["passed"] >= 10
    assert set(figures["search"]) == {"race", "par"}
    assert 0 < figures["resume"]["resumed_from"] < figures["resume"]["steps"]
    assert figures["resume"]["loss"] == figures["resume"]["unbroken_loss"]
    assert set(figures["tasks"]) == {"translate", "image", "wikihop", "hotpotqa"}
    assert set(figures["speed"]) == {"125m", "width-384", "width-512", "supernet", "race"}
    assert all(0 <= part["loss_difference"] < 1e-3 for part in figures["speed"].values())
    assert figures["profile"]["graphs"].keys() == figures["profile"]["eager"].keys()


def test_a_step_that_fails_or_hangs_does_not_stop_the_others(tmp_path, monkeypatch):
    def fails(check):
        check.figures["status"] = check.python("-c", "raise SystemExit('out of luck')")
        gpu_check.expect(check.figures["status"] == 0, "It exited.")

    def hangs(check):
        check.python("-c", "import time; time.sleep(600)")

    steps = {
        "fails": (fails, 60),
        "hangs": (hangs, 0.2),
        "raises": (lambda check: {}["absent"], 60),
        "passes": (lambda check: check.figures.update(answer=42), 60),
    }
    monkeypatch.setattr(gpu_check, "STEPS", steps)
    before = set(psutil.Process().children())
    assert gpu_check.main(["--device", "cpu", "--out", str(tmp_path / "check.json")]) == 1
    assert set(psutil.Process().children()) <= before
    found = json.loads((tmp_path / "check.json").read_text())["steps"]
    assert [step["status"] for step in found.values()] == [
        "failed",
        "timed out",
        "failed",
        "passed",
    ]
    assert found["fails"]["output"].endswith("out of luck\n")
    assert found["fails"]["figures"] == {"status": 1}
    assert "KeyError" in found["raises"]["error"]
    assert found["passes"]["figures"] == {"answer": 42}


def test_no_step_begins_when_the_time_of_the_whole_is_spent(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "TOTAL_SECONDS", 0)
    report = gpu_check.run(torch.device("cpu"), tmp_path / "check.json", ["search"])
    assert not report["passed"] and "No time" in report["steps"]["search"]["error"]


def test_a_skipped_test_is_no_pass(tmp_path):
    source = "import pytest\ndef test_runs(): pass\ndef test_skips(): pytest.skip('no device')\n"
    (tmp_path / "test_two.py").write_text(source)
    words = [sys.executable, "-m", "pytest", "--junitxml=report.xml", "test_two.py"]
    subprocess.run(words, cwd=tmp_path, check=True, capture_output=True)
    counts = gpu_check.read_test_report(tmp_path / "report.xml")
    assert "no device" in counts["causes"]["test_skips"]
    with pytest.raises(StepError, match="1 tests passed, 0 failed, 1 skipped"):
        gpu_check.require_all_passed(counts)
