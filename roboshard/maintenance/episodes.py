"""A version's episodes as the rows of a table that can be edited and given back to a build."""

from collections.abc import Sequence

from roboshard.config.episode_table import Cell
from roboshard.format.manifest import SPLITS
from roboshard.store.identity import Identity, identities
from roboshard.store.origins import Origins
from roboshard.store.version import Version

Row = dict[str, Cell]


def episode_row(identity: Identity, texts: Sequence[str], frames: range, split: str | None, origins: Origins) -> Row:
    """Given back as it is, it changes nothing. So several instructions, which one cell would replace, are a note."""
    origin = origins.find(identity.number)
    return {
        "episode": identity.number,
        "instruction": texts[0] if len(texts) == 1 else None,
        "start": frames.start,
        "stop": frames.stop,
        "drop": None,
        "weight": 1,
        "length": len(frames),
        "split": split,
        "source": origin and origin.source,
        "source_episode": origin and origin.episode,
        "note": f"{len(texts)} instructions: {' > '.join(texts)}"[:500] if len(texts) > 1 else None,
        "check": identity.check,
    }


def episode_rows(version: Version) -> list[Row]:
    origins, texts, said = Origins.of_version(version), version.instructions(), version.track("instruction")
    rows = []
    for identity, (_, start, length, first, split, _) in zip(
        identities(version), version.episodes.tolist(), strict=True
    ):
        own = [texts[number] for number in dict.fromkeys(said.span(start, start + length).tolist())]
        rows.append(episode_row(identity, own, range(first, first + length), SPLITS[split], origins))
    return rows
