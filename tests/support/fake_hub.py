"""A stand-in for the Hugging Face Hub on this machine, with the routes that an upload takes."""

import base64
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_of_the_stand_in"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs = {}, {}
        self.takes_commits = True


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.answer(self.path.partition("?")[0].strip("/").split("/"), body)
        content = json.dumps(reply).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def answer(self, route, body):
        hub = self.server
        if route[0] == "blobs":
            hub.blobs[route[1]] = body
            return 200, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}
        match route:
            case ["api", "whoami-v2"]:
                return 200, {"name": "me"}
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                is_private = asked.get("private") or asked.get("visibility") == "private"
                hub.repos.setdefault(name, Repo(is_private))
                return 200, {"url": f"{hub.url}/{name}"}
            case ["api", "models", owner, name] if repo := hub.repos.get(f"{owner}/{name}"):
                return 200, {"id": f"{owner}/{name}", "private": repo.private}
            case ["api", "models", _, _, "preupload", _]:
                return 200, {"files": [how_to_upload(f["path"]) for f in json.loads(body)["files"]]}
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = [
                    each | {"actions": {"upload": {"href": f"{hub.url}/blobs/{each['oid']}"}}}
                    for each in json.loads(body)["objects"]
                ]
                return 200, {"objects": objects}
            case ["api", "models", owner, name, "commit", _]:
                return self.commit(f"{owner}/{name}", map(json.loads, body.splitlines()))
        return 404, {}

    def commit(self, name, operations):
        hub = self.server
        if not hub.takes_commits:
            return 403, {"error": "No room"}
        for kind, value in ((each["key"], each["value"]) for each in operations):
            if kind == "file":
                hub.repos[name].files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                hub.repos[name].files[value["path"]] = hub.blobs[value["oid"]]
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/0", "commitOid": "0"}


def how_to_upload(path):
    mode = "lfs" if path.endswith((".gguf", ".safetensors")) else "regular"
    return {"path": path, "uploadMode": mode, "shouldIgnore": False}


@contextmanager
def fake_hub(monkeypatch):
    """Points the library at a new stand-in, and logs in there."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub
        hub.shutdown()
