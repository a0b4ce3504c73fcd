"""Imports go one way: a script's main -> plumbing -> the lessons' functions -> the grader."""

import ast
import graphlib

from conftest import ROOT

COMMANDS = {"evaluate", "compare"}  # entry points, which may import any layer
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (*ROOT.glob("*.py"), *ROOT.glob("plumbing/**/*.py"))
}


def find_imports(module):
    """Return the project modules that `module` imports outside its main()."""
    statements = [node for node in ast.parse(SOURCES[module].read_bytes()).body if getattr(node, "name", "") != "main"]
    imports = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            imports |= {name if name in SOURCES else node.module for name in names}
    return imports & SOURCES.keys()


def get_layer(module):
    return 0 if module.startswith("plumbing.grader") else 2 if "plumbing" in module else 3 if module in COMMANDS else 1


def test_no_module_imports_a_higher_layer():
    edges = [(module, imported) for module in SOURCES for imported in find_imports(module)]
    assert len(edges) > 100 and [(a, b) for a, b in edges if get_layer(b) > get_layer(a)] == []


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({module: find_imports(module) for module in SOURCES}).static_order()
    assert set(order) == SOURCES.keys()
