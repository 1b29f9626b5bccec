"""The routes. They serve the page alone, and may change with it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Body, FastAPI, Query, Request, Response
from fastapi import Path as InPath
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from roboshard.errors import ConfigError, RoboshardError
from roboshard.store.marks import Correction
from roboshard.store.playback import Playback
from roboshard.train.console import guard, launch
from roboshard.train.console.builds import Builds
from roboshard.train.console.datasets import Datasets, Json
from roboshard.train.console.difference import describe_difference
from roboshard.train.console.gpus import Gpus, read_gpus
from roboshard.train.console.guard import Refusal
from roboshard.train.console.problems import as_refusal, problem
from roboshard.train.console.review import Review, read_steps
from roboshard.train.console.runs import Runs
from roboshard.train.console.training import Form, Training, describe_parameters

STATIC = Path(__file__).parent / "static"

Mark = Literal["approved", "rejected", "held_out"]
Filter = Literal[Mark, "unmarked"] | None
Number = Annotated[int, InPath(ge=0, le=2**62)]
Count = Annotated[int, Query(ge=0, le=2**62)]


@dataclass(frozen=True)
class Marking:
    episodes: list[int]
    mark: Mark | None
    only_unmarked: bool = False


@dataclass(frozen=True)
class BuildForm:
    tag: str = "curated"
    unmarked: bool = False  # whether those are taken too


def _dataset_routes(datasets: Datasets, builds: Builds) -> APIRouter:
    routes = APIRouter(prefix="/api/stores")

    @routes.get("")
    def stores() -> Json:
        return {"folder": str(datasets.folder.root), "stores": list(map(datasets.describe, datasets.folder.entries()))}

    @routes.get("/{name}")
    def store(name: str) -> Json:
        return builds.describe(name)

    @routes.put("/{name}/target")
    def set_target(name: str, target: Annotated[int | None, Body(embed=True, ge=1, le=10**9)] = None) -> Json:
        datasets.change_marks(name, lambda marks: replace(marks, target=target))
        return store(name)

    @routes.get("/{name}/{id}/diff/{other}")
    def diff(name: str, id: str, other: str) -> Json:
        return describe_difference(datasets.version(name, id), datasets.version(name, other))

    @routes.post("/{name}/{id}/build")
    def build(name: str, id: str, form: BuildForm) -> Json:
        builds.start(name, id, form.tag, form.unmarked)
        return store(name)

    return routes


def _review_routes(datasets: Datasets, builds: Builds) -> APIRouter:
    routes = APIRouter(prefix="/api/stores/{name}/{id}")

    def review(name: str, id: str) -> Review:
        return Review(datasets.version(name, id), datasets.marks(name))

    @routes.get("/episodes")
    def episodes(
        name: str,
        id: str,
        first: Count = 0,
        offset: Annotated[int, Query(ge=-500, le=2**62)] = 0,
        limit: Annotated[int, Query(ge=1, le=500)] = 25,
        mark: Filter = None,
    ) -> Json:
        return review(name, id).page(mark, first, offset, limit)

    @routes.get("/episodes/{number}")
    def episode(name: str, id: str, number: Number, mark: Filter = None) -> Json:
        return review(name, id).episode(number, mark)

    @routes.get("/episodes/{number}/steps")
    def steps(
        name: str, id: str, number: Number, start: Count, count: Annotated[int, Query(ge=1, le=64)]
    ) -> list[Json]:
        return read_steps(Playback.of(datasets.version(name, id), number), start, count)

    @routes.put("/episodes/{number}/correction")
    def correct(name: str, id: str, number: Number, correction: Correction) -> Json:
        version = datasets.version(name, id)
        datasets.change_marks(name, lambda marks: Review(version, marks).correcting(number, correction))
        return asdict(datasets.marks(name).corrections_on(version).get(number, Correction()))

    @routes.get("/marks")
    def marks(name: str, id: str, episode: Annotated[list[int], Query()]) -> list[str | None]:
        return review(name, id).marks_of(episode)

    @routes.put("/marks")
    def mark(name: str, id: str, marking: Marking) -> Json:
        version, asked = datasets.version(name, id), (marking.episodes, marking.mark, marking.only_unmarked)
        datasets.change_marks(name, lambda marks: Review(version, marks).marking(*asked))
        return builds.describe(name)

    return routes


def _run_routes(runs: Runs, training: Training) -> APIRouter:
    routes = APIRouter(prefix="/api")

    @routes.get("/gpus")
    def gpus() -> Gpus:
        return read_gpus()

    @routes.get("/parameters")
    def parameters() -> list[Json]:
        return describe_parameters()

    @routes.get("/runs")
    def all_runs() -> list[Json]:
        return list(map(training.describe, runs.all()))

    @routes.post("/runs")
    def start(form: Form) -> Json:
        return {"name": training.start(form)}

    @routes.get("/runs/{name}")
    def run(name: str, cursor: Annotated[str, Query(pattern=r"^(\d{1,15}-\w+)?$")] = "") -> Json:
        return training.describe(runs.details(name, cursor))

    @routes.post("/runs/{name}/stop")
    def stop(name: str, confirmed: bool = False) -> Json:
        if not confirmed and launch.would_lose_progress(runs.find(name)):
            return {"needs_confirming": True}
        launch.stop(runs.find(name))
        return runs.summary(runs.find(name))

    @routes.post("/runs/{name}/kill")
    def kill(name: str) -> Json:
        launch.kill(runs.find(name))
        return runs.summary(runs.find(name))

    @routes.post("/runs/{name}/resume")
    def resume(name: str) -> Json:
        training.resume(name)
        return runs.summary(runs.find(name))

    return routes


def _answer(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = ConfigError("; ".join(f"{found['loc'][-1]}: {found['msg']}" for found in error.errors()[:3]))
    return JSONResponse(problem(error), as_refusal(error).status)


def create_app(stores: Path, runs: Path, token: str, names: Collection[str]) -> FastAPI:
    datasets, known_runs = Datasets(stores), Runs(runs)
    builds = Builds(datasets)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(builds):
            yield

    app = FastAPI(openapi_url=None, lifespan=lifespan)  # its documentation pages would load scripts from outside
    for kind in (Refusal, RoboshardError, OSError, RequestValidationError):
        app.add_exception_handler(kind, _answer)

    @app.middleware("http")
    async def guarded(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            guard.admit(request.scope["path"], request.headers, token, names)
            response = await proceed(request)
        except Refusal as refusal:
            response = _answer(request, refusal)
        response.headers.update(guard.HEADERS)
        return response

    @app.get("/")
    def page() -> FileResponse:
        return FileResponse(STATIC / "index.html")

    app.include_router(_dataset_routes(datasets, builds))
    app.include_router(_review_routes(datasets, builds))
    app.include_router(_run_routes(known_runs, Training(datasets, known_runs)))
    app.mount("/static", StaticFiles(directory=STATIC))
    return app
