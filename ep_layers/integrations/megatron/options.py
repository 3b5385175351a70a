"""The Dispatcher's options, read from its signature so that new ones get a flag by themselves."""

import inspect
import typing
from typing import Any

from ep_layers.dispatcher import Dispatcher

SWITCH = "moe_ep_layers"


def option_types() -> dict[str, Any]:
    """The type of each keyword option of Dispatcher, with None taken out of unions."""
    types = {}
    for name, parameter in inspect.signature(Dispatcher).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            members = typing.get_args(parameter.annotation)
            optional = type(None) in members
            types[name] = members[0] if optional else parameter.annotation
    return types


def field_name(option: str) -> str:
    """What an option is called in Megatron's arguments and configs."""
    return f"{SWITCH}_{option}"


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def read_options(source: object) -> dict[str, Any]:
    """The options that are set in parsed arguments or a config."""
    values = {name: getattr(source, field_name(name), None) for name in option_types()}
    return {name: value for name, value in values.items() if value is not None}
