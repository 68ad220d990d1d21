"""Hides keys and passwords in whatever is stored or printed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"
# In these options the user chooses the names, so a name tells whether its value is a secret.
_OPEN_OPTIONS = ("trainer.logger", "trainer.callbacks", "trainer.profiler", "reward.judge.args")
_NAME = (
    r"(?![\w-]*(?:(?:[be]os|pad|stop)_token|(?:experiment|cache|monitor|metric|sort)_key)\b)"
    r"[\w-]*?(?:(?<![a-z])(?:key|sig|auth|pwd|pass|jwt|bearer)|(?-i:(?<=[a-z])Key)|token|secrets?"
    r"|(?:api|access|secret|private|auth)[-_]?keys?|passw(?:or)?d|passphrase|authorization"
    r"|credentials?|signature|cookie|webhook(?:_url)?)(?:_?\d+)?"
)
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_LOOKS_LIKE_A_KEY = re.compile(
    r"(?:Bearer|Basic) (?=\S+[\d=A-Z])\S{8,}|sk-(?=[\w-]*[A-Za-z\d]{16})[\w-]+"
    r"|https://(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks)/\S+"
)
# A password may hold a slash. A port before a path with `@` in it is no password.
_IN_A_URL = re.compile(
    r"(?<=://)(?P<userinfo>[^\s/'\"]+|[^\s/:'\"]+:(?!\d+/)[^\s'\"]+)(?=@)"
    rf"|[?&;]{_NAME}=(?P<query>[^\s&;#'\"]+)",
    re.IGNORECASE,
)
_ASSIGNED = re.compile(
    rf"""(?<![\w-])({_NAME}["']?[ ]*[:=][ ]*)(?!null\b)("[^"\n]*"?|'[^'\n]*'?|[^\n,}}]+)""",
    re.IGNORECASE,
)
_remembered: set[str] = set()


def hide_in_urls(text: str) -> str:
    """Replaces the user and password of each URL in the text, and any key in its query."""

    def hidden(found: re.Match[str]) -> str:
        return found[0].removesuffix(found["userinfo"] or found["query"]) + HIDDEN

    return _IN_A_URL.sub(hidden, text)


def hide_in_source(text: str) -> str:
    """Also replaces the value of each `api_key: value` or the like, in YAML or in a `repr`."""
    return _ASSIGNED.sub(rf"\1{HIDDEN}", hide_in_urls(text))


def hide_known(text: str, arguments: object) -> str:
    """Replaces each secret that the arguments hold, wherever a library has repeated it."""
    for secret in sorted(filter(None, _secrets_in(arguments)), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return hide_in_urls(text)


def remember_secrets(arguments: object) -> None:
    """Notes the secrets in an object's arguments, so that `hide_remembered` can replace them."""
    _remembered.update(secret for secret in _secrets_in(arguments) if len(secret) > 3)


def hide_remembered(text: str) -> str:
    """Replaces each remembered secret and each password in a URL, as in a traceback."""
    return hide_known(text, {"secret": list(_remembered)})


def hide_in_options(value: Any, name: str = "") -> Any:
    """Returns a copy of an option's value, or of a whole config, that is safe to store."""
    if name.startswith(_OPEN_OPTIONS) and _is_secret(name.rpartition(".")[2], value):
        return HIDDEN
    if isinstance(value, Mapping):
        prefix = f"{name}." if name else ""
        return {key: hide_in_options(item, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_in_options(item, name) for item in value]
    return hide_in_urls(str(value)) if isinstance(value, str) else value


def _is_secret(name: object, value: object) -> bool:
    """A value is secret by its name, by its form, or by a name inside it, as a header has."""
    if isinstance(value, bool | None):
        return False
    if _SECRET_NAME.fullmatch(str(name)):
        return True
    if isinstance(value, list | tuple):
        return len(value) == 2 and isinstance(value[0], str) and _is_secret(*value)
    if not isinstance(value, str):
        return False
    return bool(
        _LOOKS_LIKE_A_KEY.fullmatch(value) or ("://" not in value and _ASSIGNED.search(value))
    )


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, is_secret or _is_secret(key, item))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret or _is_secret("", item))
    elif is_secret:
        yield from (str(value), re.split("[ =]", str(value).rstrip("="))[-1])  # without `Bearer`
    else:
        for found in _IN_A_URL.finditer(str(value)):
            yield found["query"] or found["userinfo"].rpartition(":")[2]
