"""The private parts of Data Designer that the adapter uses. It runs in the engine's environment."""

from typing import Any

from data_designer.engine.models.recipes.response_recipes import TextResponseRecipe


def disable_reply_parser() -> None:
    """Keep replies as they are. The library parses them as Markdown and HTML, which strips tags."""
    if not hasattr(TextResponseRecipe, "_build_parser_fn"):
        raise ImportError("Data Designer has no TextResponseRecipe._build_parser_fn to replace.")
    TextResponseRecipe._build_parser_fn = lambda self: str


def cast_expression_text(generator: Any, text: str) -> Any:
    """Cast `text` to the `dtype` of an `ExpressionColumnGenerator`."""
    return generator._cast_type(text)
