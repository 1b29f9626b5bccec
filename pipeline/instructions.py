"""Checking that a source's default instruction column holds real instructions, and finding a better one if not.

Many datasets have a placeholder ("none") or a code name ("pick_cube") in the usual column, and the real sentence in
another. When neither a flag nor a preset names the column, the build takes the other column if it is the one clear
candidate. Otherwise it stops, and lists the choices.

Some formats also list an episode's tasks in its metadata. An episode is "conflicting" if none of those listed tasks
appears in its steps.
"""

import contextlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from roboshard.errors import SourceError
from roboshard.pipeline.context import Context
from roboshard.pipeline.sources import BadEpisode, Description, Episode, Source
from roboshard.pipeline.sources.cameras import words

Texts = tuple[str, ...]  # the distinct instructions of one episode

_MAX_SAMPLED_EPISODES = 32  # in which the other columns are read
_MAX_EXAMPLE_LENGTH = 80  # characters of an instruction in a message
_PLACEHOLDERS = {"", "none", "null", "nan", "n/a", "unknown", "default", "dummy", "task", "todo", "valid"}

# Words in a column's name that show whether it holds instructions: surely, probably, or probably not.
_SURE_WORDS = {"instruction", "instructions", "prompt"}
_LIKELY_WORDS = _SURE_WORDS | {
    *("lang", "language", "task", "tasks", "remark", "remarks", "description", "annotation", "annotations"),
    *("text", "caption", "goal", "command"),
}
_UNLIKELY_WORDS = {
    *("path", "file", "folderpath", "id", "uid", "date", "time", "version", "type", "mode", "category", "family"),
    *("building", "location", "scene", "robot", "env", "model", "bddl", "collector", "operator", "author"),
    *("annotator", "status", "quality", "validity", "subtask", "persistent", "events"),
}

_log = logging.getLogger("roboshard")


def conflicts_with(texts: Texts, listed_tasks: Texts) -> bool:
    """Return whether some tasks are listed for an episode, and the texts of its steps include none of them.

    Letter case and punctuation make no difference. A listed task that is a placeholder or a number does not count.
    """
    if not listed_tasks or texts[0] in listed_tasks:
        return False
    tasks = {_normalize(task) for task in listed_tasks if not _is_blank(task) and not task.strip().isdigit()}
    return bool(tasks) and tasks.isdisjoint(map(_normalize, texts))


def find_better_instruction(
    context: Context,
    episodes: Mapping[int, Episode],
    default_texts: Mapping[int, Texts],
    conflicting: Mapping[int, Texts],
) -> str | None:
    """Decide whether another column should replace the source's default instruction.

    Args:
        context: The source, whose schema takes the default column.
        episodes: The source's episodes, by number.
        default_texts: What the default column holds in each good episode.
        conflicting: The listed tasks of each conflicting episode.

    Returns:
        The other column's name, as --instruction takes it, or None to keep the default.

    Raises:
        SourceError: Only the user can tell which column is meant.
    """
    without_real_text = [number for number, texts in default_texts.items() if not any(map(_is_real, texts))]
    blank = {number for number in without_real_text if all(map(_is_blank, default_texts[number]))}
    # Many datasets have some episodes that nobody annotated, so blanks are suspect only if most episodes are blank.
    suspects = without_real_text
    if len(blank) <= len(default_texts) / 2:
        suspects = [number for number in without_real_text if number not in blank or number in conflicting]

    # Where the steps have real text and the metadata lists other tasks, either could be right.
    conflicting_with_real_text = conflicting.keys() - set(suspects)
    if conflicting_with_real_text:
        raise _conflict_error(context, min(conflicting_with_real_text), default_texts, conflicting)
    if not suspects:
        return None

    stride = len(suspects) // _MAX_SAMPLED_EPISODES + 1
    examples = _find_columns_with_real_text(context, [episodes[number] for number in suspects[::stride]])
    if not examples:
        if conflicting:
            raise _conflict_error(context, min(conflicting), default_texts, conflicting)
        return None

    first_suspect = suspects[0]
    flaw = "blank" if first_suspect in blank else "a code name"
    problem = f"The instruction is {flaw} in {len(suspects):,} episode(s)"
    name = next(iter(examples))
    if len(examples) > 1 or not _is_named_like_an_instruction(name):
        default = context.description.instruction
        if default:
            examples[default] = default_texts[first_suspect][0]
        raise _choice_error(context, f"{problem}, and there is other text", examples)
    example = examples[name][:_MAX_EXAMPLE_LENGTH]
    _log.warning(
        "%s, so %s is taken: %r. --instruction chooses.", problem, name, example, extra={"kind": "instruction"}
    )
    return name


def check_replacement(
    context: Context, name: str, default_texts: Mapping[int, Texts], new_texts: Mapping[int, Texts]
) -> None:
    """Raise SourceError if replacing the default column made an episode bad, or took its real instruction away.

    Args:
        context: The source, whose schema takes the default column.
        name: The column that replaced the default.
        default_texts: What the default column holds in each episode that is good with it.
        new_texts: What the new column holds in each episode that is good with it.
    """
    for number, old_texts in default_texts.items():
        real_texts = tuple(filter(_is_real, old_texts))
        if number in new_texts and not conflicts_with(new_texts[number], real_texts):
            continue
        examples = {name: new_texts[number][0] if number in new_texts else ""}
        default = context.description.instruction
        if default:
            examples[default] = old_texts[0]
        problem = f"{name} suits some episodes better than the default, but not episode {number}"
        raise _choice_error(context, problem, examples)


