"""A Hugging Face hub on loopback, which serves local directories as repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.gated_statuses, self.downloads = {}, {}, []

    def publish(self, repository, directory, branch="main"):
        paths = sorted(path for path in directory.rglob("*") if path.is_file())
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[repository, branch] = self.revisions[repository, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repository, endpoint, revision, name = route.groups() if route else [None] * 4
        if (key := (repository, revision or "main")) not in self.server.revisions:
            return self.send_body(b"", 404, {"X-Error-Code": "RepoNotFound"})
        commit, files = self.server.revisions[key]
        if endpoint == "resolve":
            if status := self.server.gated_statuses.get(repository):
                return self.send_body(b"", status, {"X-Error-Code": "GatedRepo"})
            if self.command == "GET":
                self.server.downloads.append(f"{repository}/{name}")
            etag = hashlib.sha1(files[name]).hexdigest()
            return self.send_body(files[name], 200, {"X-Repo-Commit": commit, "ETag": etag})
        body = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        if endpoint == "tree":
            body = [
                {
                    "type": "file",
                    "path": n,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for n, data in files.items()
            ]
        return self.send_body(json.dumps(body).encode(), 200, {})

    def do_HEAD(self):
        self.do_GET()

    def send_body(self, body, status, headers):
        self.send_response(status)
        for header in {"Content-Length": len(body), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_hub(cache_directory):
    """Point the hub's client at a new mock hub and an empty cache, with no token."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
