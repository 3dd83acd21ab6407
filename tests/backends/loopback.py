"""A local HTTP server for tests, which replies with what its handler returns."""

import json
import threading
from contextlib import contextmanager, suppress
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class Request(NamedTuple):
    path: str
    headers: Any
    body: bytes

    @property
    def form(self):
        return dict(self.fields)

    @property
    def fields(self):
        """The form as a list of pairs, in which a name may repeat."""
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        parts = message_from_bytes(head + self.body, policy=policy.HTTP).iter_parts()
        return [
            (part.get_param("name", header="Content-Disposition"), part.get_payload(decode=True))
            for part in parts
        ]


class Reply(NamedTuple):
    body: Any
    """Bytes, a dict to send as JSON, or an iterator of bytes to send one at a time."""
    status: int = 200
    headers: dict = {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = Request(self.path, self.headers, body)
        self.server.requests.append(request)
        if (reply := self.server.handler(request)) is None:
            return  # The connection closes with no response.
        body, status, headers = reply
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        with suppress(OSError):  # The client may have disconnected.
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            for chunk in [body] if isinstance(body, bytes) else body:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@contextmanager
def run_server(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.handler, server.requests = handler, []
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def reply_in_order(*replies):
    """Return a handler that sends each reply once, and repeats the last."""
    pending = list(replies)
    return lambda request: pending.pop(0) if len(pending) > 1 else pending[0]
