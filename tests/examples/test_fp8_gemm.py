"""examples/fp8_gemm.py: on a GPU with the real product, and on the CPU with its rules."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.backends import on, on_ranks, skip_unless_gpu_has
from tests.programs import import_example
from tests.reference import Case, World, quantize
from tests.trip import Trip

pytestmark = on("cpu peer")


def spread(scales, *repeats):
    for dim, count in enumerate(repeats):
        scales = scales.repeat_interleave(count, dim)
    return scales.double()


def emulated(a, b, scale_a, scale_recipe_a, scale_b, scale_recipe_b, output_dtype):
    """The layouts that PyTorch and cuBLAS demand of this product, and its result."""
    (m, k), n = a.shape, b.shape[1]
    blocks, padded = k // 128, -(-k // 512) * 4
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert scale_recipe_a == F.ScalingType.BlockWise1x128
    assert scale_recipe_b == F.ScalingType.BlockWise128x128
    assert m > 0 and m % 4 == k % 16 == n % 16 == 0
    assert (a.stride(), b.stride()) == ((k, 1), (1, k))
    assert (scale_a.shape, scale_a.stride()) == ((m, blocks), (1, m))
    assert (scale_b.shape, scale_b.stride()) == ((padded, n // 128), (1, padded))
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (a, b, scale_a, scale_b))
    left, right = a.double() * spread(scale_a, 1, 128), b.double() * spread(scale_b, 128, 128)[:k]
    return (left @ right).to(output_dtype)


def product(env):
    return mock.patch.object(
        F, "scaled_mm", wraps=emulated if env.backend == "cpu" else F.scaled_mm
    )


@pytest.fixture(autouse=True)
def block_scaled_product(ranks):
    if ranks.backend != "cpu":
        skip_unless_gpu_has("block-scaled FP8 GEMM")


@on_ranks(2)
def test_the_example_is_as_close_to_float32_as_fp8_allows(env):
    example, job = import_example("fp8_gemm"), import_example("job")
    with product(env) as calls, contextlib.redirect_stdout(io.StringIO()) as out:
        error = example.run(job.Job(env.device, env.group))
    # Each factor keeps 4 bits, which leaves an error of about 2^-4 / sqrt(6).
    assert 0.02 < error < 0.05 and calls.call_count == 4
    assert env.rank or f"transport: {env.transport}\n" in out.getvalue()


def uneven_matrices(world):
    """Tiles of very different sizes, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    shape = (world.num_experts, 256, world.case.hidden)
    sizes = 2 ** torch.randint(5, (shape[0], 2, shape[2] // 128), generator=generator)
    return (torch.randn(shape, generator=generator) * spread(sizes, 1, 128, 128)).float()


def one_mixture(env, case):
    example = import_example("fp8_gemm")
    trip = Trip(env, case, backward=False)
    matrices = uneven_matrices(World(case, env.num_ranks)).chunk(env.num_ranks)[env.rank]
    codes, scales = example.quantize_matrices(matrices.to(env.device))
    with product(env):
        y = example.mixture(trip.dispatcher, *trip.dispatch_args(), codes, scales)
    return y, codes.cpu().double() * spread(scales.cpu(), 1, 128, 128)[..., : case.hidden]


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden": 512, "tokens": (70, 33), "routing": "holes"},
        {"hidden": 384, "routing": "five_and_eleven", "mode": "low_latency"},
    ],
    ids=["normal", "low_latency"],
)
def test_the_product_uses_the_rows_and_scales_as_they_are_meant(ranks, changes):
    case = Case(quantization="fp8_block128", dequantize=False, alignment=16, **changes)
    world = World(case, 2)
    ys, matrices = zip(*ranks.run(one_mixture, 2, case), strict=True)
    matrices, original = torch.cat(matrices), uneven_matrices(world)
    assert (matrices - original).norm() < 0.04 * original.norm()
    for rank, y in enumerate(ys):
        inputs = world.inputs(rank)
        codes, scales, _ = quantize(inputs["x"], case.quantization)
        chosen = inputs["ids"][:, :, None] == torch.arange(world.num_experts)
        gates = torch.where(chosen, inputs["topk_weights"][:, :, None], 0).sum(dim=1).double()
        outputs = codes.double() * spread(scales, 1, 128) @ matrices.mT
        expected = torch.einsum("te,eto->to", gates, outputs)
        bounds = 0.01 * torch.einsum("te,et->t", gates.abs(), outputs.norm(dim=2))
        errors = (y - expected).norm(dim=1)
        assert (errors <= bounds).all(), (rank, errors / bounds)
