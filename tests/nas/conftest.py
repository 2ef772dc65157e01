import json
import signal

import pytest
from safetensors.numpy import load_file

from parsearch import nas
from parsearch.evaluate.training import Training
from parsearch.nas.phases import Alternation

# Counted costs, so that no result depends on how busy the machine is.
QUICK = {"search.cost": "flops", "search.budget": 0.65}


@pytest.fixture(scope="session")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "search"
    return folder, nas.search("smoke", QUICK, out=folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "train"
    return folder, nas.train("sfrf", "smoke", out=folder)


@pytest.fixture(scope="session")
def outcome():
    """All of a run that must not depend on how it was stopped or spread."""

    def read(folder):
        result = json.loads((folder / "result.json").read_text())
        found = {key: result.get(key) for key in ("architecture", "loss", "logits", "race")}
        found["losses"] = [row["losses"] for row in result.get("results", [])]
        found["metrics"] = list(
            map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        )
        for path in folder / "model.safetensors", folder / "checkpoint" / "supernet.safetensors":
            if path.exists():
                found["weights"] = {k: v.tolist() for k, v in load_file(path).items()}
        return found

    return read


@pytest.fixture
def stop_after(monkeypatch):
    """Makes the nth step from now end in a signal, or in a crash that saves nothing."""
    plan = []

    def watch(kind):
        step = kind.step

        def watched(loop):
            step(loop)
            if plan and (action := plan.pop()):
                action()

        monkeypatch.setattr(kind, "step", watched)

    def crash():
        raise SystemError

    def arrange(steps, number=None):
        plan[:] = [
            (lambda: signal.raise_signal(number)) if number else crash,
            *[None] * (steps - 1),
        ]
        return pytest.raises(nas.Interrupted if number else SystemError)

    watch(Training)
    watch(Alternation)
    return arrange
