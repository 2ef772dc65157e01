"""llama.cpp on the CPU: `llama-bench` times a GGUF file, and two more programs check one."""

import json
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ....search_spaces import Architecture, InputError
from ....search_spaces.architecture import BlockSpec, parse_blocks
from ....supernet import Model
from ....supernet.config import ModelConfig
from ....supernet.convert import gguf_layouts
from ....supernet.convert.decoders import describe_pretrained, of_model, of_pretrained
from ....supernet.convert.gguf_vocabulary import END_ROLES, Vocabulary, read_vocabulary
from ....supernet.convert.layers import Fillers
from ...data import Tokenizer
from ...data.tokenization import chat
from ...data.tokenization.definitions import as_definition, in_bytes
from ...runtime.extras import require_installed
from ..latency import Timing
from .base import DECODED, Runtime, Workload

HOW_TO_INSTALL = (
    "Install it with 'micromamba install -c conda-forge llama.cpp' or 'brew install llama.cpp', "
    "and put its programs on PATH."
)
RECORDED_NATS = 16
_BENCH, _PERPLEXITY, _TOKENIZE = "llama-bench", "llama-perplexity", "llama-tokenize"
_ON_THE_CPU = "-dev", "none", "-ngl", 0  # With a GPU, `-ngl 0` alone sends large batches there.
_SAMPLES = 4  # that llama-bench takes of a model each time that it loads it
# Processes differ more than the samples within one, so extra rounds are run while time allows.
_MOST_ROUNDS_FACTOR = 4
_SECONDS_FOR_ROUNDS = 10
_LOGITS_HEADER = 20  # bytes: a mark of 8, and the context, the vocabulary and the chunks


