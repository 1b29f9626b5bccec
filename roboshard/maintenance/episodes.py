"""The rows of the CSV table of episodes that `roboshard info --episodes` and `roboshard doctor --rank` print.

A user edits the table and gives it to `roboshard build --edits`. A row that is given back unedited changes nothing.
"""

from collections.abc import Sequence

from roboshard.config.episode_table import Cell
from roboshard.format.manifest import SPLITS
from roboshard.store.identity import Identity, identities
from roboshard.store.origins import Origins
from roboshard.store.version import Version

Row = dict[str, Cell]  # by column name

_MAX_NOTE_LENGTH = 500


def episode_row(identity: Identity, texts: Sequence[str], frames: range, split: str | None, origins: Origins) -> Row:
    """One episode's row.

    Args:
        identity: The episode's number, and the checksum by which a build recognizes it.
        texts: Its distinct instructions, in order.
        frames: The frames that it has, by their numbers in the recording.
        split: "train" or "val", or None if that is not decided yet.
        origins: Tells from which source each episode came.
    """
    # A filled `instruction` cell replaces the instruction of every step. So several are listed in `note` instead.
    instruction = texts[0] if len(texts) == 1 else None
    note = None
    if len(texts) > 1:
        note = f"{len(texts)} instructions: {' > '.join(texts)}"[:_MAX_NOTE_LENGTH]
    origin = origins.find(identity.number)
    return {
        "episode": identity.number,
        "instruction": instruction,
        "start": frames.start,
        "stop": frames.stop,
        "drop": None,
        "weight": 1,
        "length": len(frames),
        "split": split,
        "source": origin.source if origin else None,
        "source_episode": origin.episode if origin else None,
        "note": note,
        "check": identity.check,
    }


def episode_rows(version: Version) -> list[Row]:
    """A row for each of a version's episodes, in the order of their numbers."""
    origins = Origins.of_version(version)
    all_texts = version.instructions()
    text_indices = version.track("instruction")  # for each step, a position in `all_texts`
    episodes = version.episodes[["start", "length", "first_frame", "split"]].tolist()
    rows = []
    for identity, (start, length, first_frame, split_index) in zip(identities(version), episodes, strict=True):
        distinct_indices = dict.fromkeys(text_indices.span(start, start + length).tolist())
        texts = [all_texts[index] for index in distinct_indices]
        frames = range(first_frame, first_frame + length)
        rows.append(episode_row(identity, texts, frames, SPLITS[split_index], origins))
    return rows
