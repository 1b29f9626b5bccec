"""Puts the console's web server together: the page's files, the API routes, the access check and error responses."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from roboshard.errors import ConfigError, RoboshardError
from roboshard.train.console import routes
from roboshard.train.console.access import SECURITY_HEADERS, check_request
from roboshard.train.console.builds import BuildManager
from roboshard.train.console.errors import ApiError, as_api_error, error_json
from roboshard.train.console.runs import RunCatalog
from roboshard.train.console.stores import StoreCatalog
from roboshard.train.console.training import RunLauncher

_STATIC_FOLDER = Path(__file__).parent / "static"
_MAX_INVALID_FIELDS = 3  # that one error message names


def create_app(stores_folder: Path, runs_folder: Path, token: str, allowed_hosts: Collection[str]) -> FastAPI:
    """Make the console's application, for uvicorn to serve.

    Args:
        stores_folder: The folder that holds the stores, as an absolute path with symbolic links resolved.
        runs_folder: The folder that holds the runs, likewise.
        token: The secret that every API request must carry.
        allowed_hosts: The host names by which a browser may reach it, besides `localhost` and IP addresses.

    Returns:
        The application. When it shuts down, it ends its builds and leaves its training runs going.
    """
    stores = StoreCatalog(stores_folder)
    runs = RunCatalog(runs_folder)
    builds = BuildManager(stores)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(builds):
            yield

    # FastAPI's documentation pages are turned off, because they would load scripts from the internet.
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    for error_class in (ApiError, RoboshardError, OSError, RequestValidationError):
        app.add_exception_handler(error_class, _error_response)

    @app.middleware("http")
    async def check_access(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            check_request(request.scope["path"], request.headers, token, allowed_hosts)
            response = await call_next(request)
        except ApiError as error:  # the exception handlers do not cover middleware
            response = _error_response(request, error)
        response.headers.update(SECURITY_HEADERS)
        return response

    @app.get("/")
    def index_page() -> FileResponse:
        return FileResponse(_STATIC_FOLDER / "index.html")

    app.include_router(routes.store_routes(stores, builds))
    app.include_router(routes.review_routes(stores, builds))
    app.include_router(routes.run_routes(runs, RunLauncher(stores, runs)))
    app.mount("/static", StaticFiles(directory=_STATIC_FOLDER))
    return app


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        messages = []
        for invalid_field in error.errors()[:_MAX_INVALID_FIELDS]:
            field_name = invalid_field["loc"][-1]
            messages.append(f"{field_name}: {invalid_field['msg']}")
        error = ConfigError("; ".join(messages))
    return JSONResponse(error_json(error), as_api_error(error).status)