class LlamaCpp(Runtime):
    name = "llama.cpp"
    batches = False

    def require(self) -> None:
        require_installed("gguf", "export", "The runtime llama.cpp")
        for program in _BENCH, _PERPLEXITY:
            if not shutil.which(program):
                raise InputError(f"llama.cpp's {program} is not on PATH. {HOW_TO_INSTALL}")

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        vocabulary_of(tokenizer, tokenizer.size)

    def objection(self, architecture: Architecture, model: ModelConfig) -> str | None:
        return gguf_layouts.objection(architecture, model)

    def narrow(
        self, candidates: Sequence[BlockSpec], model: ModelConfig
    ) -> tuple[list[BlockSpec], Fillers]:
        return gguf_layouts.narrow(candidates, model)

    def pretrained_fillers(self, config: Any) -> Fillers:
        blocks = "scf" if "conv" in (getattr(config, "layer_types", None) or ()) else "sf"
        return gguf_layouts.narrow(parse_blocks(blocks), *describe_pretrained(config))[1]

    def time(
        self,
        networks: Sequence[Any],
        workload: Workload,
        repeats: int,
        advance: Callable[[int], None],
    ) -> list[Timing]:
        fewest, samples = max(3, repeats // _SAMPLES), []
        random = np.random.default_rng(0)
        with TemporaryDirectory() as folder:
            files = [Path(folder, f"{number}.gguf") for number in range(len(networks))]
            limit = min(self._write(n, workload, f) for n, f in zip(networks, files, strict=True))
            started = time.perf_counter()
            for done in range(_MOST_ROUNDS_FACTOR * fewest):
                if done >= fewest and time.perf_counter() - started > _SECONDS_FOR_ROUNDS:
                    break
                samples.append(row := np.empty(len(files)))
                for k in random.permutation(len(files)):
                    row[k] = self._bench(files[k], workload, limit)
                if done < fewest:
                    advance(repeats * (done + 1) // fewest - repeats * done // fewest)
                else:
                    advance(0)
        return [Timing(column, paired=len(samples) > fewest) for column in np.transpose(samples)]

    def hardware(self) -> dict[str, Any]:
        return super().hardware() | {"runtime": f"llama.cpp {_version()}"}

    def _write(self, network: Any, workload: Workload, path: Path) -> float:
        """Write the network as GGUF. Returns the most tokens that it has positions for."""
        from ....supernet.convert.gguf import write_gguf

        if isinstance(network, Model):
            decoder = of_model(network.requires_grad_(False), workload.lengths.window.memory)
        else:
            decoder = of_pretrained(network.model)
        write_gguf(decoder, None, self.settings.precision, path)
        return len(decoder.ends.get("position_embd.weight", ())) or np.inf

    def _bench(self, file: Path, workload: Workload, limit: float) -> float:
        """The milliseconds of a segment or a token.

        Given several files, llama-bench would load one model's KV cache into the next.
        """
        lengths, tokens = workload.lengths, 2 * DECODED
        if workload.decoding:
            work = ["-p", 0, "-n", tokens, "-d", max(0, min(lengths.keys, limit - tokens))]
        else:
            work, tokens = ["-p", lengths.segment, "-n", 0, "-d", lengths.memory], 1
        work += ["-t", self.hardware()["threads"], *_ON_THE_CPU, "-r", _SAMPLES, "-o", "json"]
        [row] = json.loads(_run(_BENCH, ["-m", file.name, *work], file.parent).stdout)
        return float(np.median(row["samples_ns"])) / 1e6 / tokens


def vocabulary_of(tokenizer: Tokenizer, size: int) -> Vocabulary:
    """The GGUF vocabulary of a model that parsearch trained, with `size` tokens."""
    definition, ends = as_definition(tokenizer), zip(END_ROLES, tokenizer.end_tokens, strict=False)
    if tokenizer.unit == "character":
        definition = in_bytes(definition)
    vocabulary = read_vocabulary(definition, size, dict(ends))
    vocabulary.chat_template = chat.TEMPLATE if tokenizer.chat else None
    return vocabulary


def can_check() -> bool:
    return all(map(shutil.which, (_PERPLEXITY, _TOKENIZE)))


def tokenize(file: Path, text: str) -> tuple[list[int], set[int]]:
    """llama.cpp's ids for `text`, without an added BOS, and its end-of-generation ids."""
    with TemporaryDirectory() as folder:
        Path(folder, "text").write_bytes(text.encode())
        given = ["-m", file.absolute(), "-f", "text", "--ids", "--no-escape", "--no-bos"]
        done = _run(_TOKENIZE, given, Path(folder))
    ends = re.findall(r"EOG token\s*= (\d+)", done.stderr)
    return json.loads(done.stdout.splitlines()[-1]), set(map(int, ends))


def read_text(file: Path, text: str, length: int, chunks: int) -> tuple[np.ndarray, np.ndarray]:
    """llama.cpp's predictions for the first chunks of `text`, each `length` tokens long.

    Returns the tokens (chunks, length), and behind those of the second half the log-probabilities
    (chunks, length / 2 − 1, vocabulary), which are cut off `RECORDED_NATS` below the highest.
    """
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_bytes(text.encode())
        files = ["-m", file.absolute(), "-bf", "text", "--save-all-logits", "logits"]
        sizes = ["--chunks", chunks, "-c", length, "-b", length]
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", *_ON_THE_CPU, "--no-escape", "-t", 1]
        _run(_PERPLEXITY, [*files, *sizes, *exact, "--no-warmup"], folder)
        content = (folder / "logits").read_bytes() if (folder / "logits").exists() else b""
    if len(content) <= _LOGITS_HEADER:
        raise InputError(f"llama.cpp finds fewer than {chunks * length} tokens in the sample text.")
    size = int(np.frombuffer(content, np.int32, 3, 8)[1])
    tokens = np.frombuffer(content, np.int32, chunks * length, _LOGITS_HEADER).reshape(chunks, -1)
    row = np.dtype([("step", "f4"), ("lowest", "f4"), ("levels", "u2", size + size % 2)])
    rows = np.frombuffer(content, row, offset=_LOGITS_HEADER + tokens.nbytes).reshape(chunks, -1, 1)
    return tokens, rows["lowest"] + rows["step"] * rows["levels"][:, :, 0, :size]


@cache
def _version() -> str:
    process = _run(_PERPLEXITY, ["--version"])
    return next(iter(re.findall(r"version: (.+)", process.stdout + process.stderr)), "")


def _run(
    program: str, arguments: Sequence[object], folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        [str(Path(shutil.which(program) or program).absolute()), *map(str, arguments)],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        lines = done.stderr.splitlines()
        causes = [line for line in lines if re.search("error|assert|failed", line, re.IGNORECASE)]
        cause = next(iter(causes or lines[-1:]), f"exit status {done.returncode}").strip()
        raise InputError(f"llama.cpp's {program} failed ({cause}). An old build may be the cause.")
    return done
