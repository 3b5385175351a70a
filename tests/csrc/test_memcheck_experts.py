"""The fused experts at tiny sizes whose tiles are all partial, for `make memcheck`."""

import pytest
import torch

from tests.backends import skip_unless_gpu_has
from tests.modules.experts.gathering import check_gather
from tests.modules.experts.problems import Problem, check_chunks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("activation", ["swiglu", "squared_relu"])
def test_every_gemm_and_path(activation):
    skip_unless_gpu_has("fused experts")
    check_chunks(Problem([0, 300, 1, 0, 470], 264, 72, activation, bias=True), fused=True)
    options = {"activation": activation, "linear_bias": True, "dtype": torch.bfloat16}
    for num_tokens in 3, 333:  # with and without clusters
        check_gather((264, 72, 2, 2), num_tokens, device="cuda", **options)
