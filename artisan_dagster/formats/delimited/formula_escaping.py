"""Reversible escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import polars as pl

# An apostrophe alone could be part of the text, as in "'-ish' is a suffix".
_ESCAPE_PREFIX = "'\t"
# Existing prefixes count as part of the formula, so that unescaping removes exactly one.
_FORMULA = rf"(?:{_ESCAPE_PREFIX})*(?:\s*[=+\-@]|[\t\r])"
_NEGATIVE_NUMBER = rf"^(?:{_ESCAPE_PREFIX})*-[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?$"


def escape_formulas(text: pl.Expr) -> pl.Expr:
    """Prefix text that starts like a formula. A negative number is not escaped."""
    return (
        pl.when(_matches_formula(text, ""))
        .then(text.str.replace("^", _ESCAPE_PREFIX))
        .otherwise(text)
    )


def unescape_formulas(text: pl.Expr) -> pl.Expr:
    """Remove the prefix that `escape_formulas` adds."""
    return (
        pl.when(_matches_formula(text, _ESCAPE_PREFIX))
        .then(text.str.slice(len(_ESCAPE_PREFIX)))
        .otherwise(text)
    )


def _matches_formula(text: pl.Expr, prefix: str) -> pl.Expr:
    return text.str.contains(f"^{prefix}{_FORMULA}") & ~text.str.contains(_NEGATIVE_NUMBER)
