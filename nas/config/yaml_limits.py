"""YAML for settings: no key twice, and no aliases that expand without bound ("billion laughs")."""

from typing import IO, Any

import yaml

_LARGEST = 2**21  # nodes and characters, with every alias written out


def read_yaml(source: str | IO[bytes]) -> Any:
    """Raises ValueError for anything malformed."""
    try:
        return yaml.load(source, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(str(error)) from None


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > _LARGEST:
            raise yaml.YAMLError(f"its aliases expand to more than {_LARGEST:,} characters")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = "found a key that is given twice, or is not a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, float]) -> float:
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    if node not in known:
        known[node] = float("inf")  # which it stays if it holds itself
        mapping = isinstance(node, yaml.MappingNode)
        children = [part for pair in node.value for part in pair] if mapping else node.value
        known[node] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[node]
