"""The console's HTTP API, under /api. It serves only the console's own page, and may change together with it.

FastAPI reads each handler's arguments from the URL or the JSON body, by their names and types. `name` is the folder
name of a store or a run, and `number` is an episode's number. A mark is a reviewer's decision about an episode:
approved, rejected, or held out for validation. A store's `Marks` also hold the reviewer's corrections and target.
"""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Path, Query

from roboshard.store.marks import Correction, Marks
from roboshard.store.playback import Playback
from roboshard.train.console import Json, processes
from roboshard.train.console.builds import BuildManager
from roboshard.train.console.difference import describe_difference
from roboshard.train.console.gpus import GpuReport, read_gpus
from roboshard.train.console.review import Review, read_steps
from roboshard.train.console.runs import RunCatalog, summarize_run
from roboshard.train.console.stores import StoreCatalog
from roboshard.train.console.training import NewRunForm, RunLauncher, describe_parameters

_MAX_INTEGER = 2**62  # leaves room for arithmetic in NumPy's int64
_MAX_PAGE_SIZE = 500  # episodes

Mark = Literal["approved", "rejected", "held_out"]
MarkFilter = Literal[Mark, "unmarked"] | None
EpisodeNumber = Annotated[int, Path(ge=0, le=_MAX_INTEGER)]
NonNegative = Annotated[int, Query(ge=0, le=_MAX_INTEGER)]
CurveCursor = Annotated[str, Query(pattern=r"^(\d{1,15}-\w+)?$")]  # "OFFSET-HASH", or empty at first


@dataclass(frozen=True)
class MarkForm:
    episodes: list[int]
    mark: Mark | None  # None removes their marks
    only_unmarked: bool = False  # whether episodes that already have a mark keep it


@dataclass(frozen=True)
class BuildForm:
    tag: str = "curated"
    unmarked: bool = False  # whether the new version also takes the episodes that have no mark


def store_routes(stores: StoreCatalog, builds: BuildManager) -> APIRouter:
    """Listing stores, comparing their versions, and building new ones."""
    router = APIRouter(prefix="/api/stores")

    @router.get("")
    def list_stores() -> Json:
        descriptions = [stores.describe(name) for name in stores.folder.entries()]
        return {"folder": str(stores.folder.root), "stores": descriptions}

    @router.get("/{name}")
    def get_store(name: str) -> Json:
        """The store as the list describes it, and also the state of its build."""
        return builds.describe_store(name)

    @router.put("/{name}/target")
    def set_target(name: str, target: Annotated[int | None, Body(embed=True, ge=1, le=10**9)] = None) -> Json:
        """Set how many approved episodes the reviewer wants to collect."""
        stores.update_marks(name, lambda marks: replace(marks, target=target))
        return builds.describe_store(name)

    @router.get("/{name}/{before_id}/diff/{after_id}")
    def compare_versions(name: str, before_id: str, after_id: str) -> Json:
        return describe_difference(stores.version(name, before_id), stores.version(name, after_id))

    @router.post("/{name}/{version_id}/build")
    def start_build(name: str, version_id: str, form: BuildForm) -> Json:
        builds.start(name, version_id, form.tag, include_unmarked=form.unmarked)
        return builds.describe_store(name)

    return router


def review_routes(stores: StoreCatalog, builds: BuildManager) -> APIRouter:
    """Viewing, marking and correcting one version's episodes."""
    router = APIRouter(prefix="/api/stores/{name}/{version_id}")

    def open_review(name: str, version_id: str) -> Review:
        return Review(stores.version(name, version_id), stores.marks(name))

    @router.get("/episodes")
    def list_episodes(
        name: str,
        version_id: str,
        first: NonNegative = 0,
        offset: Annotated[int, Query(ge=-_MAX_PAGE_SIZE, le=_MAX_INTEGER)] = 0,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = 25,
        mark: MarkFilter = None,
    ) -> Json:
        """A page of the list, which begins `offset` rows from the episode numbered `first` (before it, if < 0)."""
        return open_review(name, version_id).list_episodes(mark, anchor=first, offset=offset, limit=limit)

    @router.get("/episodes/{number}")
    def get_episode(name: str, version_id: str, number: EpisodeNumber, mark: MarkFilter = None) -> Json:
        return open_review(name, version_id).describe_episode(number, mark)

    @router.get("/episodes/{number}/steps")
    def get_steps(
        name: str, version_id: str, number: EpisodeNumber, start: NonNegative, count: Annotated[int, Query(ge=1, le=64)]
    ) -> list[Json]:
        episode = Playback.of(stores.version(name, version_id), number)
        return read_steps(episode, start, count)

    @router.put("/episodes/{number}/correction")
    def set_correction(name: str, version_id: str, number: EpisodeNumber, correction: Correction) -> Json:
        """Answers with the correction as it was saved, in which the instruction's whitespace is tidied."""
        version = stores.version(name, version_id)
        stores.update_marks(name, lambda marks: Review(version, marks).with_correction(number, correction))
        saved_corrections = stores.marks(name).corrections_on(version)
        return asdict(saved_corrections.get(number, Correction()))

    @router.get("/marks")
    def get_marks(name: str, version_id: str, episode: Annotated[list[int], Query()]) -> list[str | None]:
        """The marks of the episodes in `?episode=1&episode=2`."""
        return open_review(name, version_id).marks_of(episode)

    @router.put("/marks")
    def set_marks(name: str, version_id: str, form: MarkForm) -> Json:
        version = stores.version(name, version_id)

        def apply_form(marks: Marks) -> Marks:
            return Review(version, marks).with_mark(form.episodes, form.mark, form.only_unmarked)

        stores.update_marks(name, apply_form)
        return builds.describe_store(name)

    return router


def run_routes(runs: RunCatalog, launcher: RunLauncher) -> APIRouter:
    """Starting, watching, stopping and resuming training runs."""
    router = APIRouter(prefix="/api")

    @router.get("/gpus")
    def list_gpus() -> GpuReport:
        return read_gpus()

    @router.get("/parameters")
    def list_parameters() -> list[Json]:
        return describe_parameters()

    @router.get("/runs")
    def list_runs() -> list[Json]:
        return [launcher.with_resume_obstacle(summary) for summary in runs.summaries()]

    @router.post("/runs")
    def start_run(form: NewRunForm) -> Json:
        return {"name": launcher.start(form)}

    @router.get("/runs/{name}")
    def get_run(name: str, cursor: CurveCursor = "") -> Json:
        return launcher.with_resume_obstacle(runs.details(name, cursor))

    @router.post("/runs/{name}/stop")
    def stop_run(name: str, confirmed: bool = False) -> Json:
        run = runs.find(name)
        if not confirmed and processes.stop_would_lose_progress(run):
            return {"needs_confirming": True}
        processes.stop(run)
        return summarize_run(run)

    @router.post("/runs/{name}/kill")
    def kill_run(name: str) -> Json:
        run = runs.find(name)
        processes.kill(run)
        return summarize_run(run)

    @router.post("/runs/{name}/resume")
    def resume_run(name: str) -> Json:
        launcher.resume(name)
        return summarize_run(runs.find(name))

    return router
