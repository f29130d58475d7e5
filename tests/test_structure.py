"""The rules of docs/architecture.md on imports, inheritance and other libraries' private names."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torchmetrics

import torch_clfmetrics as cm

PACKAGE_DIRECTORY = Path(cm.__file__).parent
# The keys are dotted names within the package, such as "state.planner" or "state.__init__".
AST_BY_MODULE = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts): ast.parse(path.read_text())
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
}
MAX_TOP_LEVEL_MODULE_COUNT = 4
ARCHITECTURE_PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
LAYER_ORDER = re.findall(r"^\| `(\w+)/?` \|", ARCHITECTURE_PAGE.split("\n## ")[1], re.MULTILINE)
"""The layers (top-level packages and modules), in the order of the page's first table.

A layer may import only earlier layers.
"""


def get_internal_imports(module):
    """Yield the package's modules that `module` imports, including by `import_module`."""
    for node in ast.walk(AST_BY_MODULE[module]):
        names = []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "import_module":
            names = [getattr(node.args[0], "value", "")]
        for name in names:
            if name.startswith("torch_clfmetrics."):
                name = name.removeprefix("torch_clfmetrics.")
                # `name` is a module or a subpackage, or else an attribute of `parent`.
                parent = name.rpartition(".")[0]
                candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__", "__init__")
                yield next(candidate for candidate in candidates if candidate in AST_BY_MODULE)


def get_layer(module):
    """Return the top-level package or module that contains `module`."""
    return module.partition(".")[0]


def test_architecture_page_lists_every_layer_and_top_level_module_count_is_bounded():
    assert set(LAYER_ORDER) == set(map(get_layer, AST_BY_MODULE)) - {"__init__"}
    assert len(list(PACKAGE_DIRECTORY.glob("*.py"))) <= MAX_TOP_LEVEL_MODULE_COUNT


def test_each_layer_imports_only_earlier_layers():
    layer_index = {name: index for index, name in enumerate([*LAYER_ORDER, "__init__"])}
    import_pairs = [
        (module, imported) for module in AST_BY_MODULE for imported in get_internal_imports(module)
    ]
    # Guard against passing because no imports were found.
    assert len(import_pairs) > len(AST_BY_MODULE)
    assert [
        (importer, dependency)
        for importer, dependency in import_pairs
        if layer_index[get_layer(dependency)] > layer_index[get_layer(importer)]
    ] == []


def test_no_circular_imports():
    """Repeatedly remove the modules that import no remaining module. A cycle is never removed."""
    remaining = {module: set(get_internal_imports(module)) - {module} for module in AST_BY_MODULE}
    while leaves := {
        module for module, imported in remaining.items() if not imported & remaining.keys()
    }:
        remaining = {
            module: imported for module, imported in remaining.items() if module not in leaves
        }
    assert not remaining


def test_simd_package_imports_only_itself():
    for module in (module for module in AST_BY_MODULE if module.startswith("kernels.simd.")):
        assert all(
            imported.startswith("kernels.simd.") for imported in get_internal_imports(module)
        ), module


def get_imported_names(module):
    """Yield the dotted names that `module` imports, from any package."""
    for node in ast.walk(AST_BY_MODULE[module]):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_layers_before_compat_import_no_framework():
    frameworks = {"torchmetrics", "lightning", "pytorch_lightning", "transformers", "accelerate"}
    modules_before_compat = [
        module
        for module in AST_BY_MODULE
        if get_layer(module) in LAYER_ORDER[: LAYER_ORDER.index("compat")]
    ]
    assert "state.metric_state" in modules_before_compat
    imported = {
        name.partition(".")[0]
        for module in modules_before_compat
        for name in get_imported_names(module)
    }
    assert imported & frameworks == set()


def test_state_package_mentions_no_framework():
    sources = [path.read_text() for path in (PACKAGE_DIRECTORY / "state").glob("*.py")]
    assert sources
    assert re.findall("lightning|torchmetrics|hugging", "".join(sources), re.IGNORECASE) == []


def test_only_two_modules_import_torch_distributed():
    importers = {
        module
        for module in AST_BY_MODULE
        if any(name.startswith("torch.distributed") for name in get_imported_names(module))
    }
    assert importers == {"base.ranks", "distributed.collectives"}


