"""Reading a settings file."""

import os
import re
from typing import Any

import yaml

from roboshard.errors import ConfigError, suggest

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded
MAX_KEYS = 2000  # in one mapping

_PATH_KEYS: tuple[str, ...] = ("source", "store", "stats_from", "append_to", "vae", "text_encoder", "backbone_weights")
_PATH_KEYS += ("refs", "like", "output", "resume", "init", "cache_dir")
_VARIABLE = re.compile(r"\$\{([^}]*)\}|^\$([A-Za-z_]\w*)(?=/|$)")


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's mapping, with every scalar as text or None.

    The setting decides the type, because YAML's own guesses are wrong here: it reads the range 52:54 as 3174.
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
    """As `read_yaml`. `path` is for messages."""
    try:
        _check_size(data, path)
        root = yaml.compose(data, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold `key: value` lines.")
    budget = iter(range(MAX_VALUES))

    def convert(node: yaml.Node, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise _too_large(path)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        if len(node.value) > MAX_KEYS:
            raise ConfigError(f"{path} has a mapping with more keys than the limit of {MAX_KEYS:,}.")
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = f"{path}, line {key.start_mark.line + 1}"
            content = convert(value, depth + 1)
            if key.tag.endswith(":merge"):
                for base in content if isinstance(content, list) else [content]:
                    if not isinstance(base, dict):
                        raise ConfigError(f"{where}: only mappings can be merged.")
                    inherited = base | inherited
            elif not isinstance(key.value, str):
                raise ConfigError(f"{where}: a key must be plain text.")
            elif key.value in own:
                raise ConfigError(f"{where}: {key.value!r} is given twice.")
            else:
                own[key.value] = content
        return inherited | own

    return dict(convert(root, 0))


def _too_large(path: str | os.PathLike[str]) -> ConfigError:
    return ConfigError(f"{path} nests deeper than {MAX_DEPTH} levels or has over {MAX_VALUES:,} values.")


def _check_size(data: bytes, path: str | os.PathLike[str]) -> None:
    """Before a tree is made of it, which takes long, and for which libyaml recurses without a limit."""
    depth = values = 0
    for event in yaml.parse(data, yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH + 1 or values > MAX_VALUES:
            raise _too_large(path)


def expand_path(key: str, path: str) -> str:
    """A path from a file as a shell would read it: with ${NAME}, and a leading $NAME or ~, filled in."""

    def fill(match: re.Match[str]) -> str:
        name = match[1] or match[2] or ""
        if not os.environ.get(name):
            raise ConfigError(f"{key} has {match[0][:100]}, and no environment variable of that name is set.")
        return os.environ[name]

    return os.path.expanduser(_VARIABLE.sub(fill, path))


def _expand_paths(key: str, value: Any) -> Any:
    """Also in a list of paths, and in a mapping from paths to their weights."""
    if isinstance(value, list):
        return [_expand_paths(key, item) for item in value]
    if isinstance(value, dict):
        return {expand_path(key, path): weight for path, weight in value.items()}
    return value and expand_path(key, value)


def read_flags(path: str | os.PathLike[str], known: list[str]) -> dict[str, Any]:
    """A command's settings from a file. Keys may be spelled like flags."""
    given: dict[str, Any] = {}
    for spelling, value in read_yaml(path).items():
        key = spelling.lstrip("-").replace("-", "_")
        if key in given:
            raise ConfigError(f"{path}: {key!r} is given twice.")
        if key not in known:
            raise ConfigError(f"{path}: There is no key {key!r}. {suggest(key, known)}")
        is_path = key in _PATH_KEYS or (key == "edits" and isinstance(value, str))
        given[key] = _expand_paths(f"{path}: {key}", value) if is_path else value
    return given
