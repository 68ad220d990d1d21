"""Runs a web application with uvicorn, which is imported only after checking it is installed."""

import os
import socket
import sys
from collections.abc import Callable
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.commands import ListenOptions
from rwkv_rlhf.support.extras import require_extra

if TYPE_CHECKING:
    import uvicorn

KEY_VARIABLE = "RWKV_RLHF_API_KEY"
_OPEN_FILES = 10_240  # a connection is an open file, and many systems allow only 1,024 by default


def run_server(options: ListenOptions, build_app: Callable[[str], Any], what: str) -> None:
    """Serves the app that `build_app(api_key)` returns, until SIGTERM or Ctrl-C.

    Requests in progress are finished first. `what` describes the server in the start-up message.
    """
    require_extra("serve", "This command", "fastapi", "uvicorn")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    with _bind(options, has_key=bool(key)) as listener:
        app, (host, port, *_) = build_app(key), listener.getsockname()
        shown = f"[{host}]" if ":" in host else host
        console.info(f"{what} at http://{shown}:{port}")
        build_server(app).run([listener])


def build_server(app: Any) -> "uvicorn.Server":
    """Returns a server for the app that drops stalled clients, and can hold many connections."""
    import uvicorn

    from rwkv_rlhf.serve.stalls import DropsStalledClients

    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            most = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES), hard))
    config = uvicorn.Config(
        app,
        http=DropsStalledClients,
        lifespan="off",
        log_level="warning",
        proxy_headers=False,
        ws="none",
    )
    return uvicorn.Server(config)


def _bind(options: ListenOptions, has_key: bool) -> socket.socket:
    """Opens the listening socket. Raises UserError for a non-loopback address without a key.

    It runs before the model is loaded, so that a wrong address or a busy port fails at once.
    """
    try:
        family, *_, address = socket.getaddrinfo(
            options.host, options.port, type=socket.SOCK_STREAM
        )[0]
        if not (has_key or ip_address(address[0]).is_loopback):
            raise UserError(
                f"Other machines can reach {options.host}, so it needs a key. Put one in the "
                f"environment variable {KEY_VARIABLE}."
            )
        return socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from error
