"""Imports point one way. The source is parsed, so lazy imports and imports inside functions count too."""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A module may import from its own layer and from later ones.
LAYERS = (
    ("cli",),
    ("workflows",),
    ("evaluation",),
    ("inference", "trainers"),
    ("publishing",),
    ("auto",),
    ("models", "tokenization"),
    ("corpora",),
    ("utils",),
    ("errors", "packaged"),
    ("__version__",),
)
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "hf_syntax").rglob("*.py"))
}


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def list_modules(package):
    modules = [module for module in MODULE_PATHS if is_within(module, package)]
    assert modules, f"{package} does not exist"
    return modules


@cache
def find_imports(module):
    """Return the absolute names that `module` imports. `from a import b` gives `a.b`."""
    path, names = MODULE_PATHS[module], set()
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{source}.{alias.name}" for alias in node.names)
    return names


def find_transitive_imports(modules):
    """Return the names that `modules` import, directly or through other submodules of hf-syntax."""
    pending, visited = list(modules), set()
    while pending:
        if (module := pending.pop()) not in visited:
            visited.add(module)
            names = find_imports(module)
            candidates = {*names, *(name.rpartition(".")[0] for name in names)} - {"hf_syntax"}
            pending += candidates & MODULE_PATHS.keys()
    return set().union(*map(find_imports, visited))


def get_layer_index(name):
    """Return -1 for `hf_syntax` and its exports, which may come from any layer."""
    return LAYER_INDICES.get(f"{name}.".split(".")[1], -1)


def test_layers_cover_all_top_level_modules():
    top_level_names = {module.split(".")[1] for module in MODULE_PATHS if module != "hf_syntax"}
    assert top_level_names == LAYER_INDICES.keys() - {"__version__"}


@pytest.mark.parametrize("package", [name for name in LAYER_INDICES if name != "__version__"])
def test_package_imports_no_higher_layer(package):
    violations = [
        f"{module} imports {name}"
        for module in list_modules(f"hf_syntax.{package}")
        for name in sorted(find_imports(module))
        if is_within(name, "hf_syntax") and get_layer_index(name) < LAYER_INDICES[package]
    ]
    assert violations == []


def test_corpora_imports_no_torch():
    names = find_transitive_imports(list_modules("hf_syntax.corpora"))
    assert [name for name in names if is_within(name, "torch")] == []


def test_set_remote_code_imports_nothing_else_from_hf_syntax():
    package = "hf_syntax.models.set"
    names = find_transitive_imports(list_modules(package))
    assert [name for name in names if is_within(name, "hf_syntax") and not is_within(name, package)] == []
