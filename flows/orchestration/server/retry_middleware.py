"""ASGI middleware that retries a request after "database is locked".

SQLite queues writers, but immediately fails a transaction that started with a read, as the creation
of a run does. Prefect then responds with 503: its client retries seconds later, and others fail.
"""

import asyncio
import time

from sqlalchemy.exc import OperationalError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_TIMEOUT_SECONDS = 5
_RETRY_DELAY_SECONDS = 0.02


def retry_if_locked(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that HTTP requests are retried for up to `_TIMEOUT_SECONDS`."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        messages: list[Message] = []
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            try:
                return await app(dict(scope), _wrap_with_replay(receive, messages), send)
            except OperationalError as error:
                if "database is locked" not in str(error.orig) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    return handle_request


def _wrap_with_replay(receive: Receive, messages: list[Message]) -> Receive:
    """Return a `receive` that first replays `messages`, and then appends new ones to that list."""
    buffered_messages = iter(messages.copy())

    async def receive_message() -> Message:
        if (message := next(buffered_messages, None)) is None:
            messages.append(message := await receive())
        return message

    return receive_message
