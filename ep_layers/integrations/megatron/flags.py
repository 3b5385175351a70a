"""The --moe-ep-layers flags, and the config fields of the same names."""

import argparse
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from ep_layers.choices import MODES, PRECISIONS, QUANTIZATIONS, TRANSPORTS
from ep_layers.integrations.megatron import swap
from ep_layers.integrations.megatron.options import (
    EXPERT_OPTIONS,
    SWITCH,
    field_name,
    flag_name,
    option_types,
)

CHOICES = {"mode": MODES, "transport": TRANSPORTS, "quantization": QUANTIZATIONS}


def _truth(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {word!r}")
    return word.lower() == "true"


def _conversion(name: str, kind: Any) -> dict[str, Any]:
    if name in CHOICES:
        return {"choices": CHOICES[name]}
    if kind is bool:
        return {"type": _truth, "metavar": "{true,false}"}
    return {"type": kind, "metavar": kind.__name__.upper()}


class _Followed(argparse.Action):
    """Works even when the flag was copied to another parser through `parents`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, True if self.nargs == 0 else values)
        swap.follow_flags("parser", namespace)


def define(parser: argparse.ArgumentParser, follow: bool = False) -> None:
    """Adds the flags. Unless layers are to `follow` them, they only store their values."""
    group = parser.add_argument_group("ep_layers")
    switch: dict[str, Any] = {"action": "store_true"}
    if follow:
        switch = {"action": _Followed, "nargs": 0}
    group.add_argument(
        flag_name(SWITCH),
        default=False,
        help="Move the tokens of every MoE layer with ep_layers.",
        **switch,
    )
    group.add_argument(
        flag_name(field_name("fused_experts")),
        default=None,
        help="Also run the experts with ep_layers, on Megatron's own parameters.",
        **switch,
    )
    group.add_argument(
        flag_name(field_name("redundant_experts")),
        action=_Followed if follow else "store",
        help="Give each rank this many slots for other ranks' busy experts. It implies the above.",
        **_conversion("redundant_experts", int),
    )
    group.add_argument(
        flag_name(field_name("expert_precision")),
        action=_Followed if follow else "store",
        choices=PRECISIONS,
        help="Run the experts' GEMMs in FP8. It implies fused experts.",
    )
    group.add_argument(
        flag_name(field_name("expert_sms")),
        help="The most SMs that the fused experts occupy.",
        **_conversion("expert_sms", int),
    )
    for name, kind in option_types().items():
        if name not in EXPERT_OPTIONS:
            group.add_argument(
                flag_name(field_name(name)),
                help=f"The `{name}` option of ep_layers.Dispatcher.",
                **_conversion(name, kind),
            )


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--moe-ep-layers` and one `--moe-ep-layers-*` flag for each option of `enable`.

    Once the parser has seen `--moe-ep-layers`, or a flag that asks for fused, redundant or FP8
    experts, every MoE layer that is built uses ep_layers.

    Args:
        parser: The script's parser. If it has the flags already, it is left as it is.

    Returns:
        The same parser, so that this function serves as Megatron's `extra_args_provider`.
    """
    if parser.get_default(SWITCH) is not None:
        return parser
    define(parser, follow=True)
    parse = parser.parse_known_args

    # An action sees neither a default of True nor a later command line without the flag.
    @functools.wraps(parse)
    def parse_and_follow(*args: Any, **kwargs: Any) -> Any:
        namespace, rest = parse(*args, **kwargs)
        swap.follow_flags("parser", namespace)
        return namespace, rest

    parser.parse_known_args = parse_and_follow  # type: ignore[method-assign]
    return parser


if TYPE_CHECKING:
    _Fields = object
else:
    _Fields = dataclasses.make_dataclass(
        "_Fields",
        [
            (SWITCH, bool, False),
            *((field_name(name), kind | None, None) for name, kind in option_types().items()),
        ],
        kw_only=True,
    )


class EPLayersConfig(_Fields):
    """The flags as dataclass fields, to mix into any of Megatron's transformer configs.

    MoE layers built from a config with `moe_ep_layers=True` use ep_layers. Each option of `enable`
    is a field `moe_ep_layers_<option>`, where None keeps its default. Asking for fused, redundant
    or FP8 experts turns ep_layers on too.

    ```
    @dataclasses.dataclass
    class Config(EPLayersConfig, TransformerConfig): ...
    ```
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        swap.watch_construction()
