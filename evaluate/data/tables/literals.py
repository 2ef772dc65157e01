"""Lists and objects that were saved in one cell of a CSV file. Nothing in them is executed."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints an array's items without commas, and Python would join such strings into one.
_ITEM_END = re.compile(rf"""(?:{_STRING}|[}}\]\d])(?P<gap>\s+(?=['"{{\[\d]))?""")
_LONGEST_REPR = 1 << 22
DEEPEST = 100  # lists and objects within each other


def unpack(cell: Any) -> Any:
    """Parse a string as JSON, or as the repr that pandas writes. Any other cell is unchanged."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return cell if is_too_deep(value := json.loads(cell)) else value
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if len(cell) <= _LONGEST_REPR:
            source = _ITEM_END.sub(lambda end: end[0] + ("," if end["gap"] else ""), cell.strip())
            return _value(ast.parse(source, mode="eval").body)
    return cell


def is_too_deep(value: Any) -> bool:
    """Whether lists and objects are nested beyond `DEEPEST`, which would overflow the stack."""
    level = [value]
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [part for parts in inner for part in parts if isinstance(part, list | dict)]
        if not level:
            return False
    return True


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, values):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [content]):
            return _value(content)  # array([7], dtype=int32) or np.int64(7)
        case ast.Constant(str() | int() | float() | None) | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")
