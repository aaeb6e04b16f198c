"""Reads YAML safely, and says in one line what is wrong with it."""

import os

import yaml

_MAX_BYTES = 1_000_000
_MAX_NODES = 1_000_000  # more than a file of that size can hold without aliases


class ConfigError(ValueError):
    """A bad option or configuration file."""


def read_yaml(path: str | os.PathLike[str]) -> dict[object, object]:
    try:
        with open(path, "rb") as file:  # as bytes, so that the parser honours a BOM
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"{path}: the file is over 1 MB, too large for a configuration")
    document = parse_yaml(content, str(path))
    if not isinstance(document, dict):
        found = "nothing" if document is None else f"a {type(document).__name__}"
        raise ConfigError(f"{path}: expected keys such as 'device_placement: true', found {found}")
    return document


def parse_yaml(content: str | bytes, source: str) -> object:
    try:
        loader = yaml.SafeLoader(content)
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root, {})
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "\xa0" in (getattr(error.problem_mark, "buffer", None) or ""):
            problem += "; replace the file's non-breaking spaces with plain ones"
        raise ConfigError(f"{source}{line}: {problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: save it as UTF-8 ({str(error).splitlines()[0]})") from None
    except RecursionError:
        raise ConfigError(f"{source}: the values nest too deeply") from None
    except ValueError as error:  # such as the date 2025-13-45
        raise ConfigError(f"{source}: {error}") from None


def _check(node: yaml.Node, sizes: dict[int, float]) -> float:
    """Refuse duplicate keys and runaway aliases. Returns the size of `node` once expanded."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in sizes:
        sizes[id(node)] = float("inf")  # what an alias to an enclosing node expands to
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_duplicates([key for key, _ in node.value])
            children = [child for pair in node.value for child in pair]
        sizes[id(node)] = 1 + sum(_check(child, sizes) for child in children)
    if sizes[id(node)] > _MAX_NODES:
        raise _error(node, f"aliases expand to more than {_MAX_NODES:,} values; write them out")
    return sizes[id(node)]


def _refuse_duplicates(keys: list[yaml.Node]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                first = lines[key.value]
                raise _error(key, f"duplicate key {key.value!r}, first on line {first}; keep one")
            lines[key.value] = key.start_mark.line + 1


def _error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
