"""An S3 server on loopback, which records its requests and can be made to fail.

Import the fixture `s3` into a test module or a conftest.
"""

import logging
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import fsspec
import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

SECRET = "not-a-real-secret"


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    response_bytes: int


class S3:
    """The next `failures` requests get the status and the error code in `failure`."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.failures: float = 0
        self.failure = 503, "ServiceUnavailable"
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._lock = threading.Lock()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.server.port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that any retry is foldwise's
        }

    def create_bucket(self) -> str:
        """Create a bucket and return its URL."""
        fsspec.filesystem("s3").mkdir(name := uuid.uuid4().hex)
        return f"s3://{name}"

    def _handle_request(self, environ: dict[str, Any], start_response: Any) -> Any:
        with self._lock:  # moto's objects are not safe to replace while they are read
            if self.failures:
                self.failures -= 1
                status, code = self.failure
                error = f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>"
                response = Response(error, status)
            else:
                response = Response.from_app(self._moto, environ, buffered=True)
            response_bytes = len(response.get_data())
            self.requests.append(
                Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], response_bytes)
            )
        return response(environ, start_response)


@pytest.fixture
def s3(monkeypatch: pytest.MonkeyPatch) -> Iterator[S3]:
    """The shared server, to which `s3://` URLs resolve in this test and in its child processes."""
    server = _get_shared_server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.requests.clear()
    yield server
    server.failures, server.failure = 0, (503, "ServiceUnavailable")


@cache
def _get_shared_server() -> S3:
    server = S3()
    threading.Thread(target=server.server.serve_forever, daemon=True).start()
    return server
