"""What `expert_precision` may be, and what it asks of the experts."""

from ep_layers.choices import ACTIVATIONS, PRECISIONS
from ep_layers.errors import InvalidInput
from ep_layers.kernels.experts.fp8 import BLOCK
from ep_layers.modules.experts.activations import Activation
from ep_layers.transport.header import FP8, IN_AUTOGRAD, POWER_OF_TWO, STAYS_FP8
from ep_layers.validation import check_choice

# Of the tokens and the gradients. A weight gradient sums over rows with different scales, which
# takes no second rounding only if those are powers of two.
ENCODING = FP8 | POWER_OF_TWO | STAYS_FP8 | IN_AUTOGRAD


def check_precision(
    value: object, hidden_size: int, width: int, activation: Activation, bias: bool = False
) -> str | None:
    """The precision of experts of this kind. None is the rows' own dtype."""
    precision = check_choice("expert_precision", value, (None, *PRECISIONS))
    if precision is None:
        return None
    if hidden_size % BLOCK or width % BLOCK:
        raise refusal(
            f"the hidden size is {hidden_size} and the experts' width {width}, and both must be "
            f"multiples of {BLOCK}"
        )
    if activation not in ACTIVATIONS:
        raise refusal(f"the activation is none of {list(ACTIVATIONS)}")
    if bias:
        raise refusal("the experts have biases (linear_bias), which its GEMMs do not add")
    return precision


def refusal(reason: str) -> InvalidInput:
    return InvalidInput(f"expert_precision is {PRECISIONS[0]!r}, but {reason}; leave it unset")
