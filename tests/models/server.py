"""A scripted provider on loopback."""

import json
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Reply:
    """JSON, or bytes as they are. `hang_up` closes the connection after it, unannounced."""

    body: Any
    status: int = 200
    headers: dict = field(default_factory=dict)
    hang_up: bool = False


@dataclass
class Stream:
    """Server-sent events: JSON data, bytes as they are, or a `threading.Event` to wait for.

    `end` is "clean", "cut" (the socket closes inside the body) or "never".
    """

    events: Any
    end: str = "clean"


HANG_UP = object()
SILENCE = object()


@dataclass
class Request:
    path: str
    headers: dict
    body: Any
    port: int


class Provider(ThreadingHTTPServer):
    """It gives its `script` in order, and then asks `default(request)`."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = deque()
        self.default = lambda request: Reply({"error": "The script is over."}, 400)
        self.pages = {}  # For each path that can be read, a function that gives the reply.
        self.requests = []
        self.open = set()
        self.changed = threading.Condition()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for connection in list(self.open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def will(self, *replies):
        self.script.extend(replies)

    @property
    def bodies(self):
        return [request.body for request in self.requests]

    def all_closed(self):
        with self.changed:
            return self.changed.wait_for(lambda: not self.open, 30)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.open.add(self.connection)
        with suppress(OSError):
            super().handle()
        with self.server.changed:
            self.server.open.discard(self.connection)
            self.server.changed.notify_all()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self._whole(self.server.pages.get(self.path, lambda: Reply(b"Not found", 404))())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, body, self.client_address[1])
        self.server.requests.append(request)
        reply = self.server.script.popleft() if self.server.script else self.server.default
        reply = reply(request) if callable(reply) else reply
        if reply is HANG_UP:
            self.close_connection = True
        elif reply is SILENCE:
            self._wait_for_the_client_to_leave()
        elif isinstance(reply, Stream):
            self._stream(reply)
        else:
            self._whole(reply if isinstance(reply, Reply) else Reply(reply))

    def _whole(self, reply):
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self._begin(reply.status, {"content-length": len(data), **reply.headers})
        self.wfile.write(data)
        self.close_connection = reply.hang_up

    def _stream(self, stream):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in stream.events:
            if isinstance(event, threading.Event):
                event.wait(30)
                continue
            if not isinstance(event, bytes):
                name = f"event: {event['type']}\n" if "type" in event else ""
                event = f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
        if stream.end == "clean":
            self.wfile.write(b"0\r\n\r\n")
        elif stream.end == "never":
            self._wait_for_the_client_to_leave()
        else:
            self.close_connection = True

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in {"content-type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _wait_for_the_client_to_leave(self):
        self.rfile.read(1)
        self.close_connection = True
