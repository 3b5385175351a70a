"""The experts' GEMMs on Transformer Engine's GroupedLinear, which follows its FP8 recipes."""

import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor, nn

from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.modules.experts.activations import activate
from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.modules.experts.eager import Redispatch
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.experts.loan import Loan
from ep_layers.modules.experts.routed import Routed
from ep_layers.plan import Dispatched
from ep_layers.transport.base import transport_plan

ALIGNMENT = 32  # of a segment: what MXFP8 needs, and twice what the other FP8 recipes need


def require_engine() -> None:
    if importlib.util.find_spec("transformer_engine") is None:
        raise InvalidInput(
            "experts='transformer_engine', but that is not installed; "
            "pip install 'transformer-engine[pytorch]'"
        )


def require_host_counts(dispatcher: Dispatcher) -> None:
    if dispatcher.max_recv_rows is not None or dispatcher.mode != "normal":
        raise InvalidInput(
            "experts='transformer_engine' needs counts on the host, which max_recv_rows and "
            "mode='low_latency' do not give; load the weights into a layer with the default experts"
        )


class EngineExperts(Experts):
    """The same parameters and checkpoints as Experts. The engine sees a view of each expert."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Not submodules: they hold no weights, only the recipe's scales, which differ by rank.
        self._linears: dict[tuple[str, torch.device], nn.Module] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_linears": {}}

    def can_gather(self, x: Tensor, num_rows: int) -> bool:
        return False

    def forward(
        self,
        got: Dispatched | Routed,
        redispatch: Redispatch | None = None,
        chunk_weights: ChunkWeights | None = None,
        loan: Loan | None = None,
    ) -> Tensor:
        """The rows [N, H] for combine, in the tokens' dtype and already weighted."""
        assert isinstance(got, Dispatched)
        assert redispatch is None and loan is None and got.tokens_per_expert_cpu is not None
        rows, weights = got.tokens, got.weights[:, None]
        self.usage.note_forward(rows)
        alignment = transport_plan(got.plan).request.options.expert_alignment
        self._require_usable(rows, alignment)
        sizes = [count + -count % alignment for count in got.tokens_per_expert_cpu.tolist()]
        matrices = self._matrices(rows.dtype, chunk_weights)
        assert isinstance(matrices.up, Tensor) and isinstance(matrices.down, Tensor)
        up = self._names[0], matrices.up, matrices.up_bias
        down = self._names[1], matrices.down, matrices.down_bias
        with torch.autocast(rows.device.type, enabled=False):
            hidden = activate(self.activation, self._gemm(*up, rows, sizes))
            if matrices.down_bias is not None:
                return (self._gemm(*down, hidden, sizes) * weights).to(rows.dtype)
            return self._gemm(*down, (hidden * weights).to(rows.dtype), sizes)

    def _require_usable(self, rows: Tensor, alignment: int) -> None:
        """What it checks is the same on every rank, so all raise together."""
        if not rows.is_cuda or rows.dtype == torch.float64:
            raise InvalidInput(
                f"Transformer Engine cannot take {rows.dtype} rows on {rows.device}; "
                "move the layer to a GPU, in bfloat16, float16 or float32"
            )
        recipes = importlib.import_module("transformer_engine.pytorch.quantization")
        if recipes.FP8GlobalStateManager.is_fp8_enabled():
            recipe = recipes.FP8GlobalStateManager.get_fp8_recipe()
            needed = recipes.get_align_size_for_quantization(recipe)
            hidden_size, width = self.down_proj.shape[1:]
            multiple = min(needed, ALIGNMENT)
            if alignment % needed or hidden_size % multiple or width % multiple:
                raise InvalidInput(
                    f"{type(recipe).__name__} needs an expert_alignment that is a multiple of "
                    f"{needed} and sizes that are multiples of {multiple}, but they are "
                    f"{alignment}, {hidden_size} and {width}"
                )

    def _gemm(
        self, name: str, weight: Tensor, bias: Tensor | None, rows: Tensor, sizes: list[int]
    ) -> Tensor:
        linear = self._linears.get((name, rows.device))
        if linear is None:
            engine = importlib.import_module("transformer_engine.pytorch")
            count, outputs, inputs = weight.shape
            linear = self._linears[name, rows.device] = engine.GroupedLinear(
                count,
                inputs,
                outputs,
                bias=bias is not None,
                params_dtype=rows.dtype,
                device="meta",
            )
        views = {f"weight{i}": view for i, view in enumerate(weight.unbind())}
        if bias is not None:
            views |= {f"bias{i}": view for i, view in enumerate(bias.unbind())}
        else:  # the engine's own placeholders are on the meta device
            views |= dict.fromkeys((f"bias{i}" for i in range(len(sizes))), rows.new_empty(0))
        linear.train(self.training)
        return torch.func.functional_call(linear, views, (rows, sizes), tie_weights=False)
