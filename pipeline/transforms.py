"""Named changes to a whole episode's columns, made before statistics. Presets are lists of them."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from roboshard.npy import Array

Columns = dict[str, Array]  # numbers are (steps, width); text is (steps,) of str


@dataclass(frozen=True)
class Transform(ABC):
    name: ClassVar[str]

    @property
    @abstractmethod
    def needs(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @property
    def gives(self) -> tuple[str, ...]:
        """The columns that it adds or replaces."""
        return ()

    @abstractmethod
    def __call__(self, columns: Columns) -> Columns | None:
        """The episode's new columns, or None to leave the episode out."""

    def record(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class KeepIf(Transform):
    """Keep an episode if a flag is set at any of its steps."""

    name = "keep_if"
    column: str

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.column,)

    def __call__(self, columns: Columns) -> Columns | None:
        return columns if (columns[self.column] > 0).any() else None


@dataclass(frozen=True)
class FirstText(Transform):
    """At each step, the first of several texts that is not blank."""

    name = "first_text"
    columns: tuple[str, ...]
    into: str

    @property
    def needs(self) -> tuple[str, ...]:
        return self.columns

    @property
    def gives(self) -> tuple[str, ...]:
        return (self.into,)

    def __call__(self, columns: Columns) -> Columns:
        steps = zip(*(columns[name] for name in self.columns), strict=True)
        first = [next(filter(str.strip, texts), "") for texts in steps]
        return columns | {self.into: np.array(first, object)}
