"""Reads YAML settings files, such as those of `--config`, with limits on their size and with variables in paths.

Every scalar is read as text, and the setting that it is for parses it later. YAML's own guesses at types would be wrong
here: it reads the episode range 52:54 as the base-60 number 3174.
"""

import os
import re
from typing import Any

import yaml

from roboshard.errors import ConfigError, suggest

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded
MAX_KEYS = 2000  # in one mapping

# The settings of any command whose values are paths.
_PATH_KEYS = (
    "source",
    "store",
    "stats_from",
    "append_to",
    "vae",
    "text_encoder",
    "backbone_weights",
    "refs",
    "like",
    "output",
    "resume",
    "init",
    "cache_dir",
)
# ${NAME} anywhere, or $NAME as the whole first part of a path.
_VARIABLE = re.compile(r"\$\{(?P<braced>[^}]*)\}|^\$(?P<leading>[A-Za-z_]\w*)(?=/|$)")


def read_flags(path: str | os.PathLike[str], known: list[str]) -> dict[str, Any]:
    """Read a command's settings from a file, and expand the variables in those that are paths.

    Args:
        path: The YAML file. Its keys may be spelled like flags, so `--image-size` and `image_size` are the same.
        known: The command's settings, spelled with underscores.

    Returns:
        The values as `read_yaml` gives them, by the names in `known`.

    Raises:
        ConfigError: The file cannot be read, or has a key that is unknown or given twice.
    """
    values: dict[str, Any] = {}
    for spelling, value in read_yaml(path).items():
        key = spelling.lstrip("-").replace("-", "_")
        if key in values:
            raise ConfigError(f"{path}: {key!r} is given twice.")
        if key not in known:
            raise ConfigError(f"{path}: There is no key {key!r}. {suggest(key, known)}")
        is_edits_file = key == "edits" and isinstance(value, str)  # edits can also be written out in place
        if key in _PATH_KEYS or is_edits_file:
            value = _expand_paths(f"{path}: {key}", value)
        values[key] = value
    return values


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a file whose top level is a mapping. Every scalar in the result is text or None.

    Raises:
        ConfigError: The file cannot be read, is not such a mapping, repeats a key, or exceeds a limit.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    return parse_yaml(data, path)


def parse_yaml(data: bytes, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Do what `read_yaml` does, for bytes that are already read. `path` only names them in messages."""
    try:
        _check_size(data, path)
        root = yaml.compose(data, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        one_line = " ".join(str(error).split())
        raise ConfigError(f"{path} is not valid YAML: {one_line}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold `key: value` lines.")
    return dict(_NodeConverter(path).convert(root, depth=0))


def _check_size(data: bytes, path: str | os.PathLike[str]) -> None:
    """Check the limits on the parser's events, since building the tree is slow and libyaml recurses without a limit."""
    depth = 0
    value_count = 0
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if isinstance(event, yaml.NodeEvent):
            value_count += 1
        if depth > MAX_DEPTH + 1 or value_count > MAX_VALUES:  # the top-level mapping does not count as nesting
            raise _too_large(path)


def _too_large(path: str | os.PathLike[str]) -> ConfigError:
    return ConfigError(f"{path} nests deeper than {MAX_DEPTH} levels or has over {MAX_VALUES:,} values.")


class _NodeConverter:
    """Turns YAML's node tree into dicts, lists and text.

    It checks the limits again, because aliases can make a small file expand into a huge or endless tree.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._value_count = 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self._value_count += 1
        if depth > MAX_DEPTH or self._value_count > MAX_VALUES:
            raise _too_large(self._path)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, depth)

    def _convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        if len(node.value) > MAX_KEYS:
            raise ConfigError(f"{self._path} has a mapping with more keys than the limit of {MAX_KEYS:,}.")
        merged: dict[str, Any] = {}  # from YAML's `<<: *anchor`
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            where = f"{self._path}, line {key_node.start_mark.line + 1}"
            value = self.convert(value_node, depth + 1)
            if key_node.tag.endswith(":merge"):
                bases = value if isinstance(value, list) else [value]
                for base in bases:
                    if not isinstance(base, dict):
                        raise ConfigError(f"{where}: only mappings can be merged.")
                    merged = base | merged  # an earlier base wins over a later one
            elif not isinstance(key_node.value, str):
                raise ConfigError(f"{where}: a key must be plain text.")
            elif key_node.value in explicit:
                raise ConfigError(f"{where}: {key_node.value!r} is given twice.")
            else:
                explicit[key_node.value] = value
        return merged | explicit


def expand_path(key: str, path: str) -> str:
    """Expand ${NAME}, a leading $NAME and a leading ~ in a path from a file. `key` names the setting in messages.

    Raises:
        ConfigError: The environment variable is unset or empty.
    """

    def variable_value(match: re.Match[str]) -> str:
        name = match["braced"] or match["leading"] or ""
        if not os.environ.get(name):
            raise ConfigError(f"{key} has {match[0][:100]}, and no environment variable of that name is set.")
        return os.environ[name]

    return os.path.expanduser(_VARIABLE.sub(variable_value, path))


def _expand_paths(key: str, value: Any) -> Any:
    """Expand a path, a list of paths, or the keys of a mapping from paths to their weights."""
    if isinstance(value, list):
        return [_expand_paths(key, item) for item in value]
    if isinstance(value, dict):
        return {expand_path(key, path): weight for path, weight in value.items()}
    if not value:
        return value
    return expand_path(key, value)
