"""An in-memory mock of the Hub endpoints that models and datasets use, served on the loopback interface."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlparse

# The groups are the repository id, the action (such as `tree` or `resolve`) and the path in the repository.
_READ_ROUTE = re.compile(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?")


class Upload(NamedTuple):
    repo_id: str
    path: str
    content: bytes


class MockHub(ThreadingHTTPServer):
    """The server and its state.

    Attributes:
        url: The value for `HF_ENDPOINT`.
        repos: For each repository id, the current content of each file by path.
        private_repos: The ids of the repositories that were created as private.
        uploads: Every uploaded file, also if it was deleted later, as in a repository's history.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private_repos, self.uploads = {}, set(), []

    def create_repo(self, request):
        repo_id = f"{request['organization']}/{request['name']}"
        if repo_id not in self.repos:
            self.repos[repo_id] = {}
            if request.get("private") or request.get("visibility") == "private":
                self.private_repos.add(repo_id)
        return {"url": f"{self.url}/{repo_id}"}

    def create_commit(self, repo_id, operations):
        for operation in operations:
            path = operation["value"].get("path")
            if operation["key"] == "file":
                content = self.repos[repo_id][path] = base64.b64decode(operation["value"]["content"])
                self.uploads.append(Upload(repo_id, path, content))
            elif operation["key"] == "deletedFile":
                del self.repos[repo_id][path]
        commit_hash = self.compute_commit_hash(repo_id)
        return {"commitUrl": f"{self.url}/{repo_id}/commit/{commit_hash}", "commitOid": commit_hash}

    def compute_commit_hash(self, repo_id):
        return hashlib.sha1(b"".join(self.repos[repo_id].values())).hexdigest()

    def get_repo_info(self, repo_id):
        return {
            "id": repo_id,
            "sha": self.compute_commit_hash(repo_id),
            "private": repo_id in self.private_repos,
            "siblings": [{"rfilename": path} for path in self.repos[repo_id]],
        }

    def list_entries(self, repo_id):
        files, commit_hash = self.repos[repo_id], self.compute_commit_hash(repo_id)
        directories = {str(directory) for path in files for directory in PurePosixPath(path).parents[:-1]}
        return [{"type": "directory", "path": path, "oid": commit_hash} for path in sorted(directories)] + [
            {"type": "file", "path": path, "size": len(files[path]), "oid": commit_hash} for path in files
        ]

    def list_directory(self, repo_id, directory, recursive):
        max_depth = None if recursive else 1
        return [
            entry
            for entry in self.list_entries(repo_id)
            if PurePosixPath(directory) in PurePosixPath(entry["path"]).parents[:max_depth]
        ]


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, route = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if route == "/api/repos/create":
            self._send(hub.create_repo(json.loads(body)))
        elif match := re.fullmatch(r"/api/datasets/(.+)/paths-info/.+", route):
            requested_paths = parse_qs(body.decode())["paths"]
            self._send([entry for entry in hub.list_entries(match[1]) if entry["path"] in requested_paths])
        elif "/preupload/" in route:
            upload_mode = {"uploadMode": "regular", "shouldIgnore": False}
            self._send({"files": [file | upload_mode for file in json.loads(body)["files"]]})
        elif match := re.fullmatch(r"/api/models/(.+)/commit/.+", route):
            self._send(hub.create_commit(match[1], map(json.loads, body.splitlines())))
        else:
            self._send({})

    def do_GET(self):
        hub, match = self.server, _READ_ROUTE.fullmatch(unquote(urlparse(self.path).path))
        if not match or match[1] not in hub.repos:
            self._send({}, 404, {"X-Error-Code": "RepoNotFound"})
            return
        repo_id, action, path = match.groups()
        recursive = "recursive=true" in self.path.lower()
        headers = {"X-Repo-Commit": hub.compute_commit_hash(repo_id)}
        if action in (None, "revision"):
            self._send(hub.get_repo_info(repo_id))
        elif action == "tree" and (entries := hub.list_directory(repo_id, path, recursive)):
            self._send(entries)
        elif (content := hub.repos[repo_id].get(path)) is not None:
            self._send(content, 200, headers | {"ETag": hashlib.sha1(content).hexdigest()})
        else:
            self._send({}, 404, headers | {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def log_message(self, *_):
        """Do not log requests to stderr."""

    def _send(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def get_hub_environment(hub, directory):
    """Return the environment variables that make a process use only `hub`, with its cache in `directory`."""
    return {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": "hf_test",
        "HF_HOME": str(directory / "hf_home"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "60",
        "HF_HUB_DOWNLOAD_TIMEOUT": "60",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@contextmanager
def serve_mock_hub():
    """Yield a `MockHub` that answers requests in a background thread."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
