"""The interfaces of DeepEP V1 and V2, on our Dispatcher. See docs/guides/deepep.md."""

import sys

import torch

from ep_layers.errors import EPError
from ep_layers.integrations.deep_ep import buffer, elastic, utils
from ep_layers.integrations.deep_ep.buffer import Buffer
from ep_layers.integrations.deep_ep.elastic import ElasticBuffer, EPBuffer
from ep_layers.integrations.deep_ep.handle import EPHandle
from ep_layers.integrations.deep_ep.utils import Config, EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "install",
    "topk_idx_t",
]

topk_idx_t = torch.int64
# Where DeepEP's versions keep those names.
_MODULES = {
    "buffer": buffer,
    "buffers.legacy": buffer,
    "buffers.elastic": elastic,
    "buffers.ep": elastic,
    "utils": utils,
    "utils.event": utils,
}


def install() -> None:
    """Make `import deep_ep` give this package. Call it before anything imports that name.

    Raises:
        EPError: If another `deep_ep` has already been imported.
    """
    ours = sys.modules[__name__]
    if (other := sys.modules.get("deep_ep")) not in (None, ours):
        raise EPError(
            f"deep_ep has already been imported, from {getattr(other, '__file__', None)}; "
            "call install() before the first import of it"
        )
    sys.modules.update({f"deep_ep.{name}": each for name, each in _MODULES.items()}, deep_ep=ours)
