"""Wraps a Python function as a tool, with a JSON schema and validation of a call's arguments."""

import inspect
import json
from collections.abc import Callable
from typing import Any, NotRequired, get_type_hints

import docstring_parser
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from rwkv_rlhf.errors import UserError, first_line


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


class Tool:
    """A Python function that the model may call, with the JSON definition that the model is shown.

    The definition is built from the function's type hints and its docstring, which may be in
    Google, NumPy or Sphinx style.
    """

    def __init__(self, function: Callable[..., Any], is_method: bool = False) -> None:
        """Builds the definition.

        With `is_method`, `function` is an environment's unbound method.
        """
        self.function, self.is_method = function, is_method
        self.name: str = getattr(function, "__name__", "")
        if not self.name.isidentifier():
            raise UserError(f"A tool needs a name, so define it with def: {function!r:.80}.")
        try:
            self._arguments = _arguments_adapter(function, is_method)
            schema = self._arguments.json_schema(schema_generator=_SchemaWithoutTitles)
        except Exception as error:  # resolving hints and pydantic raise many kinds
            raise UserError(
                f"The arguments of the tool {self.name} must have types that JSON can hold: "
                f"{first_line(error)}."
            ) from error
        del schema["title"], schema["additionalProperties"]
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        for parameter in docstring.params:
            if parameter.description and parameter.arg_name in schema["properties"]:
                schema["properties"][parameter.arg_name]["description"] = parameter.description
        described = {"description": text} if (text := (docstring.description or "").strip()) else {}
        self.definition = {"name": self.name, **described, "parameters": schema}

    def parse_arguments(self, arguments: str) -> dict[str, Any]:
        """Parses and validates a call's arguments, given as a JSON object.

        Raises ValueError, with a message for the model, if they are invalid.
        """
        try:
            return dict(self._arguments.validate_python(json.loads(arguments)))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
            raise ValueError("; ".join(faults)) from None


def _arguments_adapter(function: Callable[..., Any], is_method: bool) -> TypeAdapter[Any]:
    hints, fields = get_type_hints(function, include_extras=True), dict[str, Any]()
    for name, parameter in list(inspect.signature(function).parameters.items())[is_method:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{name} cannot be given by its name")
        hint = hints.get(name, Any)
        fields[name] = hint if parameter.default is parameter.empty else NotRequired[hint]
    arguments = TypedDict("Arguments", fields)  # type: ignore[misc]
    return TypeAdapter(with_config(ConfigDict(extra="forbid"))(arguments))
