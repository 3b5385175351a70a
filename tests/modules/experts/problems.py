"""Experts on made-up rows, and their error against float64."""

import collections
import contextlib
import dataclasses
import itertools
import math
from unittest import mock

import torch

from ep_layers.kernels.experts.segments import Segments
from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.sharding import ExpertSharding
from ep_layers.plan import Dispatched, Plan

ACTIVATIONS = ["swiglu", "geglu", "clamped_swiglu", "squared_relu"]


@contextlib.contextmanager
def launches(seen=None):
    """A list of the fused GEMMs that are launched: their kernels' module, and the problem."""
    seen, launch = [] if seen is None else seen, Segments._launch

    def record(self, problem):
        seen.append((self._kernels.__name__.rpartition(".")[2], problem))
        launch(self, problem)

    with mock.patch.object(Segments, "_launch", record):
        yield seen


@dataclasses.dataclass
class Problem:
    counts: list[int]
    hidden: int
    width: int
    activation: str = "swiglu"
    bias: bool = False
    spare: int = 0  # rows of NaN past the last segment; with any, the host has no counts
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    def __post_init__(self):
        torch.manual_seed(0)
        self.experts = Experts(
            self.hidden,
            self.width,
            ExpertSharding(len(self.counts), None),
            activation=self.activation,
            bias=self.bias,
            device=self.device,
            dtype=self.dtype,
        )
        for name, parameter in self.experts.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter)
        self.ends = list(itertools.accumulate(self.counts))
        self.offsets = torch.tensor(self.ends, dtype=torch.int32, device=self.device)
        size = self.ends[-1] + self.spare
        self.rows, self.grad = torch.randn(
            2, size, self.hidden, dtype=self.dtype, device=self.device
        )
        if self.activation == "clamped_swiglu":
            self.rows *= 8  # so that a good part is clamped
        self.weights = torch.rand(size, device=self.device)
        for tensor in self.rows, self.grad, self.weights:
            tensor[self.ends[-1] :] = torch.nan

    def dispatched(self, rows, weights):
        plan = Plan(len(rows), 1, len(rows))
        counts = None if self.spare else torch.tensor(self.counts)
        return Dispatched(rows, weights, None, counts, self.offsets, plan)

    def run(self, fused, redispatch=None):
        """The output and every gradient, by name."""
        self.experts.fused = fused
        inputs = {
            "rows": self.rows.clone().requires_grad_(),
            "weights": self.weights.clone().requires_grad_(),
        }
        out = self.experts(self.dispatched(*inputs.values()), redispatch)
        parameters = dict(self.experts.named_parameters())
        grads = torch.autograd.grad(out, [*inputs.values(), *parameters.values()], self.grad)
        results = dict(zip(["out", *inputs, *parameters], [out.detach(), *grads], strict=True))
        return results | {name: results[name][: self.ends[-1]] for name in ["out", *inputs]}

    def errors(self, *runs):
        """For each run, each result's distance from float64, relative to that result's norm."""
        norms, distances = collections.Counter(), [collections.Counter() for _ in runs]
        for expert, (start, end) in enumerate(itertools.pairwise([0, *self.ends])):
            for name, exact in self._exact(expert, slice(start, end)).items():
                part = expert if "proj" in name else slice(start, end)
                norms[name] += exact.square().sum()
                for run, distance in zip(runs, distances, strict=True):
                    distance[name] += (run[name][part] - exact).square().sum()
                    assert end > start or not run[name][part].any(), f"{name} of empty {expert}"
        return [
            {name: math.sqrt(distance[name] / (norms[name] + 1e-300)) for name in norms}
            for distance in distances
        ]

    def _exact(self, expert, segment):
        given = {"rows": self.rows[segment], "weights": self.weights[segment]}
        given |= {name: value[expert] for name, value in self.experts.named_parameters()}
        given = {name: value.detach().double().requires_grad_() for name, value in given.items()}
        first = "up_proj" if self.activation == "squared_relu" else "gate_up_proj"
        pre = given["rows"] @ given[first].T + given.get(f"{first}_bias", 0)
        hidden = exact_activation(self.activation, pre[:, : self.width], pre[:, -self.width :])
        out = hidden @ given["down_proj"].T + given.get("down_proj_bias", 0)
        out = out * given["weights"][:, None]
        grads = torch.autograd.grad(out, list(given.values()), self.grad[segment].double())
        return {"out": out.detach(), **dict(zip(given, grads, strict=True))}

    def check_fused(self, kernels):
        """The fused path's error is at most 1.5 times the plain path's, in every result."""
        with launches() as seen:
            plain = self.run(fused=False)
            assert not seen
            self._poison()
            fused = self.run(fused=True)
        assert len(seen) >= 6 and {name for name, _ in seen} == {kernels}
        seen.clear()
        ours, theirs = self.errors(fused, plain)
        table = ", ".join(f"{name} {ours[name]:.2e} / {theirs[name]:.2e}" for name in ours)
        print(f"H={self.hidden} I={self.width} {self.activation}, fused / plain: {table}")
        assert all(ours[name] <= 1.5 * theirs[name] < 0.2 for name in ours), table
        return fused

    def _poison(self):
        if self.device == "cuda":
            sizes = [2**28] + [2**power for power in range(9, 24) for _ in range(4)]
            [torch.full([size], torch.nan, dtype=self.dtype, device="cuda") for size in sizes]


