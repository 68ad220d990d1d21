"""Checks for optional dependencies, which only some features need."""

from importlib.util import find_spec

from rwkv_rlhf.errors import UserError


def install_command(extra: str) -> str:
    """Returns the pip command that installs a group of optional dependencies, such as `hf`."""
    return f'pip install "rwkv_rlhf[{extra}]"'


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raises UserError, with the command that installs `extra`, if any of `modules` is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise UserError(f"{feature} needs {' and '.join(missing)}: {install_command(extra)}")
