"""Experts whose tensors lie anywhere, with gradient buffers, adapters and borrowed experts."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ep_layers as ep
from ep_layers.kernels.experts.stack import Stack
from ep_layers.modules.experts import grouped_gemm
from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.modules.experts.matrices import Parts
from tests.modules.experts.foreign import Buffers, Foreign, check_unrounded_sums

ON_CPU = {"dtype": torch.float64, "device": "cpu"}
SMALL = [5, 0, 11, 3, 0, 4], 13, 7
BASE = "up", "down"


def interleaved(pre):
    return F.gelu(pre[:, ::2]) * pre[:, 1::2]


CASES = {
    "parts": {"parts": True, "bias": True},
    "buffers": {"buffers": torch.float64, "activation": "squared_relu"},
    "adapters": {"ranks": (3, 9), "bias": True},
    "adapters_alone": {"ranks": (8, 2), "frozen": BASE, "activation": interleaved},
    "one_adapter": {"ranks": (0, 2), "frozen": (*BASE, "down_a")},
    "loan": {"slots": 3, "bias": True},
    "frozen_loan": {"slots": 1, "frozen": BASE},
    "everything": {"slots": 2, "bias": True, "ranks": (3, 8), "buffers": torch.float64},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("spare", [0, 3])
def test_outputs_and_gradients_match_the_reference(case, spare):
    Foreign(*SMALL, **CASES[case], spare=spare, **ON_CPU).check()


@pytest.mark.parametrize("case", CASES)
def test_few_rows_need_no_counts_on_the_host(case):
    with (
        mock.patch.object(grouped_gemm, "_waiting_is_costly", return_value=True),
        mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("the host waited")),
    ):
        Foreign(*SMALL, **CASES[case], spare=3, **ON_CPU).check()


def test_a_rank_with_no_rows_makes_the_same_calls():
    Foreign([0] * 5, 13, 7, **CASES["everything"], **ON_CPU).check()


def test_a_layers_call_takes_foreign_experts():
    Foreign(*SMALL, buffers=torch.float64, ranks=(2, 2), gathers=True, **ON_CPU).check()


@pytest.mark.parametrize("method", ["rows", "wgrad"])
def test_a_loan_is_repaid_twice_after_a_failure(method):
    problem, transport = Foreign(*SMALL, slots=2, spare=1, **ON_CPU), mock.Mock()
    with (
        mock.patch("ep_layers.modules.experts.gemms.transport_of", return_value=transport),
        mock.patch.object(grouped_gemm, "_waiting_is_costly", return_value=True),
    ):
        out = problem.forward(None, problem.rows, problem.weights)
    with mock.patch.object(grouped_gemm.MaskedGemm, method, side_effect=torch.OutOfMemoryError):
        out.backward(problem.grad)
    assert problem.loan.events == ["borrow", "borrow", "repay 0", "repay 0", "wait", "wait"]
    assert transport.fail_next.call_count == 1 and problem.fields["up"].grad is None


def test_float32_buffers_get_unrounded_sums():
    check_unrounded_sums(fused=False, dtype=torch.bfloat16, device="cpu")


@pytest.mark.parametrize("case", ["parts", "buffers", "adapters"])
def test_chunks_add_up(case):
    whole, halves = (Foreign(*SMALL, **CASES[case], **ON_CPU) for _ in range(2))
    whole.forward(None, whole.rows, whole.weights).backward(whole.grad)
    experts, shared = halves.experts(None), ChunkWeights(2)
    got = halves.dispatched(halves.rows, halves.weights / 2)
    (experts(got, None, shared) + experts(got, None, shared)).backward(halves.grad)
    for name, field in whole.fields.items():
        torch.testing.assert_close(Foreign.own_grad(halves.fields[name]), Foreign.own_grad(field))


class NewTensors(TorchDispatchMode):
    """The sizes of the results that are not views of an argument."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
            self.sizes.append(result.numel())
        return result


@pytest.mark.parametrize(
    "options",
    [{"ranks": (2, 2), "frozen": BASE}, {"buffers": torch.float64}],
    ids=["adapters", "buffers"],
)
def test_nothing_as_large_as_one_matrix_is_made(options):
    problem = Foreign([2, 0, 1], 64, 64, **options, **ON_CPU)
    for field in problem.fields.values():
        if isinstance(field, Parts):
            field.grads.given = [None] * len(field.tensors)
    with NewTensors() as made:
        problem.forward(None, problem.rows, problem.weights).backward(problem.grad)
    assert 0 < max(made.sizes) < 64 * 64


@pytest.mark.parametrize("order", [range(7), range(6, -1, -1), [3, 3, 0, 1, 6, 4, 2]])
def test_a_table_gives_each_matrix_and_is_made_once(order):
    memory = torch.empty(9, 4, 8, dtype=torch.float16)
    stack = Stack([memory[7:], *[memory[i] for i in order]])
    table = stack.table()
    have = [stack.lowest.data_ptr() + 16 * distance for distance in table.tolist()]
    assert have == [memory[i].data_ptr() for i in [7, 8, *order]]
    assert Stack(list(stack.tensors)).table() is table


def test_tensors_that_do_not_fit_are_refused():
    def refused(message, name, change):
        problem = Foreign(*SMALL, buffers=torch.float64, ranks=(8, 8), **ON_CPU)
        problem.fields[name] = change(problem.fields[name])
        with pytest.raises(ep.InvalidInput, match=message):
            problem.run(fused=None)

    refused(
        r"up projection is \[5, 14, 13\].* \[6, 14, 13\]", "up", lambda f: Parts(f.tensors[:-1])
    )
    refused(r"up projection is \[13, 14\]", "up", lambda f: Parts([*f[0][:-1], f[0][-1].T]))
    refused(r"down_b projection is \[6, 13, 4\].* \[6, 13, 8\]", "down_b", lambda b: b[..., :4])
    refused("only one of its two factors", "up_b", lambda b: None)
    refused("buffer .* down", "down", lambda f: Parts(f[0], Buffers(f[0][1:], torch.float64, 0)))
    refused("buffer .*float16", "down", lambda f: Parts(f[0], Buffers(f[0], torch.float16, 0)))


def test_an_activation_of_ones_own_is_never_fused():
    with pytest.raises(ep.InvalidInput, match="fused is True on rank 0, but the activation"):
        Foreign(*SMALL, activation=interleaved, **ON_CPU).run(fused=True)
    with pytest.raises(ep.InvalidInput, match="activation is 'silu'"):
        Foreign(*SMALL, activation="silu", **ON_CPU).experts(None)
