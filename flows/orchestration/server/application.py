"""Prefect's ASGI application, with a lossless events route and an origin check.

These are the server process's only changes to Prefect. If Prefect no longer has a name that they
use, the server fails at start-up.
"""

from urllib.parse import urlsplit

from prefect.server.api.server import create_app
from prefect.server.events import messaging
from prefect.server.events.schemas.events import ReceivedEvent
from prefect.server.services.task_run_recorder import record_bulk_task_run_events
from pydantic import TypeAdapter
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from foldwise.flows.orchestration.server.process import LOOPBACK, RECORDED_HEADER
from foldwise.flows.orchestration.server.retry_middleware import retry_if_locked

_EVENTS_ADAPTER = TypeAdapter(list[ReceivedEvent])
# Browsers do not send the URL fragment, so the secret goes only to the local storage of the UI.
_LOGIN_PAGE = """<script>
localStorage.setItem("prefect-password", btoa(location.hash.slice(1)));
location.replace("/v2/runs");
</script>"""


def create_application(full: bool) -> ASGIApp:
    """Return the application. If `full`, it includes the UI and Prefect's services."""
    app = create_app(ephemeral=not full)
    # Added to the API's sub-application, so that its authentication applies.
    api = app.api_app  # type: ignore[attr-defined]
    api.router.routes.insert(0, Route("/events", _record_events, methods=["POST"]))
    api.user_middleware.append(Middleware(retry_if_locked))
    app.router.routes.insert(0, Route("/enter", HTMLResponse(_LOGIN_PAGE)))
    return _require_same_origin(app)


async def _record_events(request: Request) -> Response:
    """Write task runs to the database before responding.

    Prefect's route puts them in an in-memory queue that drops events when full: even with batched
    recording, it recorded 8,560 of 10,050 task runs. No setting prevents that, so this route calls
    the queue's consumer directly.
    """
    task_events: list[ReceivedEvent] = []
    other_events: list[ReceivedEvent] = []
    for event in _EVENTS_ADAPTER.validate_json(await request.body()):
        is_state = event.resource.get("prefect.orchestration") == "client"
        is_task = event.event.startswith("prefect.task-run.")
        (task_events if is_state and is_task else other_events).append(event)
    await record_bulk_task_run_events(task_events)
    await messaging.publish(other_events)
    return Response(status_code=204, headers={RECORDED_HEADER: "true"})


def _require_same_origin(app: ASGIApp) -> ASGIApp:
    """Reject cross-origin requests. CORS covers neither WebSockets nor DNS rebinding."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_same_origin(Headers(scope=scope)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse("Foreign origin", status_code=403)(scope, receive, send)

    return handle_request


def _is_same_origin(headers: Headers) -> bool:
    url = f"http://{headers.get('host')}"
    return urlsplit(url).hostname in (LOOPBACK, "localhost") and headers.get("origin", url) == url