@pytest.mark.parametrize(
    "metric", [cm.F1Score("binary"), cm.AUROC("binary"), cm.BrierScore("binary")]
)
def test_metric_adds_only_documented_public_attributes(metric):
    inherited_names = {*dir(torchmetrics.SumMetric()), *metric.settings}
    added_names = {name for name in dir(metric) if not name.startswith("_")} - inherited_names
    user_api = {"interval", "error_bound", "settings", "class_names"}
    subclass_api = {"track", "evaluate", "estimate", "formula", "statistic"}
    state_attributes = {"signature", "totals", "rows"}
    assert added_names - user_api - subclass_api == state_attributes


def test_collection_adds_only_documented_public_attributes():
    collection = cm.MetricCollection([cm.F1Score("binary")])
    inherited_names = {*dir(torchmetrics.MetricCollection([])), *collection.keys()}
    added_names = {name for name in dir(collection) if not name.startswith("_")} - inherited_names
    assert added_names == {"interval", "merge_state", "class_names"}


def test_every_subpackage_has_test_directory():
    layers = {get_layer(module) for module in AST_BY_MODULE if "." in module}
    assert [name for name in layers if not any(Path(__file__).parent.glob(f"{name}/test_*"))] == []


@pytest.mark.parametrize("name", [name for name in cm.__all__ if name[0].isupper()])
def test_mro_contains_at_most_four_package_classes(name):
    package_classes = [
        cls for cls in getattr(cm, name).__mro__ if cls.__module__.startswith(cm.__name__)
    ]
    assert len(package_classes) <= 4, package_classes


def find_private_names(tree):
    """Yield the private names that `tree` reads, sets, overrides, imports or has as a string."""
    for node in ast.walk(tree):
        names = [getattr(node, field, None) for field in ("attr", "name", "value")]
        if isinstance(node, ast.ImportFrom):
            names += node.module.split(".")
        yield from (
            name for name in names if isinstance(name, str) and re.fullmatch("_[A-Za-z]\\w*", name)
        )


def test_third_party_private_names_are_confined_to_compat():
    torch_attribute_names = {
        *dir(torch.nn.Module()),
        # The private modules and functions of `torch` itself.
        "_compile",
        "_disable_dynamo",
        "_C",
        "_dynamo",
    }
    torchmetrics_names = {*dir(torchmetrics.SumMetric()), *dir(torchmetrics.MetricCollection([]))}
    # torchmetrics overrides these two methods, so they count as torchmetrics names.
    torch_names = torch_attribute_names - {"_apply", "_load_from_state_dict"}
    # Maps each third-party private name to the prefix of the modules that may use it.
    # `dir` misses `_from_collection`, which torchmetrics sets only on nested collections' members.
    allowed_prefixes = dict.fromkeys(
        torchmetrics_names | {"_from_collection"}, "compat.torchmetrics."
    )
    allowed_prefixes |= dict.fromkeys(torch_names, "compat.torch.")
    # The names that this package binds: functions, classes, variables, attributes and parameters.
    package_defined_names = {
        name
        for tree in AST_BY_MODULE.values()
        for node in ast.walk(tree)
        for name in [getattr(node, field, None) for field in ("name", "id", "attr", "arg")]
        if not isinstance(getattr(node, "ctx", None), ast.Load)
    }
    package_defined_names.add("_fields")  # Public on named tuples.
    violations = set()
    for module, tree in AST_BY_MODULE.items():
        # Layers before `compat` never access a metric. There, a name that this package defines
        # is its own, even if torch or torchmetrics has an attribute of the same name.
        may_use_metrics = get_layer(module) in LAYER_ORDER[LAYER_ORDER.index("compat") :]
        for name in find_private_names(tree):
            allowed_prefix = (
                allowed_prefixes.get(name)
                if may_use_metrics or name not in package_defined_names
                else None
            )
            # In the layers `lightning` and `compat`, a private name that neither torch,
            # torchmetrics nor this package defines is assumed to be Lightning's.
            if (
                allowed_prefix is None
                and name not in package_defined_names
                and get_layer(module) in ("lightning", "compat")
            ):
                allowed_prefix = "compat."
            if allowed_prefix is not None and not f"{module}.".startswith(allowed_prefix):
                violations.add((module, name))
    assert violations == set()
