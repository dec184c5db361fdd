"""Answers as Hugging Face and NGC do, going by their own clients: huggingface_hub 2.8 and ngcsdk 4.37."""

import hashlib
import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
PAGE_SIZE = 2
ESCAPES = False
_HF_API = re.compile(r"/api/(?:models/)?(.+?)/(revision|tree)/([^/]+)/?([^/]*)")
_HF_FILE = re.compile(r"(?:/cdn)?/(.+?)/(resolve)/([^/]+)/(.+)")
_MISSING = (404, {"X-Error-Code": "EntryNotFound"}, b"")


class Hubs:
    """`faults` maps a pattern of a request's path and query to the answers that take the place of the next ones."""

    def __init__(self):
        self.branches, self.commits, self.versions = {}, {}, {}
        self.faults, self.requests, self.cdn = {}, [], None
        hubs = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                host = self.headers["Host"].partition(":")[0]
                hubs.requests.append((host, self.path, self.headers["Authorization"]))
                status, headers, body = hubs._fault(self.path) or hubs._answer(self.path)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def push(self, repository, files, revision="main", commit=COMMIT):
        self.branches[repository, revision], self.commits[repository, commit] = commit, files

    def _fault(self, path):
        return next((left.pop(0) for pattern, left in self.faults.items() if left and re.search(pattern, path)), None)

    def _answer(self, target):
        url = urlsplit(target)
        query = {key: value for key, [value] in parse_qs(url.query).items()}
        if found := _HF_API.fullmatch(url.path) or _HF_FILE.fullmatch(url.path):
            answer = self._hugging_face(*map(unquote, found.groups()), query)
        elif found := re.fullmatch(r"(?:/cdn)?/v2/(.+?)/files(?:/(.+))?", url.path):
            answer = self._ngc(found[1], unquote(found[2] or ""), query)
        else:
            answer = 404, {}, b""
        if answer[0] == 200 and not url.query and not url.path.startswith("/cdn"):
            return 302, answer[1] | {"Location": f"{self.cdn or ''}/cdn{url.path}"}, b""
        return answer

    def _hugging_face(self, repository, verb, revision, path, query):
        if all(known != repository for known, _ in self.commits):
            return 401, {"X-Error-Message": "Invalid username or password."}, b""
        commit = self.branches.get((repository, revision), revision)
        if (files := self.commits.get((repository, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if verb == "revision":
            return 200, {}, _json({"id": repository, "sha": commit})
        if verb == "resolve":
            return (200, {"X-Repo-Commit": commit}, files[path].encode()) if path in files else _MISSING
        below = [name for name in files if not path or name.startswith(f"{path}/")]
        folders = {name.rpartition("/")[0] for name in below} - {"", path}
        entries = [{"type": "directory", "size": 0, "path": name} for name in sorted(folders)]
        entries += [_entry(name, files[name].encode()) for name in below]
        start = int(query.get("cursor", 0))
        link = f'<https://hub.invalid/tree?recursive=true&cursor={start + PAGE_SIZE}>; rel="next"'
        headers = {"Link": link} if start + PAGE_SIZE < len(entries) else {}
        return (200, headers, _json(entries[start : start + PAGE_SIZE])) if entries else _MISSING

    def _ngc(self, version, path, query):
        files = self.versions.get(version)
        if files is None or (path and path not in files):
            return 404, {"Content-Type": "application/json"}, _json({"requestStatus": {"statusCode": "NOT_FOUND"}})
        if path:
            return 200, {}, files[path].encode()
        page = int(query.get("page-number", 0))
        listed = [{"path": name, "sizeInBytes": len(text)} for name, text in files.items()]
        reply = {
            "model": {"description": 'Reads a "path": "/data" [sic]'},
            "modelFiles": listed[page * PAGE_SIZE :][:PAGE_SIZE],
            "paginationInfo": {"totalPages": math.ceil(len(listed) / PAGE_SIZE), "totalResults": len(listed)},
        }
        return 200, {}, _json(reply)


def _entry(name, content):
    stored = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return {"type": "file", "oid": hashlib.sha1(content).hexdigest(), "size": len(content), "lfs": stored, "path": name}


def _json(value):
    return json.dumps(value, ensure_ascii=ESCAPES).encode()
