"""Finds secrets by their position in a string: in a URL, an assignment or a connection string."""

import re
from collections.abc import Iterator

from artisan_dagster.core.redaction.names import (
    KEYWORD,
    NameKind,
    classify_name,
    is_placeholder,
    is_secret_value,
    looks_generated,
    looks_like_word,
)
from artisan_dagster.core.redaction.spans import MASK, Span

_URL_PASSWORD = (
    r"""://[^\s/:@\["]*:(?!\d+[/?#'",;)])([^\s@"]{1,4096}+(?:@[^\s/?#"',@]*+)*)"""
    r"@(?!sha256:)"
    r"""|jdbc:oracle:\w+:[\w$#]+/("[^"\n]+"|[^\s@"]+)@"""
    r"""|(?<![^\s'"=(])[\w.-]+:(?!//)([^\s'"]{1,256})@(?!sha256:)(?:[\w.-]+:\d|tcp\()"""
)
_URL_USER = r"://([\w.~-]{16,})(?::[\w-]*)?@"
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(.+?)(?:-----END|\Z)"
_ASSIGNMENT = (
    r"(?<![\w.-])(?P<name>[\w.-]{3,80}+)"
    r"""(?=(?P<separator>\\?["']?\]?[ ]?[=:][ ]?|["'],[ ]?|[ ])(?:SecretStr\(|b(?=["']))?"""
    r"""(?:(?P<quote>\\?["'])(?P<quoted>(?:\\.|[^\\\n])*?)(?:(?P=quote)|$)"""
    r"""|(?P<scheme>(?i:Bearer|Basic|Token)[ ])?"""
    r"""(?P<bare>\{[^{}\n]*\}|[^\s"'=][^\s"']{0,4096})))"""
)
_CONNECTION_KEYWORD = (
    r"(?i)\bjdbc:|\b(?:driver|dsn|provider|server|data source|host|database|user id|user|uid) ?="
)
_CONNECTION_PASSWORD = (
    r"(?i)(?<![\w.-])(?:pwd|password) ?= ?(?:\{(?P<braced>(?:[^}\n]|\}\})*+)\}"
    r"""|(?P<quote>["'])(?P<quoted>(?:(?!(?P=quote)).|(?P=quote){2})*+)(?P=quote)"""
    r"""|(?P<terminated>[^;\n]{1,256}+)(?=;(?:[\w ]+=|["']|$))|(?P<last>[^;\s"']+))"""
)


def _find_connection_passwords(line: str) -> Iterator[Span]:
    """Yield the password in an ODBC, ADO.NET or JDBC string of `keyword=value;` pairs."""
    if not (keyword := re.search(_CONNECTION_KEYWORD, line)):
        return
    for match in re.finditer(_CONNECTION_PASSWORD, line):
        group = match.lastgroup or 0
        (start, end), value = match.span(group), match[group]
        if not (line.endswith((";", "; "), 0, match.start()) or ";" in line[end : end + 2]):
            continue
        if group == "braced":
            is_format_field = re.fullmatch(r"\d?|[a-z_.]*(?:pass|pw|secret)[a-z_]*", value)
            if not is_format_field and value != MASK:
                yield from [(start, end), (start - 1, end + 1)]
        elif not is_placeholder(value):
            if value.startswith("/") and not re.search(r"(?i)driver|dsn|server|source|jdbc", line):
                continue  # The shell's `USER=me;PWD=/home/me`.
            if group == "last" and keyword.start() == 0 and ";" not in line[end:]:
                end = len(line.rstrip())  # The line is only the string, so spaces do not end it.
            if length := len(line[start:end].rstrip("\\")):
                yield start, start + length


def _find_assigned_secret(match: re.Match[str]) -> Span | None:
    """Return the span of the value in `name=value`, `"name": "value"` or `--name value`."""
    name, separator, text = match["name"], match["separator"], match.string
    is_in_query = separator == "=" and text.endswith(("?", "&"), 0, match.start())
    if is_in_query and re.fullmatch(r"(?i)sig|(?:x-\w+-)?signature", name):
        name = "secret"
    is_flag, is_assignment = name.startswith("--"), "=" in separator or ":" in separator
    if classify_name(name) is NameKind.ORDINARY or not (is_flag or is_assignment):
        return None
    is_quoted = match["quoted"] is not None
    start, end = match.span("quoted" if is_quoted else "bare")
    value = text[start:end]
    if not is_quoted and not value.startswith("{"):
        is_source_code = re.match(r"[A-Za-z_][A-Za-z_.]*(?:[(\[]|[,)]+:?$)", value)
        if is_source_code and not is_in_query:
            return None
        value = re.split(r"[&#]" if is_in_query else r"[;&](?=[\w ]+=|$)", value)[0].rstrip(",)\\")
    if is_placeholder(value) or not is_secret_value(name, value):
        return None
    if is_in_query or match["scheme"]:
        is_secret = True
    elif name.lower() == "key":  # Cache keys and other hashes are logged under this name.
        is_secret = False
    elif name.lower() == "token":  # So are the tokens of parsers and language models.
        is_secret = not looks_like_word(value) and (is_quoted or not value.isalpha())
    elif is_quoted or separator == "=":
        is_secret = True
    else:  # Prose and source code have this form too: `--token is required`, `password: str`.
        is_secret = len(value) >= 6 and not re.fullmatch(r"[A-Za-z_.:\[\]]+|--.*", value)
    return (start, start + len(value)) if is_secret else None


def find_embedded_secrets(text: str) -> Iterator[Span]:
    """Yield the spans that are secret because of the syntax around them."""
    if "@" in text:
        for match in re.finditer(_URL_PASSWORD, text):
            if not is_placeholder(match[group := match.lastindex or 0]):
                yield match.span(group)
        yield from (m.span(1) for m in re.finditer(_URL_USER, text) if looks_generated(m[1]))
    if "PRIVATE KEY" in text:
        yield from (match.span(1) for match in re.finditer(_PRIVATE_KEY, text))
    if re.search(KEYWORD, text.lower()):
        yield from filter(None, map(_find_assigned_secret, re.finditer(_ASSIGNMENT, text, re.M)))
        for line in re.finditer(r"(?m)^[^;\n]*+;.*", text) if ";" in text else ():
            for start, end in _find_connection_passwords(line[0]):
                yield line.start() + start, line.start() + end
