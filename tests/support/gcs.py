"""Cloud Storage on loopback. gcp-storage-emulator keeps the objects, and serves the JSON API, which rclone uses.

It lacks tokens, and most of the XML API, which obstore uses. Those are a mock that follows Google's documentation:
https://cloud.google.com/storage/docs/request-preconditions, /quotas#objects and /xml-api/get-bucket-list.
"""

import hashlib
import json
import threading
import time
import uuid
from email.utils import formatdate
from functools import cache, partial
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import httpx
import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler, Router
from gcp_storage_emulator.storage import Storage

PAGE_SIZE = 3
_TOKEN = "a-granted-token"
_JSON_API = ("/storage/v1/", "/upload/", "/download/")


@cache
def _private_key(owner):
    return rsa.generate_private_key(65537, 2048)


def _pem(owner):
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return _private_key(owner).private_bytes(*form).decode()


def _is_ours(token):
    try:
        return bool(jwt.decode(token, _private_key("us").public_key(), ["RS256"], {"verify_aud": False}, leeway=60))
    except jwt.InvalidTokenError:
        return False


def _error(status, code):
    return status, {}, f"<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code></Error>"


class CloudStorage:
    scheme, conn_key = "gs", "gcp_conn_id"

    def __init__(self):
        self.storage, self.lock = Storage(use_memory_fs=True), threading.Lock()
        self.is_public = self.limits_writes = self.ignores_conditions = False
        self._written_at = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, self))
        self.port = self._server.server_port
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.secret = _pem("us").splitlines()[2]
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def bucket(self):
        create_bucket(name := f"bucket-{uuid.uuid4().hex[:8]}", self.storage)
        return name

    def put(self, bucket, key, data):
        query, headers = {"uploadType": "media", "name": key}, {"Authorization": f"Bearer {_TOKEN}"}
        url = f"{self.endpoint}/upload/storage/v1/b/{bucket}/o"
        httpx.post(url, params=query, content=data, headers=headers, trust_env=False).raise_for_status()

    def contents(self, bucket):
        with self.lock:
            return {name: self.storage.get_file(bucket, name) for name in self._objects(bucket)}

    def key(self, endpoint=None, owner="us"):
        """A service account's key file."""
        names = {"private_key_id": "1", "client_email": f"{owner}@project.iam.gserviceaccount.com"}
        token_uri = f"{endpoint or self.endpoint}/token"
        return {"type": "service_account", **names, "private_key": _pem(owner), "token_uri": token_uri}

    def connection(self, endpoint=None, **extra):
        """The value of an AIRFLOW_CONN_* variable."""
        extra = {"endpoint_url": endpoint or self.endpoint, "keyfile_dict": json.dumps(self.key(endpoint))} | extra
        return json.dumps({"conn_type": "google_cloud_platform", "extra": extra})

    def correct_links(self, host):
        """The emulator leaves names unescaped in them, and keeps the address that the uploader knew it by."""
        for bucket, objects in self.storage.objects.items():
            for name, each in objects.items():
                each["mediaLink"] = f"http://{host}/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}?alt=media"

    def answer_xml(self, method, target, headers, body):
        url = urlsplit(target)
        bucket, _, key = unquote(url.path[1:]).partition("/")
        if not self.storage.get_bucket(bucket):
            return _error(404, "NoSuchBucket")
        if not key:
            return self._list(bucket, {name: value for name, [value] in parse_qs(url.query).items()})
        if method == "PUT":
            return self._put(bucket, key, headers["x-goog-if-generation-match"], body)
        if key not in self._objects(bucket):
            return _error(404, "NoSuchKey")
        if method == "DELETE":
            self.storage.delete_file(bucket, key)
            return 204, {}, b""
        return 200, self._headers(bucket, key), self.storage.get_file(bucket, key)

    def _objects(self, bucket):
        return self.storage.objects.get(bucket, {})

    def _put(self, bucket, key, expected, data):
        generation = self._objects(bucket).get(key, {}).get("generation", "0")
        if expected not in (None, generation) and not self.ignores_conditions:
            return _error(412, "PreconditionFailed")
        if self.limits_writes and time.monotonic() < self._written_at.get((bucket, key), 0) + 1:
            return _error(429, "SlowDown")
        self._written_at[bucket, key] = time.monotonic()
        resource = {"name": key, "bucket": bucket, "size": str(len(data)), "generation": str(time.time_ns())}
        self.storage.create_file(bucket, key, data, resource)
        return 200, self._headers(bucket, key), b""

    def _headers(self, bucket, key):
        generation = self._objects(bucket)[key]["generation"]
        etag = f'"{hashlib.md5(self.storage.get_file(bucket, key)).hexdigest()}"'
        return {"ETag": etag, "x-goog-generation": generation, "Last-Modified": formatdate(usegmt=True)}

    def _list(self, bucket, query):
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        names = sorted(name for name in self._objects(bucket) if name.startswith(prefix) and name > after)
        names = [name for name in names if "delimiter" not in query or "/" not in name.removeprefix(prefix)]
        entry = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
        body = "".join(entry.format(escape(name), self._objects(bucket)[name]["size"]) for name in names[:PAGE_SIZE])
        if names[PAGE_SIZE:]:
            body += f"<NextContinuationToken>{escape(names[PAGE_SIZE - 1])}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{body}</ListBucketResult>"


class _Handler(RequestHandler):
    def __init__(self, cloud, *arguments):
        self._cloud = cloud
        super().__init__(cloud.storage, *arguments)

    def _serve(self):
        cloud, token = self._cloud, self.headers.get("Authorization", "").removeprefix("Bearer ")
        is_allowed = token == _TOKEN or _is_ours(token) or (cloud.is_public and self.command == "GET")
        if is_allowed and self.path.startswith(_JSON_API):
            with cloud.lock:
                cloud.correct_links(self.headers["Host"])
                # Go's client sends the parts of an upload with POST.
                return Router(self).handle("PUT" if "upload_id=" in self.path else self.command)
        body = self._body()
        if self.path == "/token" and not _is_ours(parse_qs(body.decode())["assertion"][0]):
            return self._reply(400, {}, '{"error": "invalid_grant"}')
        if self.path == "/token" or self.path.startswith("/computeMetadata/"):
            granted = {"access_token": _TOKEN, "expires_in": 3600, "token_type": "Bearer"}
            return self._reply(200, {"Content-Type": "application/json"}, json.dumps(granted))
        if not is_allowed:
            return self._reply(403, {}, '{"error": {"code": 403, "message": "The caller has no access."}}')
        with cloud.lock:
            return self._reply(*cloud.answer_xml(self.command, self.path, self.headers, body))

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = _serve

    def send_response(self, code, message=None):
        is_replaced = code == 308 and self.headers["X-GUploader-No-308"]
        super().send_response(200 if is_replaced else code)
        if is_replaced:
            self.send_header("X-Http-Status-Code-Override", "308")

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        return body + self.rfile.readline().strip()

    def _reply(self, status, headers, body):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
