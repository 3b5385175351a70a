"""Every layer and ExpertModule in this process, for code that is given only their tensors.

A mark on the tensor itself would be lost by deepcopy, to_empty and load_state_dict(assign=True).
"""

import abc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from ep_layers.modules.layer import EPMoELayer
    from ep_layers.modules.layer_checks import LayerInputs
    from ep_layers.modules.router.aux_losses import AuxLosses
    from ep_layers.modules.router.load_stats import LoadStats
    from ep_layers.modules.sharding import ExpertModule
    from ep_layers.transport.caller import CallSite

    # Methods of the layer. They are unbound, so that the handle does not keep it alive.
    EagerCall = Callable[[EPMoELayer, LayerInputs], Tensor]
    SiteOf = Callable[[EPMoELayer], CallSite]


class Gathered(NamedTuple):
    """Where FSDP2 puts a layer's weights for a call. In between they may be on the host."""

    device_type: str
    dtype: torch.dtype | None  # None: the dtype that the optimizer sees


@dataclass(slots=True)
class LayerState:
    """What a layer keeps besides its parameters, for the training helpers to read and set."""

    aux_losses: "AuxLosses"
    load_stats: "LoadStats"
    gathered: Gathered | None = None


class ParameterHook(abc.ABC):
    """A forward pre-hook that only attends to its module's own parameters.

    A compiled layer calls it from inside its operator, so it is no graph break.
    """

    @abc.abstractmethod
    def __call__(self, module: nn.Module, args: object) -> None: ...


class CompileHandle:
    """Leads from a compiled graph back to a layer's eager code. A copy of the layer makes its own.

    The graph takes `tensor` as an input, so that one graph serves many layers.
    """

    def __init__(self, layer: "EPMoELayer", run: "EagerCall", site: "SiteOf") -> None:
        self.tensor = torch.tensor([id(self)], device="cpu")
        self.layer, self.run, self.site = weakref.ref(layer), run, site
        compile_handles[id(self)] = self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def mark_stand_in(leaf: Tensor) -> None:
    """It takes a parameter's place inside a compiled layer, and the parameter gets its gradient."""
    vars(leaf)["is_stand_in"] = True


def is_stand_in(tensor: Tensor) -> bool:
    return "is_stand_in" in vars(tensor)


live_layers: "weakref.WeakKeyDictionary[nn.Module, LayerState]" = weakref.WeakKeyDictionary()
live_experts: "weakref.WeakSet[ExpertModule]" = weakref.WeakSet()
compile_handles: weakref.WeakValueDictionary[int, CompileHandle] = weakref.WeakValueDictionary()
