"""The record that a build passes from stage to stage for each of its sources."""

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
    """One open source, what is taken from it, and the resources that all the build's sources share.

    Attributes:
        source: The dataset, or the earlier version, that is read.
        description: The cameras and columns that the source has.
        recipe: The build's settings.
        schema: The cameras and columns that the build takes from this source.
        executor: Runs tasks, in this process, in a pool of workers or on Ray.
        spool: The temporary file that holds the episodes' numbers between the stages.
        progress: Whether to show progress, or a function that receives it.
        scan_cache: The store that keeps the bytes which are read from a remote source while its numbers are checked,
            so that a rerun need not fetch them again. With None they are not kept.
        never_skim: The numbers of the episodes that must be read whole. The others may be skimmed, which means
            fetching their numbers without the pictures that lie between them. With None, none is skimmed.
    """

    source: Source
    description: Description
    recipe: Recipe
    schema: Schema
    executor: Executor
    spool: Spool
    progress: Reporting
    scan_cache: Storage | None = None
    never_skim: frozenset[int] | None = None

    @property
    def location(self) -> str:
        """The source's folder or URL, or STORE@ID if the source is a version."""
        if isinstance(self.source, StoredSource):
            return str(self.source.version)
        return self.source.storage.location

    @property
    def inventory(self) -> tuple[Item, ...]:
        """Everything in the source, with what the build uses it for or why it is left out."""
        return take_inventory(self.description, self.schema, self.recipe)

    def may_skim(self, episode: int) -> bool:
        return self.never_skim is not None and episode not in self.never_skim
