"""The options. The Dispatcher's come from its signature, so new ones get flags by themselves."""

import inspect
import typing
from typing import Any

from ep_layers.dispatcher import Dispatcher

SWITCH = "moe_ep_layers"
EXPERT_OPTIONS = {
    "fused_experts": bool,
    "redundant_experts": int,
    "expert_sms": int,
    "expert_precision": str,
}
_ASK_FOR_FUSED = ("fused_experts", "redundant_experts", "expert_precision")


def option_types() -> dict[str, Any]:
    """The type of each option, with None taken out of unions."""
    types: dict[str, Any] = dict(EXPERT_OPTIONS)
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


def fused_flag(options: dict[str, Any]) -> str | None:
    """The flag that asks for our experts, if one does. Megatron's own cannot run lent experts."""
    asking = (name for name in _ASK_FOR_FUSED if options.get(name))
    return next((flag_name(field_name(name)) for name in asking), None)


def is_on(source: object) -> bool:
    """Whether parsed arguments or a config ask for ep_layers."""
    return bool(getattr(source, SWITCH, False) or fused_flag(read_options(source)))
