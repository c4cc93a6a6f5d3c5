"""A file server on loopback whose capabilities and failures a test controls."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers.get("Range")))
        if status := server.get_error_status(self):
            return self.send_error(status)
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (byte_range and server.supports_ranges):
            return super().send_head()
        content = Path(self.translate_path(self.path)).read_bytes()
        content = content[int(byte_range[1]) : int(byte_range[2]) + 1]
        self.send_response(206 if content else 416)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
        return None

    def send_header(self, keyword, value):
        if keyword not in self.server.omitted_headers:
            super().send_header(keyword, value)

    def do_POST(self):
        self.send_error(self.server.get_error_status(self))

    def log_message(self, *arguments):
        pass


class FileServer(ThreadingHTTPServer):
    """`get_error_status(handler)` returns the status with which a request fails, or None."""

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=directory))
        self.directory, self.url = directory, f"http://127.0.0.1:{self.server_port}"
        self.supports_ranges, self.omitted_headers, self.requests = True, (), []
        self.get_error_status = lambda handler: None

    def handle_error(self, request, client_address):
        """Clients disconnect once they have read the bytes that they need."""


@pytest.fixture
def file_server(tmp_path):
    (tmp_path / "served").mkdir()
    with FileServer(tmp_path / "served") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
