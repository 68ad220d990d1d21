"""A real HTTP server on 127.0.0.1, whose answers a test writes."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serving(answer):
    """`answer(body)` gives JSON; or a status, JSON and headers. Yields the URL and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            with suppress(ConnectionError):  # a client that gives up cancels its other requests
                super().handle()

        def do_POST(self):
            length = int(self.headers["Content-Length"])
            if len(sent := self.rfile.read(length)) < length:
                raise ConnectionAbortedError
            body = json.loads(sent)
            seen = {"path": self.path, "headers": self.headers, "time": time.monotonic()}
            requests.append(SimpleNamespace(body=body, **seen))
            result = answer(body)
            status, content, headers = result if isinstance(result, tuple) else (200, result, {})
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
