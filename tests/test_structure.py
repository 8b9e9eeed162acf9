"""Rules about the source as a whole, checked by reading it without importing it."""

import ast
import sys
import tomllib
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
# These are imported only inside a user's job, whose environment has them already.
USERS_OWN = {"lightning", "pytorch_lightning", "torchmetrics", "transformers"}
# Many distributions share each of these top-level names, so the name alone can't tell which.
NAMESPACES = {
    "azure.core": "azure-core",
    "azure.identity": "azure-identity",
    "azure.mgmt.compute": "azure-mgmt-compute",
    "azure.mgmt.core": "azure-mgmt-core",
    "azure.mgmt.network": "azure-mgmt-network",
    "google.api_core": "google-api-core",
    "google.auth": "google-auth",
    "google.oauth2": "google-auth",
    "google.cloud.compute_v1": "google-cloud-compute",
    "google.protobuf": "protobuf",
}


@pytest.fixture(scope="module")
def modules():
    """Return each module's syntax tree, by its dotted name."""
    source, trees = ROOT / "src", {}
    for file in source.rglob("*.py"):
        name = ".".join(file.relative_to(source).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(file.read_bytes())
    return trees


@pytest.fixture(scope="module")
def imports(modules):
    """Return the dotted names that each module imports, also in functions or only for types."""
    found = {module: set() for module in modules}
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                found[module].update(f"{node.module}.{alias.name}" for alias in node.names)
    return found


def lies_in(name, package):
    return f"{name}.".startswith(f"{package}.")


def is_standard(name):
    return name.partition(".")[0] in sys.stdlib_module_names


def declared_distributions():
    """Return what users can install with burstlane. The extras for developers don't count."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra, own in project["optional-dependencies"].items():
        if extra not in ("dev", "test-all"):
            requirements += own
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def test_every_imported_package_is_declared(imports):
    declared, providers = declared_distributions(), packages_distributions()
    undeclared = defaultdict(set)
    for module, names in imports.items():
        for name in names:
            package = name.partition(".")[0]
            if is_standard(name) or package in ("burstlane", *USERS_OWN):
                continue
            if any(lies_in(prefix, package) for prefix in NAMESPACES):
                candidates = [own for prefix, own in NAMESPACES.items() if lies_in(name, prefix)]
            else:
                candidates = providers.get(package, [package])
            if declared.isdisjoint(map(canonicalize_name, candidates)):
                undeclared[candidates[0] if candidates else name].add(module)
    assert dict(undeclared) == {}


def test_no_modules_import_each_other_in_a_circle(imports):
    graph = {}
    for module, names in imports.items():
        # In `from a import b`, `b` is either a module or a name in the module `a`.
        targets = {name if name in imports else name.rpartition(".")[0] for name in names}
        graph[module] = (targets & imports.keys()) - {module}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_public_class_name_is_defined_twice(modules):
    definers = defaultdict(list)
    for module, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                definers[node.name].append(module)
    # Users import this name from the module of whichever trainer they use.
    del definers["CheckpointCallback"]
    assert {name: places for name, places in definers.items() if len(places) > 1} == {}


def test_the_system_package_needs_only_the_standard_library(imports):
    own = [names for module, names in imports.items() if lies_in(module, "burstlane.system")]
    outside = {name for names in own for name in names if not lies_in(name, "burstlane.system")}
    assert {name for name in outside if not is_standard(name)} == set()


def test_only_the_http_helper_uses_the_standard_librarys_http_clients(imports):
    users = {
        module
        for module, names in imports.items()
        for name in names
        if lies_in(name, "http.client") or lies_in(name, "urllib.request")
    }
    assert users == {"burstlane.system.http"}
