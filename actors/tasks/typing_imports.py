"""The imports that a module makes only under `if TYPE_CHECKING:`, where linters move those of annotations."""

import ast
import linecache
from typing import Any


def typing_imports(module_names: dict[str, Any]) -> dict[str, list[str]]:
    """The statements that bind each name. There are none if the module's source cannot be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(module_names.get("__file__") or "", module_names)))
    except (SyntaxError, ValueError):
        return {}
    found: dict[str, list[str]] = {}
    for block in ast.walk(tree):
        if isinstance(block, ast.If) and ast.unparse(block.test).rpartition(".")[2] == "TYPE_CHECKING":
            for node in (node for statement in block.body for node in ast.walk(statement)):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    for alias in node.names:
                        # One name at a time, so that only what an annotation needs is imported.
                        node.names = [alias]
                        name = alias.asname or alias.name.partition(".")[0]
                        found.setdefault(name, []).append(ast.unparse(node))
    return found


def run_imports(name: str, statements: list[str], module_names: dict[str, Any]) -> Any:
    """Gives what they bind to `name`, and leaves the module's own names as they are."""
    scope = {key: module_names.get(key) for key in ("__name__", "__package__", "__spec__")}
    for statement in statements:
        try:
            exec(statement, scope)
        except ImportError:
            # They may be alternatives, such as one for each release of Python.
            if name not in scope and statement is statements[-1]:
                raise
    return scope[name]
