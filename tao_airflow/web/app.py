"""The application that Airflow's API server mounts. Every route needs Airflow's login."""

import base64
import hashlib
import html
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.datastructures import MutableHeaders
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tao_airflow.addresses import airflow_path, page_path
from tao_airflow.compat.api_server import GetUserDep
from tao_airflow.errors import InvalidInput, MissingConnection, Refused, TaoError, Unavailable, WrongCluster
from tao_airflow.web import cluster, job, job_list, logs, sweeps, usage
from tao_airflow.web.access import refuse_cross_site
from tao_airflow.web.service import Service

_ASSETS = Path(__file__).with_name("assets")
_STATUSES = ((InvalidInput | MissingConnection, 400), (Refused | WrongCluster, 409), (Unavailable, 503))


def create_app() -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=_lifespan, dependencies=[Depends(_note_login)])
    app.state.service = Service()
    for module in (job_list, job, logs, cluster, sweeps, usage):
        app.include_router(module.router, prefix="/api", dependencies=[Depends(refuse_cross_site)])

    shell = (_ASSETS / "index.html").read_text().replace("{base}", html.escape(page_path()))
    files = StaticFiles(directory=_ASSETS)

    @app.get("/")
    @app.get("/cluster")
    @app.get("/compare")
    @app.get("/jobs/{job_id}")
    @app.get("/sweeps")
    @app.get("/sweeps/{sweep_id}")
    @app.get("/usage")
    async def page() -> Response:
        return HTMLResponse(shell)

    @app.get("/assets/{path:path}")
    async def asset(path: str, request: Request) -> Response:
        response = await files.get_response(path, request.scope)
        response.headers["Cache-Control"] = "private, no-cache"
        return response

    app.add_exception_handler(TaoError, _explain)
    app.add_exception_handler(RequestValidationError, _explain)
    app.add_exception_handler(401, _ask_to_log_in)
    app.add_exception_handler(403, _ask_to_log_in)
    app.add_middleware(_Confined, policy=_content_policy(shell))
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    await app.state.service.warm_up()
    yield
    await app.state.service.close()


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": " ".join(f"{each['loc'][1]}: {each['msg']}." for each in error.errors())}, 400)
    return JSONResponse(
        {"detail": str(error)}, next((code for kind, code in _STATUSES if isinstance(error, kind)), 500)
    )


async def _note_login(request: Request, _: GetUserDep) -> None:
    request.state.is_logged_in = True


async def _ask_to_log_in(request: Request, error: Exception) -> Response:
    """Airflow answers 403 to a token that it did not sign, such as one from before its key was changed."""
    assert isinstance(error, HTTPException)
    if getattr(request.state, "is_logged_in", False):
        return JSONResponse({"detail": error.detail}, error.status_code)
    if request.scope["route"].name != "page":
        return JSONResponse({"detail": error.detail}, 401)
    return RedirectResponse(f"{airflow_path()}/api/v2/auth/login?{urlencode({'next': str(request.url)})}")


def _content_policy(shell: str) -> str:
    """The browser itself then refuses other origins, and any script that is not one of our files."""
    [import_map] = re.findall(r'<script type="importmap">(.*?)</script>', shell, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
    return f"default-src 'self'; script-src 'self' 'sha256-{digest}'; base-uri 'self'; frame-ancestors 'self'"


class _Confined:
    def __init__(self, app: ASGIApp, policy: str) -> None:
        self._app = app
        self._headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
        self._headers["Cache-Control"] = "no-store"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in self._headers.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)
