"""Just enough of the Hub, on loopback, to take an upload."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

TOKEN = "hf_notARealToken123"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(401, {"error": "Access to this model is gated."})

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
def mock_hub():
    """A running server, with its `url` and the `files` that it was sent."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
