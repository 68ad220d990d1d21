import socket
import threading
import time
from contextlib import contextmanager

import uvicorn

from rwkv_rlhf.options.commands import ServeOptions
from rwkv_rlhf.serve.app import build_app


@contextmanager
def served(model, key="", **options):
    """A real server on 127.0.0.1, in this process. Yields its URL."""
    app = build_app(ServeOptions(model=str(model), **options), key)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
