"""Other ranks' experts, which one call runs in n slots, as further segments after its own."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from ep_layers.modules.experts.matrices import Matrices

# For one field: the tensors that hold this rank's gradient, in the experts' order, and the slots'
# gradient [n, ...] in the same dtype. A slot with no rows may be unwritten, but if no segment has
# rows, as after a failed dispatch, all are zero.
GradPair = tuple[Sequence[Tensor], Tensor]


class Loan(Protocol):
    """Its methods may be transfers, since every rank calls them in the same order.

    That is so on the fused and the eager path, with no rows, with frozen experts, and after a rank
    has found no memory for its rows' gradients.
    """

    def borrow(self, own: Matrices) -> Matrices:
        """The slots [n, ...] for each field that `own` has. Each pass calls this first."""

    def repay(self, grads: Sequence[GradPair]) -> Callable[[], None]:
        """Start to add the borrowers' gradients in place, and return a hook that waits for that.

        Backward calls this twice, after it has started any transfer of the rows' gradients: for
        all fields but `down`, and then for that. A field that has no gradient is left out.
        """
