"""A stand-in for a rank that hands rows to the capture store, and a relay that spoils its inserts."""

import contextlib
import http.client
import json
import struct
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.clickhouse import ClickHouse, capture_environment
from support.product import BIN

TLS_HANDSHAKE = b"\x16"


class Refused(Exception):
    pass


def _wire_form(kind, row):
    if kind == "tensors":
        return row | {"bytes": row["bytes"].hex()}
    if kind == "scalar_float":
        return row | {"value": struct.unpack("<q", struct.pack("<d", row["value"]))[0]}
    return row


class Rank:
    """The settings are named as in tests/runtime/capture/store/rank.cc."""

    def __init__(self, log, settings, variables):
        self.log = log
        with open(log, "w") as errors:
            self.process = subprocess.Popen(
                [BIN.parent / "tests/bin/capture_rank"],
                env=capture_environment(**variables),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        print(json.dumps(settings, default=str), file=self.process.stdin)

    @property
    def errors(self):
        return self.log.read_text()

    def _ask(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        if answer := self.process.stdout.readline():
            return json.loads(answer)
        assert self.process.wait() == 1, self.errors
        raise Refused(self.errors)

    def begin(self):
        return self._ask("begin")

    def open(self):
        self._ask("open")
        return self

    def add(self, kind, rows, flush=False):
        self._ask("add", kind, [_wire_form(kind, row) for row in rows])
        if flush:
            self._ask("flush")
        return self

    def close(self):
        return self._ask("close")

    def abandon(self):
        """Destroys the store without closing it, as a failing run does."""
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0, self.errors

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


def _body_of(response):
    """The native port refuses without reading the request, so its answer may end in a reset."""
    if response.status < 400:
        return response.read()
    body = b""
    with contextlib.suppress(ConnectionResetError):
        while part := response.read1():
            body += part
    return body


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self, share=1.0, meanwhile=lambda: None):
        """Sends that share of the request. Returns the server's status and answer, or None without one."""
        connection = http.client.HTTPConnection(ClickHouse.host, self.server.target_port, timeout=120)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, self.body[: int(share * len(self.body))], headers)
            meanwhile()
            if share == 1:
                response = connection.getresponse()
                return response.status, _body_of(response)
        return None

    def handle(self):
        # As ClickHouse does with about one TLS handshake in 4,000.
        if self.rfile.peek(1).startswith(TLS_HANDSHAKE):
            self.rfile.read()
        else:
            super().handle()

    def do_POST(self):
        self.close_connection = True
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.on_insert(self.forward) if "INSERT" in self.path else self.forward()
        if reply is not None:
            with contextlib.suppress(OSError):
                self.send_response(reply[0])
                self.send_header("Content-Length", str(len(reply[1])))
                self.end_headers()
                self.wfile.write(reply[1])

    def do_GET(self):
        assert "Authorization" not in self.headers
        self.do_POST()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def relay(target_port, on_insert=lambda forward: forward()):
    """Yields a port that leads to the target. `on_insert` returns the sender's answer, or None to hang up."""
    with ThreadingHTTPServer((ClickHouse.host, 0), _Relay) as server:
        server.target_port, server.on_insert = target_port, on_insert
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
