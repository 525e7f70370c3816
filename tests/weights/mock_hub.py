"""A model hub on loopback. Like the real one, it sends large files from another host."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPO = "owner/model"
PAGE = 3  # Entries in one page of a listing.


def is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def checksum(path, data):
    if is_large(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass(frozen=True)
class Seen:
    host: str  # "hub" or "storage"
    path: str
    authorization: str | None
    offset: int
    end: int | None  # Of a range that has one, as that for a header does.
    time: float


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path, token = unquote(url.path), self.headers["Authorization"]
        first, _, last = self.headers.get("Range", "0").removeprefix("bytes=").partition("-")
        offset, end = int(first), int(last) + 1 if last else None
        hub.seen.append(Seen(self.server.role, path, token, offset, end, time.monotonic()))
        files = f"/{REPO}/resolve/{hub.commit}/"
        if failures := hub.failures[self.server.role]:
            status, headers = failures.pop(0)
            self.reply(status, headers=headers)
        elif self.server.role == "storage" and end:
            self.send_start(hub, hub.files[path[1:]], offset, end)
        elif self.server.role == "storage":
            self.send_large_file(hub, hub.files[path[1:]], offset)
        elif hub.status:
            self.reply(hub.status, b"<html>Something else</html>")
        elif hub.token and token != f"Bearer {hub.token}":
            self.reply(401)
        elif url.path in (
            f"/api/models/{REPO}/revision/{quote(name, safe='')}"
            for name in (hub.branch, hub.commit)
        ):
            self.reply(200, json.dumps({"sha": hub.commit}).encode())
        elif path == f"/api/models/{REPO}/tree/{hub.commit}":
            self.send_listing(hub, url.path, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif (name := path.removeprefix(files)) not in hub.files:
            self.reply(404)
        elif is_large(name):
            self.reply(302, headers={"Location": f"{hub.storage_url}/{quote(name)}"})
        else:
            self.reply(200, hub.files[name])

    def send_listing(self, hub, path, first):
        entries = [{"type": "directory", "path": "assets", "oid": "0" * 40, "size": 0}]
        for name, data in hub.files.items():
            stored = {"oid": hub.checksum(name, data), "size": hub.announced_size or len(data)}
            pointer = {"oid": "1" * 40, "lfs": stored} if is_large(name) else {}
            entries.append({"type": "file", "path": name, **stored, **pointer})
        link = {"Link": f'<{hub.url}{path}?recursive=true&cursor={first + PAGE}>; rel="next"'}
        more = first + PAGE < len(entries)
        self.reply(200, json.dumps(entries[first : first + PAGE]).encode(), link if more else {})

    def send_start(self, hub, data, offset, end):
        if not hub.ranges:
            with suppress(ConnectionError):  # The client hangs up once it has enough.
                self.reply(200, data)
            return
        headers = {"Content-Range": f"bytes {offset}-{end - 1}/{hub.announced_size or len(data)}"}
        self.reply(206, data[offset:end].ljust(end - offset, b"\0"), headers)

    def send_large_file(self, hub, data, offset):
        if hub.stall_after:
            self.reply(200, data[: hub.stall_after], length=len(data))
            hub.open.wait()
            return
        hub.open.wait()
        data = hub.tamper(data)
        if offset and hub.ranges:
            headers = {"Content-Range": f"bytes {offset}-{len(data) - 1}/{len(data)}"}
            self.reply(206, data[offset:][: hub.break_after], headers, len(data) - offset)
        else:
            self.reply(200, data[: hub.break_after], length=len(data))


class MockHub:
    def __init__(self):
        self.files = {}
        self.commit = "c" * 40
        self.branch = "main"  # The one that leads to the commit.
        self.failures = {"hub": [], "storage": []}  # The next replies' statuses and headers.
        self.token = None  # If set, the repository is private.
        self.status = None  # If set, the answer to everything.
        self.ranges = True
        self.break_after = None  # Bytes of a large file after which each connection ends.
        self.stall_after = None  # Bytes of a large file after which it waits for `open`.
        self.announced_size = None  # If set, the size of every file in the listing.
        self.tamper = lambda data: data
        self.checksum = checksum
        self.open = threading.Event()  # Large files wait for it.
        self.open.set()
        self.seen = []
        self._servers = []
        self.url, self.storage_url = self._serve("hub"), self._serve("storage")

    def _serve(self, role):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    def downloads(self):
        return [request for request in self.seen if request.host == "storage" and not request.end]

    def close(self):
        self.open.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()
