"""Check what each layer imports, and that no modules form a cycle. Run by scripts/check.py."""

import sys
from collections.abc import Iterator

import grimp

# The layers that each may import directly. "api" is every module outside the other four.
MAY_IMPORT = {
    "api": {"transport", "actors", "persistence", "workflow"},
    "transport": {"actors", "workflow"},
    "actors": {"persistence", "workflow"},
    "persistence": {"workflow"},
    "workflow": set(),
}

# All that workflow/ may import from outside. It has no I/O, clock or event loop, and a list of what
# is allowed also stops the libraries that nobody thought to forbid.
PURE_LIBRARIES = """
    __future__ abc annotated_types array ast base64 bisect codecs collections contextlib contextvars copy
    cronsim dataclasses datetime decimal difflib dis enum fractions functools graphlib hashlib heapq html
    inspect itertools json keyword marshal math numbers operator orjson pydantic pydantic_core random re
    reprlib ruamel statistics string struct sys textwrap traceback types typing typing_extensions
    unicodedata uuid weakref zlib zoneinfo
""".split()  # noqa: SIM905 - as a list it would take a line for each name


def layer_of(module: str) -> str | None:
    package, _, rest = module.partition(".")
    if package != "callboard":
        return None
    layer = rest.partition(".")[0]
    return layer if layer in MAY_IMPORT else "api"


def objection(importer: str, imported: str) -> str | None:
    source, target = layer_of(importer), layer_of(imported)
    if source is None or source == target:
        return None
    if target is not None:
        return None if target in MAY_IMPORT[source] else f"{source}/ may not import {target}/"
    library = imported.partition(".")[0]
    if library in MAY_IMPORT:
        # This works from the checkout's root, and nowhere else.
        return "imports between layers must be relative"
    if source == "workflow" and library not in PURE_LIBRARIES:
        return "workflow/ may import only the PURE_LIBRARIES of scripts/import_rules.py"
    return None


def cycles(graph: grimp.ImportGraph) -> Iterator[list[str]]:
    """Groups of modules that import one another, counting imports in functions and under TYPE_CHECKING."""
    needs = {module: graph.find_upstream_modules(module) for module in graph.modules if layer_of(module)}
    for module in sorted(needs):
        group = sorted({module, *(other for other in needs[module] if module in needs.get(other, ()))})
        if len(group) > 1 and group[0] == module:
            yield group


def violations() -> Iterator[str]:
    graph = grimp.build_graph("callboard", include_external_packages=True, cache_dir=None)
    for group in cycles(graph):
        yield f"these modules form an import cycle: {', '.join(group)}"
    for importer in sorted(graph.modules):
        for imported in sorted(graph.find_modules_directly_imported_by(importer)):
            if reason := objection(importer, imported):
                for place in graph.get_import_details(importer=importer, imported=imported):
                    yield f"{importer}, line {place['line_number']}, imports {imported}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or 0)
