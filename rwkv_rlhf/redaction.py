"""Redacts API keys and passwords from text and configs before they are stored or printed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"
# These options take arbitrary keys, so secrets in them are recognised by the key's name.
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
# A password may contain a slash, but in `host:8000/a@b` the port and path are not a password.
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
    """Redacts the user name, password and secret query parameters of every URL in the text."""

    def hidden(found: re.Match[str]) -> str:
        return found[0].removesuffix(found["userinfo"] or found["query"]) + HIDDEN

    return _IN_A_URL.sub(hidden, text)


def hide_in_source(text: str) -> str:
    """Redacts URL credentials and assignments such as `api_key: value` in YAML or in a `repr`."""
    return _ASSIGNED.sub(rf"\1{HIDDEN}", hide_in_urls(text))


def hide_known(text: str, arguments: object) -> str:
    """Redacts from `text` every secret found in `arguments`, and any credentials in URLs.

    `arguments` is a nested structure of dicts and lists, whose secrets a library or a server may
    have echoed in the text.
    """
    for secret in sorted(filter(None, _secrets_in(arguments)), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return hide_in_urls(text)


def remember_secrets(arguments: object) -> None:
    """Records the secrets in a constructor's arguments, for `hide_remembered` to redact later."""
    _remembered.update(secret for secret in _secrets_in(arguments) if len(secret) > 3)


def hide_remembered(text: str) -> str:
    """Redacts URL credentials and all secrets recorded by `remember_secrets` from the text."""
    return hide_known(text, {"secret": list(_remembered)})


def hide_in_options(value: Any, name: str = "") -> Any:
    """Returns a copy of a config, or of one option's value, with its secrets redacted.

    `name` is the option's dotted name, or empty for a whole config.
    """
    if name.startswith(_OPEN_OPTIONS) and _is_secret(name.rpartition(".")[2], value):
        return HIDDEN
    if isinstance(value, Mapping):
        prefix = f"{name}." if name else ""
        return {key: hide_in_options(item, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_in_options(item, name) for item in value]
    return hide_in_urls(str(value)) if isinstance(value, str) else value


def _is_secret(name: object, value: object) -> bool:
    """Returns whether a named value is a secret.

    It is one if its name suggests so (`api_key`), if it looks like a key (`sk-...`), or if it
    contains such a name itself, as the header `Authorization: ...` does.
    """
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
