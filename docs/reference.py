"""Build the API reference with pdoc: `python -m docs.reference` writes it to build/reference.

An entry is pdoc's record of one class, function or attribute. A metric's arguments are documented
in several base classes, so its entry is rewritten to list them all. An entry shows the public
members that this package documents, not those of torch or torchmetrics.
"""

import inspect
import re
import warnings
from pathlib import Path
from typing import TypeAliasType

from pdoc import doc, render

import torch_clfmetrics as cm
from torch_clfmetrics.functional.factory import get_constructor_parameters, to_snake_case
from torch_clfmetrics.metrics.base import Values
from torch_clfmetrics.metrics.count_family import CountMetric
from torch_clfmetrics.metrics.loss_family import MeanLoss
from torch_clfmetrics.metrics.ranking_family import RankedClasses

MODULES = [
    "torch_clfmetrics",
    "torch_clfmetrics.functional",
    "torch_clfmetrics.lightning",
    "torch_clfmetrics.huggingface",
]
# A docstring that mentions one of these classes inherits that class's argument descriptions.
ARGUMENT_SOURCES = (CountMetric, MeanLoss, RankedClasses)
# Captures the indented lines after `Args:`.
ARGS_SECTION_PATTERN = re.compile(r"^Args:\n((?: .*\n?)+)", re.MULTILINE)
# Captures one argument's name, and its description with any continuation lines.
ARGUMENT_PATTERN = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)
# The keys are the names in `torch_clfmetrics.functional`. `[1:]` excludes the base class itself.
METRIC_CLASS_BY_FUNCTION_NAME = {
    to_snake_case(cls.__name__): cls
    for cls in vars(cm).values()
    if isinstance(cls, type) and cm.ClassificationMetric in cls.__mro__[1:]
}


def collect_argument_descriptions(cls: type) -> dict[str, str]:
    """Return the description of each argument, from the first class in the MRO that has one."""
    descriptions: dict[str, str] = {}
    for base in cls.__mro__[: cls.__mro__.index(cm.ClassificationMetric) + 1]:
        mentioned_classes = [
            candidate
            for candidate in ARGUMENT_SOURCES
            if f"`{candidate.__name__}`" in (base.__doc__ or "")
        ]
        for source in base, *mentioned_classes:
            for section in ARGS_SECTION_PATTERN.findall(inspect.cleandoc(source.__doc__ or "")):
                descriptions = dict(ARGUMENT_PATTERN.findall(section)) | descriptions
    return descriptions


def document_all_arguments(docstring: str, cls: type) -> str:
    """Replace the `Args:` section of `docstring` with one for all arguments of `cls`.

    Raises:
        ValueError: If no docstring describes one of the arguments.
    """
    descriptions = collect_argument_descriptions(cls)
    names = [parameter.name for parameter in get_constructor_parameters(cls)]
    if undocumented_names := [name for name in names if name not in descriptions]:
        raise ValueError(
            f"Every argument of {cls.__name__} must be described under `Args:`, "
            f"but no docstring describes {undocumented_names}."
        )
    argument_lines = "".join(f"    {name}: {descriptions[name]}\n" for name in names)
    prose, doctest_prompt, examples = ARGS_SECTION_PATTERN.sub("", docstring).partition(">>> ")
    return f"{prose.strip()}\n\nArgs:\n{argument_lines}\n{doctest_prompt}{examples}"


def is_documented_member(cls: type, member: doc.Doc) -> bool:
    """Return whether `member` of `cls` is public, and this package defines it with a docstring.

    A member that is not a method is included only if `cls` is `ClassificationMetric` itself.
    """
    if member.name.startswith("_"):
        return False
    if isinstance(member, doc.Function):
        function = inspect.getattr_static(cls, member.name)
        is_in_package = inspect.isfunction(function) and function.__module__.startswith(cm.__name__)
        return is_in_package and bool(function.__doc__)
    is_in_package = member.taken_from[0].startswith(cm.__name__)
    return is_in_package and bool(member.docstring) and cls is cm.ClassificationMetric


def rewrite_class_entry(entry: doc.Class) -> None:
    """Restrict a class's entry to its constructor and user-facing members, in place."""
    cls, members = entry.obj, entry.members
    documented_members = [
        member for member in members.values() if is_documented_member(cls, member)
    ]
    entry.inherited_members, entry.bases = {}, []
    if cls in METRIC_CLASS_BY_FUNCTION_NAME.values():
        entry.docstring = document_all_arguments(entry.docstring, cls)
        entry.bases = [(cm.__name__, "ClassificationMetric", "ClassificationMetric")]
        # Omit the methods that are inherited unchanged: the base class's entry documents them.
        documented_members = [
            member
            for member in documented_members
            if getattr(cls, member.name) is not getattr(cm.ClassificationMetric, member.name, None)
        ]
    entry.own_members = [build_constructor_entry(entry), *documented_members]
    entry.members = {member.name: member for member in entry.own_members}


def build_constructor_entry(entry: doc.Class) -> doc.Function:
    """Return an `__init__` entry with only a signature, in which `**options` is expanded."""

    def constructor_stub() -> None: ...

    self_parameter, *parameters = inspect.signature(entry.obj.__init__).parameters.values()
    parameters = (
        get_constructor_parameters(entry.obj)
        if entry.obj in METRIC_CLASS_BY_FUNCTION_NAME.values()
        else parameters
    )
    constructor_stub.__signature__ = inspect.Signature([self_parameter, *parameters])
    location = entry.modulename, f"{entry.qualname}.__init__"
    return doc.Function(*location, constructor_stub, location)


def abbreviate_types(signature: inspect.Signature) -> inspect.Signature:
    """Replace the union type of batch arguments, which takes five lines, with an alias."""
    alias = TypeAliasType("Values", Values)
    aliases = {Values: alias, Values | None: alias | None}
    parameters = signature.parameters.values()
    return signature.replace(
        parameters=[
            parameter.replace(annotation=aliases.get(parameter.annotation, parameter.annotation))
            for parameter in parameters
        ]
    )


def rewrite_module_entries(module: doc.Module) -> None:
    """Rewrite every entry of `module` in place, and raise if a public one has no docstring."""
    for entry in module.own_members:
        if isinstance(entry, doc.Class):
            rewrite_class_entry(entry)
        elif entry.name in METRIC_CLASS_BY_FUNCTION_NAME:
            entry.docstring = document_all_arguments(
                entry.docstring, METRIC_CLASS_BY_FUNCTION_NAME[entry.name]
            )
        for member in entry, *getattr(entry, "own_members", []):
            if not member.name.startswith("_") and not member.docstring:
                raise ValueError(f"{member.fullname} has no docstring.")
            if isinstance(member, doc.Function):
                member.signature, member.decorators = abbreviate_types(member.signature), []


def build_reference(output_directory: Path) -> None:
    """Write the reference's HTML pages to `output_directory`."""
    render.configure(docformat="google", search=False, show_source=False)
    with warnings.catch_warnings():
        # For an annotation that it cannot resolve, pdoc warns instead of raising.
        warnings.filterwarnings("error", module="pdoc")
        modules = {name: doc.Module.from_name(name) for name in MODULES}
        for module in modules.values():
            rewrite_module_entries(module)
        pages = {"index.html": render.html_index(modules)}
        for name, module in modules.items():
            pages[f"{name.replace('.', '/')}.html"] = render.html_module(module, modules)
    for relative_path, html in pages.items():
        path = output_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(html, encoding="utf-8")


if __name__ == "__main__":
    build_reference(Path("build/reference"))
    print("Open build/reference/index.html")
