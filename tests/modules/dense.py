"""A default layer's whole weights, a rank's part of them, and how near a result must come."""

import torch

NAMES = ("router.weight", "experts.gate_up_proj", "experts.down_proj")
# The error allowed, as a share of the largest magnitude in the right answer.
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 2e-5, torch.float64: 1e-12}


def random_weights(hidden, width, experts, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)]
    return {
        name: torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        for name, shape in zip(NAMES, shapes, strict=True)
    }


def own_part(name, whole, rank, num_ranks):
    return whole.chunk(num_ranks)[rank] if "experts." in name else whole


def assert_near(have, want, dtype, what):
    __tracebackhide__ = True
    assert have is not None, f"{what} is None"
    assert have.shape == want.shape, what
    if want.numel():
        error = (have.detach().cpu().double() - want.detach()).abs()
        limit = TOLERANCE[dtype] * want.detach().abs().max()
        wrong = (~(error <= limit)).nonzero()
        assert not len(wrong), (
            f"{what}: {len(wrong)} of {list(want.shape)} wrong ({error.isnan().sum()} NaN), first "
            f"at {wrong[0].tolist()}; error {error.nan_to_num().max():.3g}, limit {limit:.3g}"
        )
