"""Imports and inspects users' functions and classes, named in options or passed to `train()`."""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from rwkv_rlhf.errors import (
    UserError,
    describe_exception,
    describe_missing_path,
    did_you_mean,
    join_first,
)
from rwkv_rlhf.support.user_files import import_user_file


class PythonObject(str):
    """A string option value that carries a Python object passed to `train()`, in `value`.

    The string itself is a label, `<NAME passed from Python>`, which is what config.yaml stores.
    """

    value: Any

    def __new__(cls, value: Any) -> Self:
        name = getattr(value, "__name__", type(value).__name__).strip("<>")
        label = super().__new__(cls, f"<{name} passed from Python>")
        label.value = value
        return label

    def __deepcopy__(self, memo: object) -> str:
        return str(self)


def is_label(value: object) -> bool:
    """Returns whether `value` is a `PythonObject`'s label from config.yaml, without the object."""
    return type(value) is str and bool(re.fullmatch(r"<.* passed from Python>", value))


def import_object(spec: str) -> Any:
    """Imports and returns the object named by `file.py:name`, `module:name` or `module.name`."""
    if isinstance(spec, PythonObject):
        return spec.value
    source, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not (source and name) or spec.endswith(".py"):
        raise UserError(f"{spec} must look like file.py:name or module:name.")
    try:
        module = _import_file(source) if source.endswith(".py") else _import_module(source)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {source} raised {describe_exception(error)}.") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = did_you_mean(name, dir(module))
        raise UserError(f"{source} has no function or class {name}.{hint}") from None


def import_function(spec: str) -> Callable[..., Any]:
    """Imports the callable named by `file.py:name` or `module:name`, or raises UserError."""
    function: Callable[..., Any] = import_object(spec)
    if not callable(function):
        raise UserError(f"{spec} must be a function, and is a {type(function).__name__}.")
    return function


def source_digest(function: Callable[..., Any]) -> str:
    """Returns a hash of the file that defines `function`, or in a notebook of its own source."""
    inner = inspect.unwrap(getattr(function, "func", function))  # unwraps a partial too
    file = Path(getattr(inspect.getmodule(inner), "__file__", None) or "")
    with suppress(OSError, TypeError):
        source = file.read_bytes() if file.is_file() else inspect.getsource(inner).encode()
        return hashlib.sha256(source).hexdigest()
    return ""


def wanted_arguments(function: Callable[..., Any], offered: Sequence[str], who: str) -> list[str]:
    """Returns the names in `offered` that `function` accepts, or all if it takes `**kwargs`.

    Raises UserError if it requires an argument that is not offered. `who` names it in the message.
    """
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if not variadic and parameter.default is parameter.empty and parameter.name not in offered:
            raise UserError(
                f"{who} needs {parameter.name}, which this run does not have."
                f"{did_you_mean(parameter.name, offered)} It can be given: "
                f"{join_first(offered, 20) or 'nothing'}."
            )
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    named = {parameter.name for parameter in parameters}
    return [name for name in dict.fromkeys(offered) if takes_all or name in named]


def _import_module(name: str) -> ModuleType:
    _add_to_path(Path.cwd())  # `python -m` adds it, but an installed command does not
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(
            f"{error.name}."
        ):  # the module exists, but an import in it failed
            raise
        raise UserError(
            f"There is no module {name}. Install it, or name a file as file.py:name."
        ) from None


def _import_file(file: str) -> ModuleType:
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UserError(describe_missing_path(path))
    _add_to_path(path.parent)  # it may import its neighbours, as a script does
    return import_user_file(path)


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