def _normalize(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _is_blank(text: str) -> bool:
    return text.strip().lower() in _PLACEHOLDERS


def _is_code_name(text: str) -> bool:
    """Return whether a text is an identifier, such as pick_cube, TidySplitA or task3."""
    is_one_ascii_word = re.fullmatch(r"[!-~]+", text.strip())
    has_digit_separator_or_camel_case = re.search(r"[_\d/]|\w[.-]\w|[a-z][A-Z]", text)
    return bool(is_one_ascii_word and has_digit_separator_or_camel_case)


def _is_real(text: str) -> bool:
    """Return whether a text could be an instruction: it is no placeholder, code name, JSON, XML or path."""
    return not (_is_blank(text) or _is_code_name(text) or text.lstrip().startswith(("{", "[", "<?", "/")))


def _head_noun(name: str) -> str:
    """Return the word that says what a column is: "task" for `coarse_task_index`, and "space" for `command_space`."""
    return next((word for word in reversed(words(name)) if word != "index"), "")


def _has_likely_word(name: str) -> bool:
    return not _LIKELY_WORDS.isdisjoint(words(name))


def _is_named_like_an_instruction(name: str) -> bool:
    """A bare `description` may describe the whole dataset, so it needs another word, as in `task_description`."""
    return _head_noun(name) in _LIKELY_WORDS and _has_likely_word(name.lower().replace("description", ""))


def _candidate_columns(description: Description) -> dict[str, str]:
    """List the other columns that could hold the instruction, by the name that --instruction takes for each."""
    columns = {name: name for name, column in description.columns.items() if column.is_text}
    for name, column in description.instructions.items():
        if name in columns or _has_likely_word(name):
            columns[name] = column
    # A column can have several names. Going backwards leaves it with the first of them.
    name_of_column = {}
    for name, column in reversed(columns.items()):
        if _UNLIKELY_WORDS.isdisjoint(words(name)) and column != description.instruction:
            name_of_column[column] = name
    return {name: column for column, name in reversed(name_of_column.items())}


@dataclass(frozen=True)
class _ReadTextsTask:
    source: Source
    column: str
    episodes: list[Episode]


def _read_texts(task: _ReadTextsTask) -> list[Texts]:
    """Read one column's distinct texts in each episode. An episode that cannot be read has none."""
    texts_by_episode: list[Texts] = []
    with contextlib.closing(task.source):
        for episode in task.episodes:
            try:
                values = task.source.read(episode, [task.column]).columns[task.column].tolist()
            except BadEpisode:
                values = []
            texts_by_episode.append(tuple(dict.fromkeys(value for value in values if isinstance(value, str))))
    return texts_by_episode


def _min_words(name: str) -> int:
    """The less a column's name suggests an instruction, the more words its text needs to be taken for one."""
    if _head_noun(name) in _SURE_WORDS:
        return 1
    if _has_likely_word(name):
        return 2
    return 3


def _find_columns_with_real_text(context: Context, episodes: list[Episode]) -> dict[str, str]:
    """Return an example text, by name, of each other column that has a real instruction in most of these episodes.

    Of several columns that hold the same texts, only the first is returned.
    """
    candidates = _candidate_columns(context.description)
    tasks = (_ReadTextsTask(context.source, column, episodes) for column in candidates.values())
    results = dict(context.executor.run(_read_texts, tasks))
    examples = {}
    accepted: list[list[Texts]] = []
    for position, name in enumerate(candidates):
        texts_by_episode = results[position]
        min_words = _min_words(name)
        all_real_texts = []
        episodes_with_sentence = 0
        for texts in texts_by_episode:
            real_texts = list(filter(_is_real, texts))
            all_real_texts += real_texts
            # Words are not counted beyond ASCII, since languages such as Chinese have no spaces.
            if any(len(text.split()) >= min_words or not text.isascii() for text in real_texts):
                episodes_with_sentence += 1
        if episodes_with_sentence > len(episodes) / 2 and texts_by_episode not in accepted:
            accepted.append(texts_by_episode)
            examples[name] = all_real_texts[0]
    return examples


def _conflict_error(
    context: Context, episode: int, default_texts: Mapping[int, Texts], conflicting: Mapping[int, Texts]
) -> SourceError:
    problem = f"In {len(conflicting):,} episode(s), such as {episode}, the steps have no task that the record lists"
    default = str(context.description.instruction)
    return _choice_error(context, problem, {"tasks": conflicting[episode][0], default: default_texts[episode][0]})


def _choice_error(context: Context, problem: str, examples: Mapping[str, str]) -> SourceError:
    """Make the error that asks the user to choose. `examples` has a text from each column, by the column's name."""
    lines = [f"{problem}. Say which is the instruction:"]
    for name, example in examples.items():
        lines.append(f"  --instruction {name}: {example[:_MAX_EXAMPLE_LENGTH]!r}")
    if not context.description.instruction:
        lines.append("  --instruction none")
    return SourceError("\n".join(lines))
