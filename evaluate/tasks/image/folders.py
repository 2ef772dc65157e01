"""Which split and which class an image belongs to, by the folders that it is in."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import PurePosixPath

from ....search_spaces.errors import InputError
from ...data.files import Input
from ...data.notes import Notes, listing
from ...data.splits import SPLIT_WORDS, split_in, split_of

IDX_IMAGES = re.compile(r"images[-.]idx3-ubyte$")
# A name that no class would have, unlike "freight_train" or "test_tube".
_ONLY_A_SPLIT = re.compile(
    rf"({'|'.join(SPLIT_WORDS)})[\W_]*(\d*|set|data|images?|imgs?|split)", re.IGNORECASE
)
_SETTINGS = (
    "If its name tells a split, set data.splits=names. To read all images as one set and cut the "
    "splits from that, set data.splits=cut."
)


def is_idx(file: Input) -> bool:
    return bool(IDX_IMAGES.search(file.plain_name.name))


def sort_images(
    files: Sequence[Input], rule: str, notes: Notes
) -> tuple[dict[str, list[Input]], dict[str, str | None]]:
    """Each split's files, and each file's class by its name.

    `rule` is `data.splits`. A file's own name tells nothing: a picture may be test.png.
    """
    paths = {file.name: PurePosixPath(file.name).parts[:-1] for file in files}
    named: dict[str | None, list[Input]] = defaultdict(list)
    for file in files:
        if is_idx(file):  # MNIST's t10k is its test set.
            named["test" if "t10k" in file.plain_name.name else split_of(file)].append(file)
        else:
            named[next(filter(None, map(split_in, paths[file.name])), None)].append(file)
    has_splits = len(named) > 1 and bool(named.keys() & {"valid", "test"})
    if rule == "cut" or not has_splits:
        if rule == "auto":
            _require_one_set(paths)
        return {"train": list(files)}, {name: _last(path) for name, path in paths.items()}
    if rule == "auto":
        _require_clear(named, paths)
    unnamed = named.pop(None, [])
    if "train" in named:
        for file in unnamed:
            notes.add("Left out, as in the folder of no split", file.name)
    elif unnamed:
        named["train"] = unnamed
    return {str(split): part for split, part in named.items()}, _classes(named, paths)


def _classes(
    named: dict[str | None, list[Input]], paths: dict[str, tuple[str, ...]]
) -> dict[str, str | None]:
    """The last folder but the split's. Archives often hold that twice, as train/train/cat."""
    classes = {}
    for files in named.values():
        places = [(file.name, *_split_folder(paths[file.name])) for file in files]
        is_twice = all(below[:1] == (folder,) for _, _, folder, below in places)
        for name, above, _, below in places:
            classes[name] = _last((*above, *below[is_twice:]))
    return classes


def _split_folder(path: tuple[str, ...]) -> tuple[tuple[str, ...], str, tuple[str, ...]]:
    """The folders above the first that is named for a split, that one, and those below it."""
    at = next((k for k, name in enumerate(path) if split_in(name)), None)
    return (path, "", ()) if at is None else (path[:at], path[at], path[at + 1 :])


def _last(path: tuple[str, ...]) -> str | None:
    return path[-1] if path else None


def _require_clear(named: dict[str | None, list[Input]], paths: dict[str, tuple[str, ...]]) -> None:
    """Refuse a folder that may be a split or a class: it holds images, as others beside it do."""
    others = {paths[file.name][:-1] for file in named.get(None, []) if paths[file.name]}
    for path in dict.fromkeys(paths.values()):
        above, folder, below = _split_folder(path)
        is_clear = "train" in named and _ONLY_A_SPLIT.fullmatch(folder)
        if folder and not below and above in others and not is_clear:
            raise InputError(
                f"Cannot tell whether {'/'.join(path)} is a split or a class. {_SETTINGS}"
            )
    left_out = named.get(None, []) if "train" in named else []
    if 2 * len(left_out) > len(paths):
        folders = dict.fromkeys("/".join(paths[file.name]) or "." for file in left_out)
        raise InputError(
            f"Most of the images would be left out, as in the folder of no split: "
            f"{listing(folders)}. Move them into that of a split. {_SETTINGS}"
        )


def _require_one_set(paths: dict[str, tuple[str, ...]]) -> None:
    """Refuse folders that may be splits under other names, since all would be trained on.

    Those are two folders of one class, and a folder beside one that holds the training classes.
    """
    folders = list(filter(None, dict.fromkeys(paths.values())))
    by_class = {path[-1]: path for path in folders}
    pairs = [(path, by_class[path[-1]]) for path in folders if path != by_class[path[-1]]]
    training = [path for path in folders if any(map(_ONLY_A_SPLIT.fullmatch, path[:-1]))]
    pairs += product(training[:1], sorted(set(folders) - set(training)))
    if pairs:
        first, second = map("/".join, pairs[0])
        raise InputError(
            f"Cannot tell whether {first} and {second} are in different splits. If so, name their "
            "folders train, val or test. To read all images as one set and cut the splits from "
            "that, set data.splits=cut."
        )
