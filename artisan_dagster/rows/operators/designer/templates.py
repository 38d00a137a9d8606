"""Static analysis of a template: the variables that it reads, and the sandbox rules that it violates.

Data Designer reports one message for several rules, and accepts two statements that then fail on every
row. This module never evaluates a template.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import Environment, TemplateSyntaxError, nodes

from artisan_dagster.core.errors import format_choices
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.table.columns import PREFIX, get_user_columns

_JINJA = Environment()
_FORBIDDEN_STATEMENTS: dict[type[nodes.Node], str] = {
    nodes.Assign: "set",
    nodes.AssignBlock: "set",
    nodes.Include: "include",
    nodes.Import: "import",
    nodes.FromImport: "import",
    nodes.Macro: "macro",
    nodes.CallBlock: "macro",
    nodes.Extends: "extends",
    nodes.Block: "block",
}


class Template:
    """The parsed template in the param `param`. A rule violation raises `template_invalid`."""

    def __init__(self, param: str, source: str) -> None:
        self.param, self.source = param, source
        try:
            self._tree = _JINJA.parse(source)
            self._names = list(self._tree.find_all(nodes.Name))
        except TemplateSyntaxError as error:
            self.raise_violation(
                "syntax", f"line {error.lineno}: {str(error.message).rstrip('.')}."
            )
        except RecursionError:
            self.raise_violation("max_depth", "it is nested too deeply.")

    def raise_violation(self, rule: str, reason: str) -> NoReturn:
        message = f"{self.param} breaks the rule {rule}: {reason}"
        details = {"rule": rule, "errors": [{"pointer": f"/{self.param}", "message": message}]}
        raise OperatorError("template_invalid", message, details) from None

    def get_variable_names(self) -> list[str]:
        """Return every variable that the template reads. Any of them may be a column."""
        return list(dict.fromkeys(name.name for name in self._names if name.ctx == "load"))

    def get_column_names(self) -> list[str]:
        """Return the variables that must be columns: those that are not local or Jinja globals."""
        bound = {name.name for name in self._names if name.ctx != "load"}
        bound |= _JINJA.globals.keys() | ({"loop"} if self._tree.find(nodes.For) else set())
        return [name for name in self.get_variable_names() if name not in bound]

    def check_rules(self, sandbox: Mapping[str, Any]) -> None:
        """Check the rules, using the allowed filters and limits from the catalog in `sandbox`."""
        for rule, reason in self._iter_violations(sandbox):
            self.raise_violation(rule, reason)

    def check_references(self, available: Sequence[str]) -> None:
        for name in self.get_column_names():
            if name not in available:
                suggestions = format_choices(name, get_user_columns(available))
                self.raise_violation(
                    "unknown_column", f"there is no column {name!r}. {suggestions}"
                )

    def _iter_violations(self, sandbox: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        tree = self._tree
        all_nodes = list(tree.find_all(nodes.Node))
        for node in all_nodes:
            if keyword := _FORBIDDEN_STATEMENTS.get(type(node)):
                yield f"no_{keyword}", f"{{% {keyword} %}} is not allowed (line {node.lineno})."
        for loop in tree.find_all(nodes.For):
            if loop.recursive:
                yield "no_recursive_loop", f"the loop on line {loop.lineno} is recursive."
            if inner := loop.find(nodes.For):
                yield "no_nested_loop", f"the loop on line {inner.lineno} is inside another."
        for name in (node.name for node in self._names):
            if name == "self":
                yield "no_self", "{{ self }} is not allowed."
            if name.startswith(PREFIX):
                yield (
                    "no_system_column",
                    f"{name!r} is a system column, which templates cannot read.",
                )
        if len(all_nodes) > (limit := sandbox["max_nodes"]):
            yield "max_nodes", f"it has {len(all_nodes):,} nodes; the limit is {limit}."
        if (depth := _compute_depth(tree)) > (limit := sandbox["max_depth"]):
            yield "max_depth", f"its nesting depth is {depth}; the limit is {limit}."
        for filter_node in tree.find_all(nodes.Filter):
            if filter_node.name not in sandbox["filters"]:
                suggestions = format_choices(filter_node.name, sandbox["filters"], limit=40)
                yield (
                    "unknown_filter",
                    f"Data Designer has no filter {filter_node.name!r}. {suggestions}",
                )
        for test in tree.find_all(nodes.Test):
            if test.name not in _JINJA.tests:
                yield "unknown_test", f"Jinja has no test {test.name!r}."


def _compute_depth(tree: nodes.Node) -> int:
    depth, level = 0, [tree]
    while level:
        depth, level = depth + 1, [child for node in level for child in node.iter_child_nodes()]
    return depth
