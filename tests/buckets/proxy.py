"""A proxy before one of the tests' servers, which fails the requests that it is told to."""

import http.client
import http.server
import itertools
import socket
import struct
import threading
from typing import NamedTuple

from .servers import worker_number

REFUSALS = {
    "500": (500, "InternalError"),
    "503": (503, "ServiceUnavailable"),
    "slow down": (503, "SlowDown"),
    "429": (429, "TooManyRequests"),
    "200 with an error": (200, "InternalError"),
    "expired token": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "moved": (301, "PermanentRedirect"),
}


class Seen(NamedTuple):
    number: int
    method: str
    target: str
    headers: object


class Reply(NamedTuple):
    """An answer that the proxy gives in the server's place."""

    status: int
    headers: dict = {}  # noqa: RUF012
    body: bytes = b""

    @classmethod
    def xml(cls, root, content="", status=200):
        return cls(status, {}, f"<{root}>{content}</{root}>".encode())


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def _reply(self, status, headers, body, cut=False):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":  # a client would take its body for the next reply
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def _forward(self, body):
        server = http.client.HTTPConnection("127.0.0.1", self.server.port)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        try:
            headers, body = self.server.edit_request(self.command, self.path, headers, body)
            server.request(self.command, self.path, body, headers)
            reply = server.getresponse()
            return reply.status, self.server.edit_reply(reply.getheaders()), reply.read()
        finally:
            server.close()

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        with self.server.lock:
            seen = Seen(len(self.server.seen), self.command, self.path, self.headers)
            self.server.seen.append(seen)
        fault = self.server.decide(seen)
        if fault == "reset" or len(body) < size:
            return self._reset()
        if isinstance(fault, Reply):
            return self._reply(fault.status, fault.headers.items(), fault.body)
        if fault in REFUSALS:
            status, code = REFUSALS[fault]
            token = self.headers.get("x-amz-security-token", "")
            error = f"<Error><Code>{code}</Code><Message>No.</Message><Token-0>{token}</Token-0>"
            headers = [("x-amz-request-id", f"R{seen.number}"), ("x-amz-bucket-region", "far-1")]
            return self._reply(status, headers, f"{error}</Error>".encode())
        if fault == "flipped upload":
            body = bytes([body[0] ^ 1]) + body[1:]
        status, headers, content = self._forward(body)
        if fault == "lost reply" or (fault == "cut body" and not content):
            return self._reset()
        self._reply(status, headers, content, cut=fault == "cut body")

    do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = _serve


class Proxy(http.server.ThreadingHTTPServer):
    """`decide` gets each request, and returns its fault, a Reply or None. It may also wait."""

    request_queue_size = 256
    _ports = itertools.count()

    def __init__(self, port, tls=None):
        # The library remembers what it has learnt about an endpoint, so no port is used twice. All
        # lie between the servers' ports and the ports that the kernel hands out.
        super().__init__(
            ("127.0.0.1", 20_000 + 500 * worker_number() + next(self._ports)), _Handler
        )
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port, self.lock = port, threading.Lock()
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.expect(lambda _: None)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def expect(self, decide):
        self.seen, self.decide = [], decide

    def edit_request(self, method, target, headers, body):
        return headers, body

    def edit_reply(self, headers):
        return headers

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
