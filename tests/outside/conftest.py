"""Tests of the binary against other people's tools: a browser, a schema validator, Prometheus's parser."""

import json
import os
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("HUMPYARD_BINARY", ROOT / "target/ci/humpyard")
PATIENCE = 60


def eventually(probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def fetch(url, data=None, headers=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, data, headers or {})) as reply:
        return reply.read().decode()


class Project:
    def __init__(self, folder):
        self.folder, self.process, self.urls = folder, None, {}

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def command(self, *arguments, **env):
        options = {"cwd": self.folder, "env": os.environ | env, "capture_output": True, "text": True}
        return subprocess.run([BINARY, *arguments], check=False, timeout=PATIENCE, **options)

    def start(self, *options):
        """Afterwards `admin` is its address, and `urls` has those of its `http` sources."""
        arguments = [BINARY, "run", "--admin", "127.0.0.1:0", "--log-format", "json", *options]
        env = os.environ | {"NO_PROXY": "*"}
        self.process = subprocess.Popen(arguments, cwd=self.folder, env=env, stderr=subprocess.PIPE, text=True)
        for entry in map(json.loads, self.process.stderr):
            print(entry)
            if "url" in entry:
                self.urls[entry.get("source", "admin")] = entry["url"]
            if entry["message"] == "running":
                self.admin = self.urls["admin"]
                threading.Thread(target=self.process.stderr.read, daemon=True).start()
                return
        pytest.fail("it did not start")

    def post(self, source, body, headers=None):
        return fetch(self.urls[source], body.encode() if isinstance(body, str) else json.dumps(body).encode(), headers)

    def stop(self):
        if self.process:
            self.process.terminate()
            assert self.process.wait(PATIENCE) == 0


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.stop()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append((self.path, self.headers, body))
        statuses = self.server.statuses.get(self.path, [200])
        self.send_response(statuses.pop(0) if len(statuses) > 1 else statuses[0])
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    """Answers each path with its `statuses` in turn, and goes on with the last."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.received, server.statuses, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    server.shutdown()
