"""The packages that only some features need."""

from importlib.util import find_spec

from rwkv_rlhf.errors import UserError


def install_command(extra: str) -> str:
    """It adds the extra to the installed copy, wherever that came from."""
    return f'pip install "rwkv_rlhf[{extra}]"'


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Says how to install those modules, if one is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise UserError(f"{feature} needs {' and '.join(missing)}: {install_command(extra)}")
