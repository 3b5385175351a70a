"""Imports run one way, as docs/internals.md says, and take no other module's private name."""

import ast
import re
from pathlib import Path

import ep_layers

ROOT = Path(__file__).parents[1]
# Each part may import those after it.
ORDER = [
    "tools",
    "integrations",
    "training.fsdp",
    "modules.layer",  # which installs the training hooks
    "training",
    "modules",
    "dispatcher",
    "operators",
    "call_checks",
    "autograd",
    "plan_transfers",
    "backward",
    "transport",
    "kernels",
    "routing_trace",
    "validation",
    "choices",
    "plan",
    "errors",
    "_torch_internals",
]


def imports(folder):
    """(file, the parts of a name after `ep_layers`), for every import from the package."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    package, *parts = (prefix + alias.name).split(".")
                    if package == "ep_layers" and parts:
                        yield path.relative_to(ROOT / folder), parts


def place(parts):
    return ORDER.index(name if (name := ".".join(parts[:2])) in ORDER else parts[0])


def test_imports_run_one_way_and_take_no_private_name():
    found = list(imports("ep_layers"))
    assert found
    for path, parts in found:
        where = f"{path} imports {'.'.join(parts)}"
        assert not any(part.startswith("_") for part in parts[1:]), where
        if path.parts[0] != "__init__.py":
            assert place(parts) >= place(path.with_suffix("").parts), where


SOURCES = {path: ast.parse(path.read_text()) for path in sorted((ROOT / "ep_layers").rglob("*.py"))}
# Python's own, and those of transformers that its integration needs.
FOREIGN = {"_replace", "_make", "_fields", "_asdict", "_getframe", "_exit"}
FOREIGN |= {"_get_dtype_plan", "_adjust_missing_and_unexpected_keys", "_is_hf_initialized"}
FOREIGN |= {"_init_weights", "_from_config", "_finalize_model_loading", "_experts_implementation"}
FOREIGN |= {"_apply_gate", "_apply_post_expert_norm", "_is_expert_parallel"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_uses(tree):
    """Private names that the file does not define: others' attributes, and imports from torch."""
    defined, used = set(FOREIGN), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                used.append(node.attr)
            elif isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            used += filter(is_private, [*node.module.split("."), *(n.name for n in node.names)])
    return sorted(set(used) - defined)


def untyped_references(tree):
    """Arguments and fields that stand for one of our objects, and are annotated as Any."""
    ours = r"_?(\w+_)?(experts|dispatcher|connection|transport|plan|channel|router|options|stats)"
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            name = node.arg if isinstance(node, ast.arg) else ast.unparse(node.target)
            if re.fullmatch(rf"(self\.)?(_?layer|{ours})", name):
                yield from [name] * (ast.unparse(node.annotation) == "Any")


def test_no_file_reaches_into_another_or_into_pytorch():
    for path, tree in SOURCES.items():
        assert path.name == "_torch_internals.py" or not private_uses(tree), path


def test_our_objects_are_not_passed_as_any():
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):  # **options really are anything
            if isinstance(node, ast.arguments):
                node.kwarg = None
        if "megatron" not in path.parts and path.name != "_torch_internals.py":  # their objects
            assert not list(untyped_references(tree)), path


def test_those_checks_find_what_they_look_for():
    tree = ast.parse("from torch._a import b\ndef f(layer: Any, c: Any):\n    return c._d, self._e")
    assert (private_uses(tree), list(untyped_references(tree))) == (["_a", "_d"], ["layer"])


def test_the_examples_use_only_what_is_public():
    for path, parts in imports("examples"):
        assert parts[0] in [*ep_layers.__all__, "integrations"], f"{path} imports {parts[0]}"


def test_no_test_file_is_imported():
    paths = list((ROOT / "tests").rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                statement = ast.unparse(node)
                assert not re.search(r"\btest_", statement), f"{path} has `{statement}`"
