"""The flags by which one pass's transfers and GEMMs run beside each other.

csrc/experts/joins.cuh has the protocol. A side sets its field here once it has launched the kernel
that writes the flags, so the other never waits for flags that nothing will write.
"""

import torch
from torch import Tensor

_LINE_WORDS = 32  # each part has a line of the cache
LANDED, FINISHED, COUNTER, LAST_COUNTER = range(4)


class Join:
    """Make it before the pass's dispatch: a kernel between two joined ones makes them run in turn.

    Args:
        transfer_sms: The SMs that a combine takes.
        planning_sms: Those that a dispatch may take for its phases that cross no link.
        max_delay_ns: For tests, the longest of the kernels' random delays.
    """

    def __init__(
        self, device: torch.device, transfer_sms: int, planning_sms: int = 0, max_delay_ns: int = 0
    ) -> None:
        self._words = torch.zeros(4 * _LINE_WORDS, dtype=torch.int32, device=device)
        self.transfer_sms, self.planning_sms = transfer_sms, planning_sms
        self.max_delay_ns = max_delay_ns
        self.landed = 0  # the address of flags that a dispatch sets
        self.finished = 0  # the address of counts that a GEMM keeps
        self.gemm_sms = 0  # that GEMM's, which are idle once it has ended
        self.held: list[Tensor] = []  # the dispatch reads these, so no GEMM may get their memory

    def address(self, part: int) -> int:
        return self._words.data_ptr() + 4 * _LINE_WORDS * part

    def counter(self) -> Tensor:
        """From which GEMMs draw their tiles. One that a combine follows takes LAST_COUNTER."""
        return self._words[COUNTER * _LINE_WORDS :]
