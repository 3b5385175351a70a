"""The type stubs and the named tuples say what the extensions take."""

import ast
import re
import types
import typing
from pathlib import Path

import pytest

import ep_layers
from ep_layers.kernels import launch_args

PACKAGE = Path(ep_layers.__file__).parent


def _built(name):
    return pytest.importorskip(f"ep_layers.{name}", reason="it is not built", exc_type=ImportError)


def test_the_named_tuples_have_the_fields_that_the_bindings_unpack():
    source = "".join(path.read_text() for path in PACKAGE.glob("csrc/**/bindings.cpp"))
    found = re.findall(r"const (\w+)Fields& fields[^{]*{\s*const auto&? \[(.*?)\]", source, re.S)
    unpacked = {name: tuple(re.findall(r"\w+", fields)) for name, fields in found}
    assert unpacked == {
        name.removeprefix("Launch").removesuffix("Args"): value._fields
        for name, value in vars(launch_args).items()
        if hasattr(value, "_fields")
    }


def _outline(annotation):
    """A type, as the list of its tuples' brackets and its plain types' names."""
    if hasattr(annotation, "_fields"):
        hints = typing.get_type_hints(annotation, localns=vars(_built("_C"))).values()
        return ["tuple", *(word for hint in hints for word in _outline(hint)), "]"]
    if typing.get_origin(annotation) is list:
        return ["sequence", *_outline(annotation.__args__[0]), "]"]
    if typing.get_origin(annotation) is tuple:
        return ["tuple", *(word for hint in annotation.__args__ for word in _outline(hint)), "]"]
    if isinstance(annotation, types.UnionType):
        return [word for member in annotation.__args__ for word in _outline(member)]
    return [{"NoneType": "None", "bytes": "str"}.get(annotation.__name__, annotation.__name__)]


def _bound_outline(function):
    """The same for a bound function's arguments, from the signature that pybind11 writes."""
    arguments = function.__doc__.partition("(")[2].partition(") ->")[0]
    arguments = re.sub(r"self: [\w.]+|arg\d+:|(\w+\.)+|\| typing.SupportsIndex", "", arguments)
    words = re.findall(r"\w+|]", arguments)
    return [word.removeprefix("Supports").lower() for word in words if word != "SupportsIndex"]


@pytest.mark.parametrize(
    ("name", "itself"), [("_C", "Extension"), ("_nvshmem", "NvshmemExtension")]
)
def test_a_stub_has_the_names_and_argument_types_of_its_extension(name, itself):
    module, stub = _built(name), ast.parse((PACKAGE / f"{name}.pyi").read_text())
    for node in (node for node in stub.body if isinstance(node, ast.ClassDef)):
        if node.name == "OutOfMemory":
            continue
        built = module if node.name == itself else getattr(module, node.name)
        lines = (ast.unparse(member) for member in node.body if not isinstance(member, ast.Expr))
        declared = {re.match(r"(?:def )?(\w+)", line)[1] for line in lines} - {"__init__"}
        members = getattr(built, "__members__", vars(built))
        assert declared == {member for member in members if not member.startswith("_")}
        for method in (member for member in node.body if isinstance(member, ast.FunctionDef)):
            scope = vars(module) | {"args": launch_args}
            hints = (eval(ast.unparse(a.annotation), scope) for a in method.args.posonlyargs[1:])
            outline = [word.lower() for hint in hints for word in _outline(hint)]
            assert outline == _bound_outline(getattr(built, method.name)), method.name
