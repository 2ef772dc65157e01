"""Optional dependencies, which only some commands and corpora need."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from ...search_spaces.errors import InputError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError:
        raise _missing(module, extra, purpose) from None


def require_installed(module: str, extra: str, purpose: str) -> None:
    """As `require`, but without the slow import: for checking a command's arguments."""
    if not find_spec(module):
        raise _missing(module, extra, purpose)


def _missing(module: str, extra: str, purpose: str) -> InputError:
    library = module.partition(".")[0]
    return InputError(f"{purpose} needs {library}: pip install 'parsearch[{extra}]'.")
