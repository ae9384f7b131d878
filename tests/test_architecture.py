"""The package's import graph, including imports within functions, and other rules on its source."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.settings import ROOT

# Each layer imports only those after it. Packages within one layer are independent.
LAYERS = [
    {"__main__", "build_hook"},
    {"cli"},
    {"api"},
    {"jobs"},
    {"engine"},
    {"operations"},
    {"kernels", "formats"},
    {"storage"},
    {"model"},
    {"options"},
    {"runtime"},
    {"errors"},
]
LAYER_INDICES = {package: index for index, layer in enumerate(LAYERS) for package in layer}


def parse_modules(package):
    """Map the name of each module of `package` to its syntax tree. A package's own module ends in `.__init__`."""
    paths = sorted((ROOT / package).rglob("*.py"))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


SOURCE_MODULES = parse_modules("poolcli")


def list_imports(module_name, modules=SOURCE_MODULES):
    """Return the names of the modules that the module `module_name` imports anywhere in its source."""
    imported_names = set()
    for node in ast.walk(modules[module_name]):
        if isinstance(node, ast.Import):
            imported_names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base_name = resolve_name("." * node.level + (node.module or ""), module_name.rpartition(".")[0])
            for alias in node.names:
                submodule_name = f"{base_name}.{alias.name}"
                is_module = submodule_name in modules or f"{submodule_name}.__init__" in modules
                imported_names.add(submodule_name if is_module else base_name)
    return imported_names


def get_subpackage(module_name):
    return module_name.split(".")[1]


def test_import_graph_has_no_cycle():
    graph = {
        name.removesuffix(".__init__"): list_imports(name) for name in SOURCE_MODULES if name != "poolcli.__init__"
    }
    sorter = TopologicalSorter(graph)
    order = list(sorter.static_order())  # a CycleError lists the cycle
    assert order.index("poolcli.errors") < order.index("poolcli.cli.main")


def test_imports_between_packages_point_to_lower_layers():
    violations = []
    for name in SOURCE_MODULES.keys() - {"poolcli.__init__"}:
        importer = get_subpackage(name)
        for imported_name in list_imports(name):
            if not imported_name.startswith("poolcli."):
                continue
            imported = get_subpackage(imported_name)
            if imported != importer and LAYER_INDICES[imported] <= LAYER_INDICES[importer]:
                violations.append((name, imported_name))
    assert violations == []


def test_test_modules_import_no_other_test_module():
    test_modules = parse_modules("tests")
    violations = [
        (name, imported_name)
        for name in test_modules
        for imported_name in list_imports(name, test_modules)
        if re.fullmatch(r"tests\.(.*\.)?(test_\w+|conftest)", imported_name)
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (r"\bfcntl\b|\bos\.(preadv?|pwrite|fsync|sysconf|sched_|posix_)|\bsignal\.(signal|SIG)|'/proc/", "runtime"),
        (r"(import|from) (numba|llvmlite)", "kernels.cpu.jit"),
        (r"\.format [=!]= '|suffix [=!]= '|\.format in \(", "formats"),
        (r"reducer(\.name)? (==|!=|in) [(']", "options.reducers"),
        (r"\bsys\.modules\[", "cli.startup"),
    ],
    ids=["system calls", "compiler internals", "format names", "reducer names", "import blocking"],
)
def test_specialized_code_occurs_only_in_its_module(pattern, owner):
    matching_names = [name for name, tree in SOURCE_MODULES.items() if re.search(pattern, ast.unparse(tree))]
    assert [name for name in matching_names if not name.startswith(f"poolcli.{owner}")] == []
