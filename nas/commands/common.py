"""What the commands that train share."""

from collections.abc import Iterable

from ...evaluate.data import Corpus
from ...evaluate.data.tokenization.special import SpecialTokens
from ...evaluate.runtime.progress import show_note
from ...evaluate.runtime.world import SINGLE_PROCESS, World, launched_rank
from ...search_spaces.errors import InputError
from ..config.loading import load_config
from ..config.schema import Config
from ..runs.designs import Design
from ..runs.run import Result

_MOST_SEEDS = 1000


def require_seeds(seeds: int) -> None:
    if not 1 <= seeds <= _MOST_SEEDS:
        raise InputError(f"Give at least one seed, and {_MOST_SEEDS:,} at most.")


def open_corpus(config: Config, splits: list[str], world: World) -> tuple[Config, Corpus, Result]:
    """The config to save, with the data's full path and vocabulary; the corpus; and its summary."""
    if config.task_kind.finetunes:
        raise InputError(
            f"The task {config.task} needs pretrained weights: use 'parsearch finetune'."
        )
    if world.size > 1:  # Rank 0 fills the cache for those that share it.
        world.on_rank0(lambda: config.task_kind.corpus(config.data).describe(splits))
    corpus = config.task_kind.corpus(config.data)
    data = corpus.describe(splits)
    if any(theirs != data["fingerprints"] for theirs in world.gather(data["fingerprints"])):
        raise InputError(f"The ranks find different texts in {corpus.source}. Give all one copy.")
    found = {"data.source": corpus.source, "model.vocabulary": vocabulary_of(config, corpus)}
    return load_config(config, found | corpus.settings), corpus, data


def vocabulary_of(config: Config, corpus: Corpus) -> int:
    if config.model.encoder:
        return SpecialTokens.of(corpus.tokenizer).vocabulary
    return corpus.vocabulary


def require_loadable(designs: Iterable[Design], config: Config) -> None:
    runtime = config.timer()
    for architecture, model in designs:
        if reason := runtime.objection(architecture, model):
            raise InputError(f"{runtime.name} cannot hold {architecture}: {reason}.")


def for_runtime(config: Config) -> tuple[Config, list[str]]:
    """With only the candidates that the runtime can load at every width, and a note."""
    settings, runtime = config.search, config.timer()
    if runtime.holds_all:
        return config, []
    require_loadable([Design(settings.baseline, config.model)], config)
    kept = list(settings.candidates)
    for width in config.model.d_model, *config.widths:
        kept = runtime.narrow(kept, config.model.at_width(width))[0]
    if not (left_out := [str(spec) for spec in settings.candidates if spec not in kept]):
        return config, []
    note = (
        f"Left out of search.blocks: {', '.join(left_out)}. Beside the others, {runtime.name} "
        "cannot hold them, or only at a larger block's cost."
    )
    if len(kept) < 2:
        raise InputError(f"{note} That leaves nothing to choose from.")
    show_note(note)
    return load_config(config, {"search.blocks": kept}), [note]


def join_world() -> World:
    """The process group under torchrun, and otherwise this process alone."""
    if launched_rank() is None:
        return SINGLE_PROCESS
    from ...evaluate.runtime.distributed import connect  # This loads PyTorch.

    return connect()
