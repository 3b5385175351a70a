"""The kernels of redundant experts at tiny sizes, aligned and not, for `make memcheck`."""

import torch

from tests.backends import on_ranks
from tests.modules.lending.skewed import Skewed


@on_ranks(2, "peer")
def test_every_kernel_and_path(env):
    for dtype, hidden in (torch.bfloat16, 200), (torch.float16, 9), (torch.float32, 7):
        options = {"linear_bias": True, "num_sms": 2}
        trial = Skewed(env, options, dtype, tokens=(20, 5), hidden=hidden, width=hidden // 5 + 1)
        trial.run()
        trial.assert_relieved()
