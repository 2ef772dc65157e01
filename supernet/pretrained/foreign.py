"""A Hugging Face model's config.json, read without transformers."""

import json
from pathlib import Path
from typing import Any

from ...search_spaces import InputError


def read_foreign_config(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a model's config: it must hold a JSON object.")
    return content
