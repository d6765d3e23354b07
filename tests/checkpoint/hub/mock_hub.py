"""A Hugging Face hub on loopback, with its large-file storage on a second port."""

import contextlib
import hashlib
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPO = "acme/tiny"


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def blob_hash(name, content):
    if is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@dataclass
class Request:
    server: str  # "hub" or "storage"
    method: str
    path: str
    headers: dict


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    stop_at: int | None = None  # Only this much of the body is sent...
    resume: threading.Event | None = None  # ...and the rest once this is set, or else never.


def refusal(status, code=None, **headers):
    """An error as the hub sends it; a mirror leaves out the code."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Reply(status, headers | ({"X-Error-Code": code} if code else {}), b"<h1>No</h1>")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        request = Request(self.server.role, self.command, self.path, dict(self.headers))
        reply = self.server.hub.answer(request)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(reply.body[: reply.stop_at])
        if reply.resume:
            reply.resume.wait(60)
            self.wfile.write(reply.body[reply.stop_at :])
        elif reply.stop_at is not None:
            self.close_connection = True

    do_HEAD = do_GET

    def handle(self):
        with contextlib.suppress(OSError):  # Tests kill clients.
            super().handle()

    def log_message(self, *args):
        pass


class MockHub:
    """Serves REPO. With `redirects` off it acts as a mirror does, and serves every file itself."""

    def __init__(self, tls=None):
        self.commits = {}
        self.refs = {}
        self.redirects = True
        self.gate_token = None  # If set, the files need it; the listing is public anyway.
        self.requests = []
        self._faults = defaultdict(list)
        self._servers = []
        self._lock = threading.Lock()
        self.url = self._listen("hub", tls)
        self.storage_url = self._listen("storage", tls)

    def close(self):
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(b"commit %d" % len(self.commits)).hexdigest()
        self.commits[commit] = dict(files)
        self.refs[ref] = commit
        return commit

    def inject(self, method, name, *faults):
        """The next replies about `name` (a file, or "listing") go through `faults`, one each.

        A fault is a Reply to send instead, or a function that alters the right one.
        """
        self._faults[method, name].extend(faults)

    def transfers(self, name):
        """The requests that were answered with the content of `name`, or with a fault."""
        return [
            request
            for request in self.requests
            if request.method == "GET"
            and unquote(request.path).split("?")[0].endswith("/" + name)
            and not (self.redirects and "/resolve/" in request.path)
        ]

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            name, reply = self._route(request)
            faults = self._faults[request.method, name]
            fault = faults.pop(0) if faults else None
        if callable(fault):
            fault(reply)
            return reply
        return fault or reply

    def _listen(self, role, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.socket.listen(128)
        server.hub, server.role = self, role
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self._servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def _route(self, request):
        """The reply, and what it is about unless it merely points elsewhere."""
        path = request.path.split("?")[0]
        if match := re.fullmatch(r"/(?:api/resolve-cache|signed)/(\w+)/(.+)", path):
            name = unquote(match[2])
            return name, self._content(request, name, self.commits[match[1]][name])
        match = re.fullmatch(r"/api/models/(.+)/revision/([^/]+)()", path)
        match = match or re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path)
        repo, revision, name = map(unquote, match.groups())
        commit = self.refs.get(revision, revision)
        if repo != REPO:
            return None, refusal(401, "RepoNotFound")
        if commit not in self.commits:
            return None, refusal(404, "RevisionNotFound")
        if name:
            return self._resolve(request, commit, name)
        siblings = [{"rfilename": name} for name in self.commits[commit]]
        return "listing", Reply(body=json.dumps({"sha": commit, "siblings": siblings}).encode())

    def _resolve(self, request, commit, name):
        if self.gate_token and request.headers.get("Authorization") != f"Bearer {self.gate_token}":
            return None, refusal(401, "GatedRepo")
        if name not in self.commits[commit]:
            return None, refusal(404, "EntryNotFound")
        content = self.commits[commit][name]
        if not self.redirects:
            return name, self._content(request, name, content)
        if not is_large(name):
            return None, Reply(307, {"Location": f"/api/resolve-cache/{commit}/{quote(name)}"})
        headers = {
            "Location": f"{self.storage_url}/signed/{commit}/{quote(name)}?signature=secret",
            "X-Linked-Etag": f'"{blob_hash(name, content)}"',
            "X-Linked-Size": len(content),
        }
        return name if request.method == "HEAD" else None, Reply(302, headers, b"Found")

    def _content(self, request, name, content):
        tag = "opaque" if request.server == "storage" else blob_hash(name, content)
        reply = Reply(200, {"ETag": f'W/"{tag}"'}, content)
        if "Range" not in request.headers:
            return reply
        first = int(re.fullmatch(r"bytes=(\d+)-", request.headers["Range"])[1])
        if first >= len(content):
            return refusal(416)
        reply.headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        return Reply(206, reply.headers, content[first:])
