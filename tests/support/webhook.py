"""A webhook on loopback that holds what it is sent to Slack's documented limits."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "T0123/B0456/c4naryOfAWebhook7Qx"


def is_valid(payload):
    texts = [block["text"]["text"] for block in payload["blocks"]]
    return payload["text"] and len(texts) <= 50 and all(1 <= len(text) <= 3000 for text in texts)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_ours = self.path == f"/services/{TOKEN}" and self.headers["Content-Type"] == "application/json"
        status, said = (404, "no_service") if not is_ours else self.server.answer
        if not is_valid(payload):
            status, said = 400, "invalid_blocks"
        if status in (200, None):
            self.server.posts.append(payload)
        if status:
            self.send_response(status)
            self.send_header("Content-Length", str(len(said)))
            self.send_header("Location", self.path)
            self.end_headers()
            self.wfile.write(said.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving_webhook():
    """With an `answer` whose status is None, it takes the post and hangs up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.posts, server.answer = [], (200, "ok")
        server.url = f"http://127.0.0.1:{server.server_port}/services/{TOKEN}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def titles(posts):
    return [post["blocks"][0]["text"]["text"] for post in posts]
