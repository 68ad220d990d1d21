import socket
import threading
import time
from contextlib import contextmanager

from rwkv_rlhf.options.commands import ServeOptions
from rwkv_rlhf.serve.model_app import build_model_app
from rwkv_rlhf.serve.server import build_server


def served(model, key="", **options):
    return running(build_model_app(ServeOptions(model=str(model), **options), key))


@contextmanager
def running(app, port=0):
    """A real server on 127.0.0.1, in this process. Yields its URL."""
    server = build_server(app)
    with socket.create_server(("127.0.0.1", port), backlog=512) as listener:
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
