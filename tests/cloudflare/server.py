"""Workers KV's REST API on loopback, with its documented limits, on a clock that tests move."""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TOKEN = "kv-token-for-tests"
ROOT = "/client/v4/accounts/acc/storage/kv/namespaces/ns"
MIB = 1024 * 1024
HANG_UP = object()


class Refusal(Exception):
    def __init__(self, status, message, headers=None):
        self.reply = status, {"success": False, "errors": [{"message": message}]}, headers or {}


class KV(ThreadingHTTPServer):
    """A write shows after `lag` seconds. `breaches` lists the limits that a client broke."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/client/v4"
        self.now = self.lag = 0.0
        self.history = {}  # key: [(time, text or None)]
        self.calls = []
        self.breaches = []
        self.script = deque()  # replies that come before any true one
        self.failing = {}  # part of a key: how many more of its writes fail
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def held(self):
        return {key: past[-1][1] for key, past in self.history.items() if past[-1][1] is not None}

    def answer(self, method, url, token, body):
        path = url.path.removeprefix(ROOT)
        self.calls.append((self.now, path))
        if self.script:
            return self.script.popleft()
        if token != f"Bearer {TOKEN}":
            raise Refusal(401, f"Authentication error for {token}")
        if path == url.path:
            raise Refusal(404, "namespace not found")
        recent = sum(at > self.now - 300 for at, _ in self.calls)
        self._limit(recent <= 1200, "1,200 calls in 5 minutes", 429)
        match method, path:
            case "GET", "/keys":
                return self._keys(**dict(parse_qsl(url.query)))
            case "POST", "/bulk/get":
                return self._values(json.loads(body)["keys"])
            case "PUT", "/bulk":
                self._limit(len(body) <= 100_000_000, "100 MB a request")
                return self._write([(pair["key"], pair["value"]) for pair in json.loads(body)])
            case "POST", "/bulk/delete":
                return self._write([(key, None) for key in json.loads(body)])
            case "GET", _ if text := self._shown(unquote(path.removeprefix("/values/"))):
                return 200, text.encode(), {}
        raise Refusal(404, "not found")

    def _limit(self, kept, limit, status=400):
        if not kept:
            self.breaches.append(limit)
            raise Refusal(status, limit)

    def _check(self, key):
        self._limit(0 < len(key.encode()) <= 512, "512 bytes a key")
        self._limit(key.isprintable() and " " not in key, "no whitespace in a key")

    def _shown(self, key):
        past = [text for at, text in self.history.get(key, ()) if at + self.lag <= self.now]
        return past[-1] if past else None

    def _keys(self, prefix="", limit="1000", cursor=""):
        self._limit(10 <= int(limit) <= 1000 and len(prefix) <= 512, "10 to 1,000 keys a page")
        # Deleted keys take up room in a page, as in KV, so one can be empty and not the last.
        keys = sorted(key for key in self.history if key.startswith(prefix))
        end = int(cursor or 0) + int(limit)
        page = [{"name": key} for key in keys[int(cursor or 0) : end] if self._shown(key)]
        return _ok(page, result_info={"cursor": str(end) if end < len(keys) else ""})

    def _values(self, keys):
        self._limit(0 < len(keys) <= 100, "100 keys a read")
        for key in keys:
            self._check(key)
        values = {key: self._shown(key) for key in keys}
        if sum(len(text or "") for text in values.values()) > 25_000_000:
            raise Refusal(413, "the reply is too large")
        return _ok({"values": values})

    def _write(self, pairs):
        self._limit(0 < len(pairs) <= 10_000, "10,000 keys a write")
        for key, text in pairs:
            self._check(key)
            self._limit(len((text or "").encode()) <= 25 * MIB, "25 MiB a value")
            last = self.history[key][-1][0] if key in self.history else -1
            self._limit(last + 1 <= self.now, "one write a second to a key", 429)
        failed = []
        for key, text in pairs:
            if part := next((p for p, left in self.failing.items() if left and p in key), None):
                self.failing[part] -= 1
                failed.append(key)
            else:
                self.history.setdefault(key, []).append((self.now, text))
        return _ok({"successful_key_count": len(pairs) - len(failed), "unsuccessful_keys": failed})


def _ok(result, **more):
    return 200, {"success": True, "errors": [], "result": result, **more}, {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            with self.server.lock:
                token = self.headers["authorization"]
                reply = self.server.answer(self.command, urlsplit(self.path), token, body)
        except Refusal as refusal:
            reply = refusal.reply
        if reply is HANG_UP:
            self.close_connection = True
            return
        status, data, headers = reply
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in {"content-length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_POST = do_GET
