"""Transforms: changes to the columns of one whole episode, which a preset lists and a build applies in order.

They run when an episode's numbers are first read, before any statistics are measured. A transform can add or replace
columns, drop steps, or leave the episode out. Its `name` and its fields are stored in the manifest, so renaming either
changes version ids.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.npy import Array
from roboshard.pipeline.presets.rules import RULES

Columns = dict[str, Array]  # numbers are (steps, width); text is (steps,) of str

# The name of a column (steps, 1) with each step's frame number in the source. It is added before the transforms run,
# and afterwards shows which steps they dropped.
FRAME = "(frame)"


@dataclass(frozen=True)
class Transform(ABC):
    """The base class of the transforms."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The columns that it adds or replaces."""
        return ()

    @abstractmethod
    def __call__(self, columns: Columns) -> Columns | None:
        """Return the episode's new columns, or None to leave the episode out."""

    def record(self) -> dict[str, Any]:
        """Return the transform as the manifest stores it."""
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class KeepIf(Transform):
    """Keeps an episode if `column` is above 0 at any of its steps."""

    name = "keep_if"
    column: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.column,)

    def __call__(self, columns: Columns) -> Columns | None:
        return columns if (columns[self.column] > 0).any() else None


@dataclass(frozen=True)
class FirstText(Transform):
    """Adds the text column `into`, which at each step has the first of `columns` that is not blank."""

    name = "first_text"
    columns: tuple[str, ...]
    into: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.columns

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.into,)

    def __call__(self, columns: Columns) -> Columns:
        steps = zip(*(columns[name] for name in self.columns), strict=True)
        first = [next(filter(str.strip, texts), "") for texts in steps]
        return columns | {self.into: np.array(first, object)}


@dataclass(frozen=True)
class KeepIfContains(Transform):
    """Keeps an episode if the text `column` contains `text` at its first step."""

    name = "keep_if_contains"
    column: str
    text: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.column,)

    def __call__(self, columns: Columns) -> Columns | None:
        return columns if self.text in columns[self.column][0] else None


@dataclass(frozen=True)
class DropSteps(Transform):
    """Drops the `first` and the `last` so many steps. The others keep their frame numbers and their pictures."""

    name = "drop_steps"
    first: int = 0
    last: int = 0

    @property
    def inputs(self) -> tuple[str, ...]:
        return ()

    def __call__(self, columns: Columns) -> Columns | None:
        stop = len(columns[FRAME]) - self.last
        if stop <= self.first:
            return None
        return {name: values[self.first : stop] for name, values in columns.items()}


@dataclass(frozen=True)
class Constant(Transform):
    """Adds the column `into`, which has the same `values` at every step."""

    name = "constant"
    into: str
    values: tuple[float, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return ()

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.into,)

    def __call__(self, columns: Columns) -> Columns:
        steps = len(columns[FRAME])
        return columns | {self.into: np.tile(np.array(self.values, np.float32), (steps, 1))}


@dataclass(frozen=True)
class Take(Transform):
    """Adds the column `into`, made by applying the function `RULES[rule]` to `column[:, start:stop]`."""

    name = "take"
    into: str
    column: str
    start: int = 0
    stop: int | None = None
    rule: str = "as_is"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.into,)

    def fits(self, width: int) -> bool:
        """Return whether a column of this width has the dimensions that are taken."""
        return -width <= self.start < width and (self.stop or 0) <= width

    def __call__(self, columns: Columns) -> Columns:
        values = columns[self.column]
        if values.dtype == object or not self.fits(values.shape[1]):
            raise ConfigError(f"The preset needs numbers {self.start}:{self.stop} of {self.column}, which has fewer.")
        values = values[:, self.start : self.stop]
        if not np.isfinite(values).all():
            # A rule could turn a NaN into a plausible number, and so hide a bad episode.
            return columns | {self.into: values * np.nan}
        return columns | {self.into: RULES[self.rule](values)}
