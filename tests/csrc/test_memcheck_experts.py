"""The fused experts at tiny sizes whose tiles are all partial, for `make memcheck`."""

import pytest
import torch

import ep_layers as ep
from tests.backends import skip_unless_gpu_has
from tests.kernels.fp8_pass import Pass
from tests.modules.experts.foreign import Foreign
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


@pytest.mark.parametrize("options", [{"gathers": True}, {"slots": 2}], ids=["gathered", "loan"])
def test_tables_adapters_and_float32_gradients(options):
    skip_unless_gpu_has("fused experts")
    problem = Foreign([0, 300, 1, 0, 470], 264, 72, buffers=torch.float32, ranks=(8, 72), **options)
    problem.check("hopper" if torch.cuda.get_device_capability()[0] == 9 else "portable")


@pytest.mark.parametrize("activation", ["swiglu", "squared_relu"])
def test_every_gemm_in_fp8(activation):
    skip_unless_gpu_has("block-scaled FP8 GEMM")
    problem = Pass([0, 300, 1, 0, 470], 384, 128, activation, spare=0)
    for clusters in False, True:
        for gathers in False, True:
            problem.check(problem.run(clusters, gathers=gathers))
    sizes = {"hidden_size": 128, "moe_ffn_hidden_size": 128, "num_experts": 2, "top_k": 2}
    where = {"device": "cuda", "dtype": torch.bfloat16}
    layer = ep.EPMoELayer(**sizes | where, expert_precision="fp8_block128", activation=activation)
    with ep.reuse_weight_casts(layer):  # for the cast of tokens, and the weights' sample
        for _ in range(2):
            layer(torch.randn(3, 128, **where)).sum().backward()
