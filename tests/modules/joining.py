"""Makes the experts make the transfers themselves, which on the CPU they otherwise do not."""

import contextlib
from unittest import mock

import pytest
import torch

from ep_layers.modules.experts import fused
from ep_layers.modules.experts.base import GroupedExperts
from ep_layers.transport.base import Transport


@contextlib.contextmanager
def joined(env):
    """Gives a mock that has seen each call which took that way."""
    with contextlib.ExitStack() as stack:
        if env.device.type == "cpu":
            stack.enter_context(mock.patch.object(Transport, "can_join", True))
            stack.enter_context(mock.patch.object(GroupedExperts, "can_join", lambda *_: True))
        elif torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("only Hopper's GEMMs follow the transfers")
        run = fused._run_between_transfers
        yield stack.enter_context(mock.patch.object(fused, run.__name__, side_effect=run))
