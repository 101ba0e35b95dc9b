"""Just enough of the Hub, on loopback, to take an upload and to serve the folders in `repos`."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

TOKEN = "hf_notARealToken123"
COMMIT = "1" * 40


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        is_api, repo, verb, name = re.match(r"(/api/models)?/([^/]*/?[^/]*)/?([^/]*)/?[^/]*/?(.*)", path).groups()
        if not (folder := self.server.repos.get(repo)):
            return self.answer(401, {"error": "Access to this model is gated."})
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        if verb == "tree":
            return self.answer(
                200,
                [
                    {"type": "file", "path": name, "size": file.stat().st_size, "oid": digest(file)}
                    for name, file in files.items()
                ],
            )
        if is_api:
            return self.answer(200, {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        self.server.asked.add(f"{repo}/{name}")
        content = files[name].read_bytes() if name in files else b""
        self.send_response(200 if name in files else 404)
        self.send_header(*("ETag", digest(files[name])) if name in files else ("X-Error-Code", "EntryNotFound"))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), self.server.url
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, {"error": "Invalid credentials."})
        elif self.path == "/api/repos/create":
            self.answer(200, {"url": f"{url}/someone/{json.loads(body)['name']}"})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer(200, {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        elif "/commit/" in self.path:
            entries = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files.update({entry["path"]: base64.b64decode(entry["content"]) for entry in entries})
            self.answer(200, {"commitOid": "0" * 40, "commitUrl": f"{url}/someone/out/commit/{'0' * 40}"})
        else:
            self.answer(200, {})

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(repos=()):
    """A running server, with its `url`, the `files` that it was sent, and those that it was `asked` for."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files = f"http://127.0.0.1:{server.server_port}", {}
        server.repos, server.asked = dict(repos), set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
