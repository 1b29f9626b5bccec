"""Where a build's episodes go: into a version of their own. appending.py has the other case."""

import contextlib
from collections.abc import Callable

import numpy as np
from typing_extensions import Self

from roboshard.errors import ConfigError
from roboshard.format.manifest import Manifest
from roboshard.pipeline.context import Context
from roboshard.pipeline.plan.planner import Plan
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import Description
from roboshard.store import Store
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import columns_sign
from roboshard.store.leases import Lease
from roboshard.store.marks import Marks
from roboshard.store.storage import Storage
from roboshard.store.version import Version

TableWriter = Callable[[Storage], Manifest]  # writes the tables of a build's episodes, and describes them


class Destination:
    """A new version of a store. Use it in a `with`, whose end releases the lease.

    Args:
        store: Where the version is published.
        tag: What to point at it, if anything.
        pinned: The version whose statistics apply, if they are not to be measured.
    """

    def __init__(self, store: Store, tag: str | None, pinned: Version | None) -> None:
        self.store = store
        self.storage = store.storage
        self.pinned = pinned
        self.base: Version | None = None  # whose episodes come first
        self._tag = tag
        self._lease: Lease | None = None
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def lease(self) -> Lease:
        """What keeps a gc away. It is taken at the first call, so that a refused build leaves no lease."""
        if self._lease is None:
            self._lease = self._exits.enter_context(Lease(self.storage, "write"))
            self._lease.sweep()
            self._exits.callback(self._lease.sweep)
        return self._lease

    def choose_columns(self, recipe: Recipe, source: Description, location: str) -> Recipe:
        """The recipe for the source at this location, with any columns that the destination asks for."""
        return recipe

    def check_plan(self, context: Context, plan: Plan) -> None:
        """Raise if the planned episodes cannot go here."""

    def check_marks(self, context: Context, plan: Plan, marks: Marks) -> None:
        """Raise if the version would train on an episode that these marks hold out."""
        refuse_leak(leaked(context, plan, marks), self.storage)

    def begin(self) -> None:
        """Get ready for shards to be written."""
        self.lease()

    def manifest(self, write_tables: TableWriter) -> Manifest:
        return write_tables(self.storage)

    def move_tag(self, id: str) -> None:
        if self._tag:
            self.store.set_tag(self._tag, id)


def leaked(context: Context, plan: Plan, marks: Marks) -> Ranges:
    """The plan's training episodes that are marked as held out."""
    columns = columns_sign(plan.format.action, plan.format.state)
    marked = marks.among(episode.identity(context.spool, columns) for episode in plan.episodes.values())
    training = [number for number in plan.episodes if plan.splits[number] == "train"]
    return marked.leaked(np.array(training, np.int64))


def refuse_leak(episodes: Ranges, marked_in: Storage, remedy: str = "Name them in --val-episodes or --exclude") -> None:
    """A refusal, and not a change of the split: the id must follow from the source and the recipe alone."""
    if episodes.spans:
        found = f"Episodes {episodes} are marked as held out in {marked_in.location}"
        raise ConfigError(f"{found}, and this build would train on them. {remedy}.")
