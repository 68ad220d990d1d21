"""The base class of request bodies, each of whose fields is either obeyed or refused."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


class RequestBody(BaseModel):
    """A request's JSON object. A field that it does not declare is refused, unless it is harmless.

    A field is harmless if it is null, if it is in `ignored`, or if it has its value in `neutral`.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    ignored: ClassVar[tuple[str, ...]] = ("model", "user")  # these cannot change the response
    neutral: ClassVar[Mapping[str, Any]] = {}  # unsupported fields, with the value that is "off"

    @model_validator(mode="before")
    @classmethod
    def _without_harmless_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if name not in cls.ignored and value not in (None, cls.neutral.get(name))
        }