def exact_activation(name, gate, up):
    if name == "swiglu":
        return gate / (1 + torch.exp(-gate)) * up
    if name == "geglu":
        inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
        return gate * (1 + torch.tanh(inner)) / 2 * up
    if name == "clamped_swiglu":
        gate = torch.where(gate > 7, 7, gate)
        up = torch.where(up.abs() > 7, 7 * up.sign(), up)
        return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)
    return torch.where(up > 0, up * up, 0)


def assert_same_bits(first, second):
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def check_chunks(problem, fused):
    """Three chunks give the sum of their lone gradients, in the last one's buffer.

    They have the problem's counts, no rows at all, and the counts reversed.
    """
    others = [0] * len(problem.counts), problem.counts[::-1]
    chunks = [problem, *(dataclasses.replace(problem, counts=counts) for counts in others)]
    experts, names = problem.experts, problem.experts._names
    for chunk in chunks:
        chunk.experts = experts
    lone = [chunk.run(fused) for chunk in chunks]

    def together():
        chunk_weights, addresses = ChunkWeights(len(chunks)), set()
        outputs = []
        for chunk in chunks:
            outputs.append(
                experts(chunk.dispatched(chunk.rows, chunk.weights), None, chunk_weights)
            )
            if chunk_weights.matrices.up.grad_fn is not None:
                chunk_weights.matrices.up.register_hook(lambda grad: addresses.add(grad.data_ptr()))
        weights = [getattr(experts, name) for name in names]
        grads = torch.autograd.grad(outputs, weights, [chunk.grad for chunk in chunks])
        assert addresses == {grads[0].data_ptr()}
        return dict(zip(names, grads, strict=True))

    grads = together()
    assert_same_bits(together(), grads)
    for name, have in grads.items():
        want = sum(run[name].float() for run in lone)
        error = (have - want).flatten(1).norm(dim=1)
        assert (error <= torch.finfo(have.dtype).eps * want.flatten(1).norm(dim=1)).all(), name


def check_redispatch(problem, fused):
    """The rows are not kept, are asked for once, and give the same gradients."""
    events, kept = [], []

    def redispatch():
        events.append("start")
        return lambda: events.append("wait") or problem.rows.clone()

    def pack(tensor):
        kept.append(tuple(tensor.shape))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        again = problem.run(fused, redispatch)
    assert events == ["start", "wait"]
    assert tuple(problem.rows.shape) not in kept
    assert_same_bits(again, problem.run(fused))
    return kept


def check_frozen(problem):
    """No weight gradient is computed, and neither the rows nor the hidden rows exist for one."""
    expected, kept = problem.run(fused=True), []
    problem.experts.requires_grad_(False)
    inputs = problem.rows.clone().requires_grad_(), problem.weights.clone().requires_grad_()
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t),
        launches() as seen,
    ):
        grads = torch.autograd.grad(
            problem.experts(problem.dispatched(*inputs)), inputs, problem.grad
        )
    assert [each.gemm.name for _, each in seen] == ["UP", "DOWN", "DOWN_BACKWARD", "UP_BACKWARD"]
    assert seen[2][1].out is None
    assert [shape for shape in kept if len(shape) == 2] == [(len(problem.rows), 2 * problem.width)]
    assert_same_bits(dict(zip(["rows", "weights"], grads, strict=True)), expected)
