"""Megatron-Core's MoE layers with ep_layers as their token dispatcher, or as their experts too.

There are three ways in: `enable` for a built model, `add_arguments` for a script's flags and
`EPLayersConfig` for a config made in code. `python -m ep_layers.integrations.megatron SCRIPT`
gives the flags to a script that cannot be changed.

Megatron is imported on first use, so that a script's own checkout of it is the one found.
"""

from ep_layers.integrations.megatron.flags import EPLayersConfig, add_arguments
from ep_layers.integrations.megatron.swap import enable

__all__ = ["EPLayersConfig", "add_arguments", "enable"]
