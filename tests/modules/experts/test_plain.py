from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.modules.experts import grouped_gemm, kernel_choice
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.sharding import ExpertSharding
from tests.modules.experts.problems import ACTIVATIONS, Problem, check_redispatch

ON_CPU = {"dtype": torch.float64, "device": "cpu"}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("spare", [0, 3])
def test_outputs_and_gradients_match_the_reference(activation, bias, spare):
    problem = Problem([5, 0, 11, 0], 13, 7, activation, bias, spare, **ON_CPU)
    problem.weights = problem.weights.double()
    (errors,) = problem.errors(problem.run(fused=None))
    assert len(errors) == (7 if bias else 5)
    assert all(error < 1e-12 for error in errors.values()), errors


@pytest.mark.parametrize("counts", [[5, 0, 11, 0], [0, 1], [0, 0], [4]])
@pytest.mark.parametrize("bias", [False, True])
def test_few_rows_need_no_counts_on_the_host(counts, bias):
    problem = Problem(counts, 13, 7, bias=bias, spare=3, **ON_CPU)
    problem.weights = problem.weights.double()
    with (
        mock.patch.object(grouped_gemm, "_waiting_is_costly", return_value=True),
        mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("the host waited")),
    ):
        (errors,) = problem.errors(problem.run(fused=None))
    assert all(error < 1e-12 for error in errors.values()), errors


@pytest.mark.parametrize(
    ("major", "is_built", "by_default", "if_required"),
    [
        (7, True, None, None),
        (8, True, "portable", "portable"),
        (9, True, "hopper", "hopper"),
        (9, False, None, "portable"),
        (10, True, None, "portable"),
    ],
)
def test_each_gpu_gets_its_kernels(monkeypatch, major, is_built, by_default, if_required):
    pytest.importorskip("triton")
    monkeypatch.setattr(kernel_choice, "capability", lambda device: major)
    monkeypatch.setattr(kernel_choice, "_has_extension", lambda: is_built)
    rows = torch.empty(4, 8, dtype=torch.bfloat16)
    name = kernel_choice.kernels_for(rows.device, 4).__name__.rpartition(".")[2]
    for required, expected in (False, by_default), (True, if_required):
        assert (
            None if kernel_choice.unsupported_reason(rows, 8, 4, required) else name
        ) == expected


@pytest.mark.parametrize("counts", [[5, 0, 11], [0, 0]])
@pytest.mark.parametrize("bias", [False, True])
def test_redispatch_replaces_the_kept_rows(counts, bias):
    check_redispatch(Problem(counts, 13, 7, bias=bias, **ON_CPU), fused=False)


def test_experts_without_a_gate_have_an_up_projection():
    experts = Experts(8, 6, ExpertSharding(2, None), activation="squared_relu", bias=True)
    assert {name: list(value.shape) for name, value in experts.state_dict().items()} == {
        "up_proj": [2, 6, 8],
        "down_proj": [2, 8, 6],
        "up_proj_bias": [2, 6],
        "down_proj_bias": [2, 8],
    }


def test_a_bad_choice_of_kernels_is_named():
    with pytest.raises(ep.InvalidInput, match="fused is 'yes'"):
        Experts(8, 8, ExpertSharding(2, None), fused="yes")


def test_demanding_fusion_never_falls_back():
    with pytest.raises(ep.InvalidInput, match=r"fused is True on rank 0, but .* on cpu"):
        Problem([4], 8, 8, device="cpu").run(fused=True)
