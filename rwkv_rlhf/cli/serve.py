"""`rwkv-rlhf serve`"""

import os
import socket
from importlib.util import find_spec
from ipaddress import ip_address

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.commands import ServeOptions

KEY_VARIABLE = "RWKV_RLHF_API_KEY"


def serve(options: ServeOptions) -> None:
    """`rwkv-rlhf serve`. On SIGTERM or Ctrl-C, it finishes the requests that it has."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError("serve needs FastAPI and uvicorn: install the extra `serve`.")
    import uvicorn

    from rwkv_rlhf.serve.app import build_app

    key = os.environ.get(KEY_VARIABLE, "").strip()
    with _bind(options, has_key=bool(key)) as listener:
        app, (host, port, *_) = build_app(options, key), listener.getsockname()
        shown = f"[{host}]" if ":" in host else host
        console.info(f"Serving {options.model} at http://{shown}:{port}")
        config = uvicorn.Config(app, log_level="warning", proxy_headers=False, ws="none")
        uvicorn.Server(config).run([listener])


def _bind(options: ServeOptions, has_key: bool) -> socket.socket:
    """Before the model is loaded, so that a mistake is found at once."""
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
