"""Each FP8 kernel against float64 on the very operands that it was given."""

import pytest
import torch

from ep_layers.kernels.experts.fp8 import (
    BLOCK,
    Fp8Matrices,
    cast_matrices,
    cast_tokens,
    cast_transposed,
)
from ep_layers.transport.fp8 import FP8_DTYPE
from tests.backends import skip_unless_gpu_has
from tests.kernels.fp8_pass import (
    ROUNDED,
    SPARE,
    Pass,
    assert_close,
    cast_rows,
    differing,
    scattered,
    varied,
    widened,
)
from tests.modules.experts.problems import ACTIVATIONS

pytestmark = pytest.mark.gpu

RAGGED = [0, 300, 1, 0, 470, 17, 128, 64]


@pytest.fixture(autouse=True)
def _on_hopper():
    skip_unless_gpu_has("block-scaled FP8 GEMM")
    torch.manual_seed(0)


@pytest.mark.parametrize("in_parts", [False, True])
def test_the_cast_of_matrices_has_the_bits_of_its_definition(in_parts):
    matrices = varied(3, 256, 384, rows_apart=BLOCK).bfloat16()
    matrices[1, :BLOCK, :BLOCK] = 0
    matrices[1, 200, 200] = torch.finfo(torch.bfloat16).max
    blocks = matrices.float().view(3, 2, BLOCK, 3, BLOCK)
    largest = blocks.abs().amax((2, 4), keepdim=True)
    scales = (largest / torch.full_like(largest, 448)).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks * (1 / scales)).to(FP8_DTYPE).view(torch.uint8).view_as(matrices)

    source = scattered(matrices) if in_parts else matrices
    (plain, transposed), (alone, absent) = cast_matrices(source, True), cast_matrices(source, False)
    assert absent is None
    turned = [Fp8Matrices(v.mT, s.mT) for v, s in (transposed, cast_transposed(source))]
    for have in plain, alone, *turned:
        assert torch.equal(have.scales, scales.view(3, 2, 3))
        assert torch.equal(have.values.view(torch.uint8), values)
    matrices[2, 5, 300] = torch.nan
    assert cast_matrices(matrices, False)[0].scales.isnan().nonzero().tolist() == [[2, 0, 2]]


@pytest.mark.parametrize("count", [0, 1, 333])
def test_the_cast_of_tokens_has_the_bits_of_its_definition(count):
    tokens = varied(333, 384).bfloat16()
    tokens[1, :BLOCK], tokens[2, 200], tokens[3] = 0, torch.finfo(torch.bfloat16).max, 1e-39
    tokens[4, :BLOCK], tokens[4, BLOCK:] = 448, 450
    have, want = cast_tokens(tokens[:count]), cast_rows(tokens[:count])
    assert torch.equal(have.scales, want.scales)
    assert torch.equal(have.values.view(torch.uint8), want.values.view(torch.uint8))
    tokens[5, 300] = torch.nan
    assert cast_tokens(tokens).scales.isnan().nonzero().tolist() == [[5, 2]]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("hidden", "width"), [(128, 128), (640, 384), (1280, 512)])
def test_every_gemm(hidden, width, activation):
    problem = Pass(RAGGED, hidden, width, activation)
    problem.check(problem.run())


def test_many_experts_and_long_segments():
    problem = Pass([*torch.randint(40, (70,)).tolist(), 5000], 768, 256)
    problem.check(problem.run())


def test_the_bits_depend_on_neither_the_schedule_nor_the_addresses():
    problem = Pass(RAGGED, 640, 384)
    want = problem.run()
    for options in {"clusters": False}, {"max_sms": 1}, {"max_sms": 4}, {"place": scattered}:
        assert differing(problem.run(**options), want) == [], options


@pytest.mark.parametrize(
    ("counts", "hidden", "width"),
    [(RAGGED, 128, 128), (RAGGED, 640, 384), ([0, 5000, *range(70), 0], 1280, 256)],
    ids=["one step", "ragged", "long"],
)
def test_gathered_rows_give_the_same_bits(counts, hidden, width):
    problem = Pass(counts, hidden, width)
    want = problem.run()
    for options in {}, {"clusters": False}, {"max_sms": 1}, {"max_sms": 4}:
        assert differing(problem.run(gathers=True, **options), want) == [], options


def test_decoding_takes_scales_that_are_no_powers_of_two():
    problem = Pass([3, 0, 16, 1, 0, 7], 1024, 384, encoding=0)
    have = problem.run(clusters=False)
    problem.check_forward(have)
    hidden, pre = problem.gemms.up(problem.rows, problem.up, problem.weights, keep_pre=False)
    assert pre is None and torch.equal(widened(hidden)[problem.used], have["hidden"])


def test_factors_that_are_not_wanted_are_not_written():
    problem = Pass(RAGGED, 256, 128)
    have = problem.run()
    pre = torch.cat([have["pre"], have["pre"][:SPARE]])
    grad_pre, _, *factors = problem.gemms.down_backward(
        problem.grad, problem.down_t, pre, problem.weights, for_down=False, for_up=False
    )
    assert factors == [None, None]
    assert torch.equal(widened(grad_pre)[problem.used], have["grad_pre"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("gathers", [False, True])
def test_weight_gradients_are_added_to_buffers_and_written_to_slots(dtype, gathers):
    problem = Pass(RAGGED, 640, 384)
    problem.run(gathers=gathers)
    tolerance = 2 * ROUNDED if dtype == torch.bfloat16 else ROUNDED / 4
    for name, want in problem.exact_weight_grads().items():
        pair, before = problem.pairs()[name], (want.std() * torch.randn_like(want)).to(dtype)
        buffers = problem.gemms.weight_grad(*pair, scattered(before), accumulates=True)
        assert_close(name, buffers.joined(), before + want, tolerance)
        slots = problem.gemms.weight_grad(*pair, before[2:].clone(), False, first_segment=2)
        want[3] = before[3]  # a slot with no rows
        assert_close(name, slots, want[2:], tolerance)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize(("row", "gathers"), [(290, False), (299, True)])  # 299 ends its segment
def test_one_bad_row_changes_no_other(value, row, gathers):
    problem, expert = Pass(RAGGED, 384, 256), 1
    before = problem.run()
    for operand in problem.rows, problem.grad:
        bad = widened(operand)[row : row + 1].float()
        bad[0, 130] = value
        operand.values[row], operand.scales[row] = (part[0] for part in cast_rows(bad))
    after = problem.run(gathers=gathers)
    for name in before:
        place = expert if name in problem.pairs() else row
        assert not after[name][place].abs().max() < 1e20, f"{name} hides the bad value"
        after[name][place] = before[name][place]
    assert differing(after, before) == []
