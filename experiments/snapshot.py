"""Shows that a change of the code leaves every seeded result as it was.

    python -m parsearch.experiments.snapshot FILE

The first call runs each command on `smoke`, and writes the results and a hash of every stored file
to FILE. Later calls compare with it. The last bits depend on the machine, so FILE is not shared.
"""

import hashlib
import json
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

from .. import nas
from ..evaluate.training.checkpointer import Checkpointer, Loop
from ..supernet.weights import read_tensors

Record = dict[str, Any]

_SMALL = {"data.source": "text.txt", "search.cost": "flops", "device": "cpu", "workers": 1}
_STATEFUL = {"model.dropout": 0.1, "train.memory": 8, "train.accumulation": 2}
_BLOCKS = "sfw[size=4]tpbmk[values]y[mixed]ahr"
_UNSTABLE = "seconds", "search_seconds", "times", "checksum", "versions"


def commands() -> Iterator[tuple[str, Callable[..., Record]]]:
    """Those that write a run folder, each with the name of its folder."""
    budget = _SMALL | {"search.budget": 0.8}
    yield "race", partial(nas.search, "smoke", budget | _STATEFUL)
    yield "par", partial(nas.search, "smoke", budget | {"search.method": "par"})
    yield "train", partial(nas.train, "race", None, {"model.positions": "relative"})
    yield "plain", partial(nas.train, "sf", "smoke", _SMALL)
    yield "blocks", partial(nas.train, _BLOCKS, "smoke", _SMALL | {"train.optimizer": "lamb"})
    yield "compare", partial(nas.compare, "race", seeds=2, add=["shallower"], random=1)
    for task in "mlm", "mpnet":
        yield task, partial(nas.train, "sfrf", "smoke", _SMALL | {"task": task})
    for task, table in ("classify", "pairs.csv"), ("span", "questions.csv"):
        given = _SMALL | {"task": task, "data.source": table, "train.steps": 12}
        yield task, partial(nas.finetune, "mlm", None, given | {"train.segment": 32})
    yield "within", partial(nas.search, None, budget | given | {"pretrained": "mlm"})
    pruning = {"drop_attention": 1, "window": 8, "repeats": 3, "heal": {"steps": 12, "rank": 2}}
    yield "prune", partial(nas.prune, "original", None, _SMALL | {"prune": pruning})


def readers() -> Record:
    return {
        "show": nas.show(_BLOCKS, "smoke", _SMALL),
        "export": nas.export("race", budget=0.7, samples=3),
        **{form: nas.export("par", format=form) for form in ("json", "yaml")},
        "x-transformers": nas.export("plain", format="x-transformers"),
        "import": nas.import_checkpoint("bert", out="imported"),
        "check": nas.check("f"),
        "plot": nas.plot("par", out="plots/map.png"),
        "eval": nas.evaluate("train", split="test"),
        "eval span": nas.evaluate("span"),
        "generate": nas.generate("blocks", "1+", tokens=20),
        "predict": nas.predict("classify", [("3", "3")]),
        "analyze": nas.analyze("mlm", tokens=64),
        "profile": nas.profile(["sf", "fr"], "smoke", _SMALL),
        "costs": nas.measure_costs("costs.json", "smoke", _SMALL),
        "data": nas.prepare_data("text.txt", None, {"data.tokenizer": "bpe"}),
        "list": nas.blocks(),
    }


def write_inputs() -> None:
    Path("text.txt").write_text("".join(f"{k}+{k}={2 * k}\n" for k in range(900)))
    pairs = (f"{k},{k % 7},{'odd' if k % 2 else 'even'}\n" for k in range(80))
    Path("pairs.csv").write_text("".join(["text_a,text_b,label\n", *pairs]))
    questions = (f"{k}+{k},{k}+{k}={2 * k}+0,{2 * k}\n" for k in range(80))
    Path("questions.csv").write_text("".join(["question,context,answer\n", *questions]))
    known = {character: k for k, character in enumerate("?0123456789+=\n")}
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 3, "n_positions": 8, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(known), bos_token_id=0, eos_token_id=0, **sizes)
    GPT2LMHeadModel(config).save_pretrained("original")
    characters = Tokenizer(models.BPE(known, [], unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained("original")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *known][:-1]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    encoder = BertConfig(vocab_size=len(pieces), num_hidden_layers=1, **sizes)
    BertForMaskedLM(encoder).save_pretrained("bert")
    Path("bert/vocab.txt").write_text("\n".join(pieces))


def interrupt(command: Callable[..., Record], out: str) -> None:
    """Stop four steps into the first loop, or into the race if there is one, for a checkpoint."""
    run_loop = Checkpointer.run_loop

    def stopping(checkpointer: Checkpointer, name: str, loop: Loop, *rest: Any) -> None:
        step, steps = loop.step, count(1)

        def counted() -> None:
            step()
            if next(steps) == 4 and name.startswith("race" if "race" in out else ""):
                signal.raise_signal(signal.SIGTERM)

        with patch.object(loop, "step", counted):
            run_loop(checkpointer, name, loop, *rest)

    with patch.object(Checkpointer, "run_loop", stopping), suppress(nas.Interrupted):
        command(out=out)


def stable(node: Any) -> Any:
    """Without durations, and without the working directory."""
    if isinstance(node, dict):
        return {key: stable(value) for key, value in node.items() if key not in _UNSTABLE}
    if isinstance(node, list | tuple):
        return list(map(stable, node))
    return _without_paths(node.encode()).decode() if isinstance(node, str) else node


def _without_paths(content: bytes) -> bytes:
    """A pruned run has random tokens in their place."""
    return re.sub(rb"private:\w+", b"private", content.replace(os.fsencode(Path.cwd()), b"."))


def describe(path: Path) -> Any:
    if path.suffix == ".json":
        content = json.loads(path.read_bytes())
        # The hash of a pretrained file, whose header safetensors writes in any order.
        content.get("arguments", {}).pop("weights", None)
        return stable(content)
    if path.suffix != ".safetensors":
        return _digest(_without_paths(path.read_bytes()))
    tensors, metadata = read_tensors(path)
    state = {"state": json.loads(metadata.pop("state", "null"))}
    hashes = {name: _digest(tensor.numpy().tobytes()) for name, tensor in tensors.items()}
    return stable(metadata | state) | hashes


def take() -> Record:
    write_inputs()
    ticks = count()
    # Every timed call takes the same time, so that tables, verdicts and pictures repeat too.
    with patch("time.perf_counter", lambda: next(ticks) / 1024):
        for name, command in commands():
            command(out=name)
            interrupt(command, f"unfinished-{name}")
        results = stable(readers())
    files = sorted(path for path in Path().rglob("*") if path.is_file())
    return results | {path.as_posix(): describe(path) for path in files}


def differences(then: Any, now: Any, place: str = "") -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then | now:
            yield from differences(then.get(key), now.get(key), f"{place}/{key}")
    elif then != now:
        yield f"{place[1:]}: {then!s:.200} is now {now!s:.200}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def main(file: Path) -> int:
    torch.set_num_threads(1)
    with TemporaryDirectory() as work, TemporaryDirectory() as cache:
        os.environ["PARSEARCH_CACHE"] = cache
        os.chdir(work)
        now = json.loads(json.dumps(take()))
        os.chdir(file.parent)
    if not file.exists():
        file.write_text(json.dumps(now, indent=1))
        print(f"Recorded {len(now)} results and files.")
        return 0
    changed = list(differences(json.loads(file.read_text()), now))
    print("\n".join(changed) or f"All {len(now)} results and files are identical.")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute()) if len(sys.argv) == 2 else __doc__)
