"""Decides whether a value is secret from its name, such as `api_key`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any

_PASSWORD = r"\w*(?:password|passwd|passphrase)s?|sshpass|\w+ pwd|(?:db|user|smtp|proxy|admin) pass"
_SECRET_QUALIFIERS = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|bearer|client|consumer|deploy|"
    "encryption|gemini|hmac|licen[cs]e|llm|master|openai|private|refresh|secret|service|signing|"
    "ssh|subscription|wandb"
)
_ORDINARY_QUALIFIERS = (
    "blank|bos|cache|cls|end|eod|eos|first|foreign|group|idempotency|image|inchi|join|last|mask|"
    "max|min|next|object|pad|padding|page|partition|per|primary|public|row|s3|sep|separator|sort|"
    "special|start|step|stop|unit|unk|unknown"
)
_ORDINARY_NAME = (
    rf"\b(?:{_ORDINARY_QUALIFIERS}) (?:key|token)$|^(?:has|is|n|no|num|with|without) |"
    r" (?:column|count|dir|env|field|file|hash|ids?|name|path|pattern|sock|type|ur[il]|var)$"
)
_SECRET_NAME = (
    rf"\b(?:{_PASSWORD}|\w*secrets?|\w*token|credentials?|authorization|"
    rf"(?:{_SECRET_QUALIFIERS}) ?(?:key|token)s?)$"
)
_CONNECTION_FIELD = r"(?i)(?:^|_)(?:user|username|host|port|region|type|id|name|ur[il])$"
_CONSTANT = r"(?i:true|false|yes|no|none|null|empty)|\**"
_DIRECTORY = r"/|[A-Za-z]:\\|(?:~|\.\.?)(?:/|$)"
KEYWORD = r"key|token|pass|pwd|secret|credential|auth|sig"


class NameKind(Enum):
    ORDINARY = auto()
    AMBIGUOUS = auto()
    """The name is secret only if its value looks generated, as `key` and `token_prod` are."""
    SECRET = auto()
    PASSWORD = auto()


@lru_cache(maxsize=4096)
def classify_name(name: str) -> NameKind:
    if not re.search(KEYWORD, name.lower()):
        return NameKind.ORDINARY
    separated = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", name).lower()
    words = " ".join(re.findall(r"[a-z0-9]+", separated)).rstrip("0123456789 ")
    if re.search(_ORDINARY_NAME, words):
        return NameKind.ORDINARY
    if re.search(rf"\b(?:{_PASSWORD})$", words):
        return NameKind.PASSWORD
    if re.search(_SECRET_NAME, words):
        return NameKind.SECRET
    if re.search(r"\b(?:key|apikey|token|password|pass|pwd|secret|auth)\b", words):
        return NameKind.AMBIGUOUS
    return NameKind.ORDINARY


def is_secret_name(name: str) -> bool:
    """Return whether `name` alone marks its value as secret: `api_key` does, `sort_key` not."""
    return classify_name(name) in (NameKind.SECRET, NameKind.PASSWORD)


def looks_generated(text: str) -> bool:
    if len(text) < 16 or not re.fullmatch(r"[\w+/=.~-]+", text):
        return False
    runs = re.findall(r"[A-Za-z0-9]{12,}", text)
    return text.startswith("sk-") or any(not (run.isalpha() or run.isdigit()) for run in runs)


def looks_like_word(text: str) -> bool:
    """Return whether `text` is likely to occur in ordinary text by coincidence."""
    return len(text) < 8 or (len(text) < 12 and text.isalpha())


def is_placeholder(text: str) -> bool:
    """Return whether `text` is a mask, a template, a constant or the path of a credential file."""
    template = r"<[^<>]*>|\[\w+\].*|\$?\{[\w.]*\}|\$[A-Z_]+|\$\(.*|%s"
    is_path = text.startswith(("/", "./", "~/")) and os.path.exists(os.path.expanduser(text))
    return is_path or re.fullmatch(f"{_CONSTANT}|{template}", text) is not None


def is_secret_value(name: str, value: object) -> bool:
    """Return whether a scalar is entirely secret, because of its name."""
    kind = classify_name(name)
    if kind is NameKind.ORDINARY:
        return False
    if not isinstance(value, str):
        return kind is NameKind.PASSWORD and type(value) is int and value >= 1000
    if name.lower() == "pwd":  # ODBC's password, or the shell's working directory.
        return not re.match(_DIRECTORY, value) and not is_placeholder(value)
    if kind is NameKind.PASSWORD:
        return re.fullmatch(_CONSTANT, value) is None
    if kind is NameKind.AMBIGUOUS:
        is_key_variable = re.search(r"[A-Z]_KEY$", name) and not looks_like_word(value)
        return bool(is_key_variable or looks_generated(value)) and not is_placeholder(value)
    return not is_placeholder(value)


def get_child_names(name: str, container: Mapping[Any, Any] | Iterable[Any]) -> Iterator[str]:
    """Yield the name that applies to each item. Items inherit a secret container's name."""
    inherited = "secret" if is_secret_name(name) else ""
    if isinstance(container, Mapping):
        for key in container:
            key_name = key if isinstance(key, str) else ""
            overrides = (
                not inherited or is_secret_name(key_name) or re.search(_CONNECTION_FIELD, key_name)
            )
            yield key_name if overrides else inherited
        return
    previous: Any = None
    for index, item in enumerate(container):
        if name == "auth" and index == 1:  # (user, password)
            yield "password"
        elif isinstance(previous, str) and re.fullmatch(r"--?[\w-]+", previous):
            yield inherited or ("" if str(item).startswith("--") else previous)
        else:
            yield inherited or name
        previous = item
