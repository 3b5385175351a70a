"""The experts' matrices on their way through the chunks of one call.

Each chunk's autograd node returns the matrices that it was given, and the next chunk uses those.
So in backward a node receives the later chunks' gradient, adds its own in place and hands the sum
back. The parameters get one gradient, and nothing lives outside the graph.
"""

import torch
from torch import Tensor

from ep_layers.modules.experts.matrices import Matrices
from ep_layers.modules.experts.weight_casts import CallCasts


class ChunkWeights:
    """Empty until the first chunk's experts run, whose hooks may have to gather the parameters."""

    def __init__(self, num_chunks: int) -> None:
        self.matrices: Matrices | None = None
        self.casts: CallCasts | None = None
        self.num_chunks = self._chunks_left = num_chunks

    def begin_chunk(self) -> tuple[str, ...]:
        """The names of the matrices that this chunk must pass on."""
        self._chunks_left -= 1
        if not self._chunks_left or not torch.is_grad_enabled():
            return ()
        fields = {name: getattr(self.matrices, name) for name in ("up", "down")}
        return tuple(
            name for name, t in fields.items() if isinstance(t, Tensor) and t.requires_grad
        )
