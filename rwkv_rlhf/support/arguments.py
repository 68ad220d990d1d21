"""Checks the arguments of the public API against their annotations, and explains a mismatch."""

import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from beartype import BeartypeConf, beartype

from rwkv_rlhf.errors import UserError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_IN_WORDS = {
    str: "a string",
    Path: "a Path",
    bool: "True or False",
    int: "an integer",
    float: "a number",
    NoneType: "None",
    Mapping: "a dict",
    Callable: "a function",
}
# These classes are listed by name, since this module lies below torch and the models.
_BY_NAME = {
    "Tensor": "a torch.Tensor",
    "device": "a torch.device",
    "dtype": "a torch.dtype",
    "Backbone": "a language model, such as RWKV.from_pretrained(path)",
}


class _WrongType(Exception):
    """The exception that beartype raises for a function that `checked` wraps."""


_check_types = beartype(conf=BeartypeConf(violation_param_type=_WrongType, is_color=False))


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a public function raise UserError, with the fix, for an argument of a wrong type."""
    guarded, signature = _check_types(function), inspect.signature(function)

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return guarded(*arguments, **keywords)
        except _WrongType as error:
            name = re.findall(r"parameter (\w+)=", str(error))[0]
        value = signature.bind(*arguments, **keywords).arguments[name]
        where = function.__name__
        if "self" in signature.parameters:  # the method may come from a base class of ours
            where = f"{type(arguments[0]).__name__}.{where}".removesuffix(".__init__")
        *others, last = _alternatives(signature.parameters[name].annotation)
        expected = f"{', '.join(others)} or {last}" if others else last
        raise UserError(
            f"In {where}, {name} must be {expected}, and is the {type(value).__name__} "
            f"{reprlib.repr(value)}.{_conversion(name, value, expected)}"
        )

    return call


def _alternatives(hint: Any) -> list[str]:
    """Describes each type that an annotation accepts. Types that only we pass are left out."""
    kind, inner = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return list(dict.fromkeys(words for each in inner for words in _alternatives(each)))
    if kind is Sequence:
        items = {int: "integers", str: "strings", Mapping: "dicts"}
        options = get_args(inner[0]) if get_origin(inner[0]) is UnionType else inner
        names = [items.get(get_origin(each) or each, "conversations") for each in options]
        return ["a list" if inner[0] is Any else f"a list of {' or '.join(names)}"]
    words = _IN_WORDS.get(kind) or _BY_NAME.get(kind.__name__)
    return [words] if words else []


def _conversion(name: str, value: Any, expected: str) -> str:
    """Returns a sentence that says how to convert the value, or "" if there is no obvious way."""
    is_array = hasattr(value, "tolist")
    if "Tensor" in expected and (is_array or isinstance(value, list | tuple)):
        return f" Pass torch.tensor({name})."
    if name == "prompt" and isinstance(value, list | tuple):
        return " For several prompts, use score_batch or generate."
    if "a list" not in expected or isinstance(value, list | tuple | bytes):
        return ""
    if isinstance(value, Mapping):
        return f" For a single one, pass [{name}]."
    if is_array:
        return f" Pass {name}.tolist()."
    return f" Pass list({name})." if isinstance(value, Iterable) else ""
