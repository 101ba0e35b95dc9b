"""Just enough of the Hub, on loopback, to take an upload and to serve the folders in `repos`.

The real one also sends large files through LFS or Xet. That is within its client, which returns the same files.
"""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "hf_notARealToken123"
COMMIT = "1" * 40


def etag(file):
    return hashlib.sha1(f"{file} {file.stat().st_mtime_ns}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        is_api, repo, verb, name = re.match(r"(/api/models)?/([^/]*/?[^/]*)/?([^/]*)/?[^/]*/?(.*)", path).groups()
        self.server.requests.append(f"{self.command} {path}")
        if "Range" in self.headers and self.server.overloads:
            self.server.overloads -= 1
            return self.answer(503, {"error": "Try again."})
        if verb == "auth-check" and path.endswith("/write") and self.server.is_read_only:
            return self.answer(403, {"error": "This token may only read."})
        if is_api and repo in self.server.is_private:
            return self.answer(200, {"id": repo, "private": self.server.is_private[repo]})
        if not (folder := self.server.repos.get(repo)):
            return self.answer(401, {"error": "Access to this model is gated."})
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        if verb == "tree":
            files = {each: file for each, file in files.items() if each.startswith(name)}
            entries = [{"path": name, "size": file.stat().st_size, "oid": etag(file)} for name, file in files.items()]
            return self.answer(200, [entry | {"type": "file"} for entry in entries])
        if is_api:
            return self.answer(200, {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        if name not in files:
            return self.answer(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        self.send_file(files[name], f"{repo}/{name}")

    do_HEAD = do_GET

    def send_file(self, path, name):
        size = path.stat().st_size
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(part[1]), min(int(part[2]) + 1, size)) if part else (0, size)
        self.send_response(206 if part else 200)
        self.send_header("ETag", etag(path))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", end - start)
        self.end_headers()
        if self.command == "GET":
            self.server.downloaded += [] if part else [name]
            assert end - start < 2**28, "a file of real size was to be downloaded"
            with path.open("rb") as file:
                file.seek(start)
                self.wfile.write(file.read(end - start))

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), self.server.url
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, {"error": "Invalid credentials."})
        elif self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"someone/{request['name']}"
            status = 409 if repo in self.server.is_private else 200
            self.server.is_private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
            self.answer(status, {"url": f"{url}/{repo}"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer(200, {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        elif "/commit/" in self.path and self.server.refuses_commits:
            self.answer(403, {"error": "The quota is used up."})
        elif "/commit/" in self.path:
            entries = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files.update({entry["path"]: base64.b64decode(entry["content"]) for entry in entries})
            self.answer(200, {"commitOid": "0" * 40, "commitUrl": f"{url}/someone/out/commit/{'0' * 40}"})
        else:
            self.answer(200, {})

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode() if self.command != "HEAD" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(repos=()):
    """A running server at `url`, with the `files` that it was sent and those that were `downloaded` whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repos, server.downloaded = dict(repos), []
        server.requests, server.is_read_only = [], False
        server.overloads = 0  # the next so many requests for a header fail
        server.files, server.is_private, server.refuses_commits = {}, {}, False
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def online(hub, tmp_path):
    """The environment of a process that talks to the mock Hub."""
    hub_settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": ""}
    return os.environ | hub_settings | {"HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
