"""The `rwkv-rlhf serve` command, which serves a model over HTTP."""

from rwkv_rlhf.options.commands import ServeOptions
from rwkv_rlhf.serve.server import run_server


def serve(options: ServeOptions) -> None:
    """Loads the model and serves it over HTTP until the process is stopped."""

    def build(key: str) -> object:
        from rwkv_rlhf.serve.model_app import build_model_app

        return build_model_app(options, key)

    run_server(options, build, f"Serving {options.model}")
