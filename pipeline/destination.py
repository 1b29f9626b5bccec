"""Where a build's episodes go: by default, into a new version of their own.

The stages of a build call the methods of `Destination` at fixed points. An append, which adds the episodes to an
existing version, is the subclass in append.py and overrides most of them.

A user can mark episodes of a store as held out. A destination refuses a version that would train on a marked episode,
which is called a leak.
"""

import contextlib
from collections.abc import Callable

import numpy as np
from typing_extensions import Self

from roboshard.errors import ConfigError
from roboshard.format.manifest import Manifest
from roboshard.pipeline.context import Context
from roboshard.pipeline.plan.planner import BuildPlan
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import Description
from roboshard.store import Store
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import columns_sign
from roboshard.store.leases import Lease
from roboshard.store.marks import Marks
from roboshard.store.storage import Storage
from roboshard.store.version import Version

# Writes the tables of a build's episodes to a storage, and returns the manifest that describes them.
TableWriter = Callable[[Storage], Manifest]


class Destination:
    """A new version of a store. Use it as a context manager, so that its lease is released at the end.

    Args:
        store: The store in which the version is published.
        tag: The tag to point at the version, or None to move no tag.
        stats_version: The version whose statistics the build applies, or None if it measures its own.

    Attributes:
        base: The version whose episodes come before the build's. Only an append has one.
    """

    def __init__(self, store: Store, tag: str | None, stats_version: Version | None) -> None:
        self.store = store
        self.storage = store.storage
        self.stats_version = stats_version
        self.base: Version | None = None
        self._tag = tag
        self._lease: Lease | None = None
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def lease(self) -> Lease:
        """Return the lease that stops `roboshard gc` from deleting shards which no version names yet.

        It is taken at the first call, so that a build which is refused early writes nothing to the store.
        """
        if self._lease is None:
            self._lease = self._exit_stack.enter_context(Lease(self.storage, "write"))
            self._lease.sweep()
            self._exit_stack.callback(self._lease.sweep)
        return self._lease

    def adapt_recipe(self, recipe: Recipe, description: Description, location: str) -> Recipe:
        """Return the recipe for one source, with any choice of columns that this destination requires."""
        return recipe

    def check_plan(self, context: Context, plan: BuildPlan) -> None:
        """Raise if the planned episodes cannot go here. A new version accepts any plan."""

    def check_marks(self, context: Context, plan: BuildPlan, marks: Marks) -> None:
        """Raise ConfigError if the version would train on an episode that these marks hold out."""
        refuse_leak(leaked_episodes(context, plan, marks), self.storage)

    def begin(self) -> None:
        """Get ready for shards to be written."""
        self.lease()

    def write_tables(self, write_new_tables: TableWriter) -> Manifest:
        """Write the version's tables to the store, and return its manifest."""
        return write_new_tables(self.storage)

    def move_tag(self, id: str) -> None:
        """Point the tag at the version that has been published."""
        if self._tag:
            self.store.set_tag(self._tag, id)


def leaked_episodes(context: Context, plan: BuildPlan, marks: Marks) -> Ranges:
    """Return the numbers of the plan's training episodes that are marked as held out."""
    columns_hash = columns_sign(plan.format.action, plan.format.state)
    identities = (episode.identity(context.spool, columns_hash) for episode in plan.episodes.values())
    training = [number for number in plan.episodes if plan.splits[number] == "train"]
    return marks.among(identities).leaked(np.array(training, np.int64))


def refuse_leak(episodes: Ranges, marked_in: Storage, remedy: str = "Name them in --val-episodes or --exclude") -> None:
    """Raise ConfigError if there are any leaked episodes.

    They are not simply moved to the other split, because a version's id must follow from its source and recipe alone.

    Args:
        episodes: The training episodes that are marked as held out.
        marked_in: The store that has the marks.
        remedy: What the error tells the user to do.
    """
    if episodes.spans:
        problem = f"Episodes {episodes} are marked as held out in {marked_in.location}"
        raise ConfigError(f"{problem}, and this build would train on them. {remedy}.")
