"""What every stage of a build works with, for one of its sources."""

from dataclasses import dataclass

from roboshard.cli.progress import Reporting
from roboshard.pipeline.executors import Executor
from roboshard.pipeline.inventory import Item, take_inventory
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources import Description, Source
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.spool import Spool
from roboshard.store.storage import Storage


@dataclass(frozen=True)
class Context:
    source: Source
    description: Description  # what the source has
    recipe: Recipe  # what was asked for
    schema: Schema  # what is therefore taken
    executor: Executor
    spool: Spool  # holds the episodes' numbers between the stages
    progress: Reporting
    saved_in: Storage | None = None  # the store that keeps what the first pass reads of a remote source
    read_whole: frozenset[int] | None = None  # the episodes that it must not skim; None for all

    @property
    def location(self) -> str:
        """The source's, which for a version is STORE@ID."""
        return str(self.source.version) if isinstance(self.source, StoredSource) else self.source.storage.location

    def may_skim(self, episode: int) -> bool:
        return self.read_whole is not None and episode not in self.read_whole

    @property
    def inventory(self) -> tuple[Item, ...]:
        return take_inventory(self.description, self.schema, self.recipe)
