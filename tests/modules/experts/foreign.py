"""Experts on others' tensors, with gradient buffers, adapters and a loan, beside float64."""

import dataclasses
import itertools
from collections.abc import Callable
from unittest import mock

import torch

import ep_layers as ep
from ep_layers.modules.experts.base import ForeignExperts
from ep_layers.modules.experts.matrices import Matrices, Parts
from ep_layers.modules.layer_call import LayerCall
from ep_layers.plan import Dispatched, Plan
from ep_layers.transport.caller import Caller
from tests.modules.experts.problems import exact_activation, launches


class Buffers:
    """Gradient buffers that start at `before`, and lie `shift` elements off their alignment."""

    def __init__(self, tensors, dtype, before, shift=0):
        memory = [t.new_full([t.numel() + shift], before, dtype=dtype) for t in tensors]
        self.values = [m[shift:].view(t.shape) for m, t in zip(memory, tensors, strict=True)]
        self.given = [torch.zeros_like(t) for t in tensors]

    def buffers(self):
        return self.values

    def stand_ins(self):
        return self.given


class FakeLoan:
    """It lends fresh copies of `lent`, and adds 1 to each gradient that it is to complete."""

    def __init__(self, lent):
        self.lent, self.events, self.repaid = lent, [], []

    def borrow(self, own):
        self.events.append("borrow")
        assert [field is None for field in own] == [field is None for field in self.lent]
        return Matrices(*[None if field is None else field.clone() for field in self.lent])

    def repay(self, grads):
        self.events.append(f"repay {len(grads)}")
        for own, slots in grads:
            assert {part.dtype for part in own} == {slots.dtype} and slots.is_contiguous()
            self.repaid.append(slots.clone())
            for part in own:
                part += 1
        return lambda: self.events.append("wait")


@dataclasses.dataclass
class Foreign:
    counts: list[int]
    hidden: int
    width: int
    activation: str | Callable = "swiglu"
    bias: bool = False
    parts: bool = False  # one tensor for each expert, but the first two share one
    buffers: torch.dtype | None = None  # implies `parts`
    shift: int = 0
    ranks: tuple[int, int] = (0, 0)  # of the adapters on up and down
    frozen: tuple[str, ...] = ()
    slots: int = 0  # how many of the last segments are borrowed
    spare: int = 0  # rows of NaN past the last segment; with any, the host has no counts
    gathers: bool = False  # it runs as a layer's call on one rank
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    def __post_init__(self):
        torch.manual_seed(0)
        hidden, width, (up, down) = self.hidden, self.width, self.ranks
        units = width if self.activation == "squared_relu" else 2 * width
        shapes = {"up": (units, hidden), "down": (hidden, width)}
        shapes |= {"up_bias": (units,), "down_bias": (hidden,)} if self.bias else {}
        shapes |= {"up_a": (up, hidden), "up_b": (units, up)} if up else {}
        shapes |= {"down_a": (down, width), "down_b": (hidden, down)} if down else {}
        self.values = {
            name: self._random(len(self.counts), *shape) * shape[-1] ** -0.5
            for name, shape in shapes.items()
        }
        self.ends = list(itertools.accumulate(self.counts))
        self.rows, self.grad = self._random(2, self.ends[-1] + self.spare, hidden)
        wide = torch.promote_types(self.dtype, torch.float32)
        self.weights = torch.rand(len(self.rows), dtype=wide, device=self.device)
        for tensor in self.rows, self.grad, self.weights:
            tensor[self.ends[-1] :] = torch.nan
        self.num_own = len(self.counts) - self.slots
        self.offsets = torch.tensor(self.ends, dtype=torch.int32, device=self.device)
        self.fields = {name: self._field(name) for name in shapes}
        lent = Matrices(**{name: value[self.num_own :] for name, value in self.values.items()})
        self.loan = FakeLoan(lent.for_rows(self.dtype)) if self.slots else None

    def _random(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _field(self, name):
        own, trains = self.values[name][: self.num_own], name not in self.frozen
        if name not in ("up", "down") or not (self.parts or self.buffers):
            return own.clone().requires_grad_(trains)
        backwards = [part.clone().requires_grad_(trains) for part in [own[:2], *own[2:]][::-1]]
        tensors = backwards[::-1]
        return Parts(tensors, self.buffers and Buffers(tensors, self.buffers, 2, self.shift))

    def experts(self, fused):
        options = {"activation": self.activation, "fused": fused}
        return ForeignExperts(lambda: Matrices(**self.fields), self.width, 0, **options)

    def agreed_options(self):
        return {}

    def dispatched(self, rows, weights):
        counts = None if self.spare else torch.tensor(self.counts)
        return Dispatched(rows, weights, None, counts, self.offsets, Plan(len(rows), 1, len(rows)))

    def forward(self, fused, rows, weights):
        experts = self.experts(fused)
        if not self.gathers:
            return experts(self.dispatched(rows, weights), loan=self.loan)
        dispatcher, order = ep.Dispatcher(len(self.counts)), torch.randperm(len(rows))
        ids = torch.arange(len(self.counts)).repeat_interleave(torch.tensor(self.counts))
        caller, x = Caller(dispatcher.group, self.agreed_options, None), rows[order]
        with LayerCall(dispatcher, caller.site(), x, experts) as call:
            routes = ids[order, None].to(self.device), weights[order, None]
            call.start_dispatch(x, *routes, overlap=False)
            call.run_experts(overlap=False)
            return call.finish()[order.argsort()]

    def step(self, fused):
        rows, weights = self.rows.clone().requires_grad_(), self.weights.clone().requires_grad_()
        out = self.forward(fused, rows, weights)
        out.backward(self.grad)
        return {"out": out.detach(), "rows": rows.grad, "weights": weights.grad}

    def run(self, fused):
        return self.results(self.step(fused))

    def results(self, by_row):
        """The output and the gradients, less what the buffers and the loan have added to them."""
        results = {name: value[: self.ends[-1]].double() for name, value in by_row.items()}
        trained = [name for name in self.fields if name not in self.frozen]
        for name in trained:
            results[name] = self.own_grad(self.fields[name]) - min(self.slots, 1)
        if self.loan is not None:
            order = sorted(trained, key=lambda name: name == "down")
            last = int("down" in trained)
            repays = [f"repay {len(order) - last}", f"repay {last}"]
            assert self.loan.events == ["borrow", "borrow", *repays, "wait", "wait"]
            for name, slots in zip(order, self.loan.repaid, strict=True):
                slots[[count == 0 for count in self.counts[self.num_own :]]] = 0
                unpadded = slots[tuple(map(slice, [self.slots, *results[name].shape[1:]]))]
                results[name] = torch.cat([results[name], unpadded])
        return results

    @staticmethod
    def own_grad(field):
        if not isinstance(field, Parts):
            return field.grad.double()
        grads = [part.grad for part in field.tensors]
        if field.grads is not None:
            assert not any(grad.any() for grad in grads), "autograd must get the stand-ins"
            grads = [buffer.double() - 2 for buffer in field.grads.values]
        return torch.cat([grad.view(-1, *grad.shape[-2:]) for grad in grads]).double()

    def exact(self):
        end = self.ends[-1]
        given = {"rows": self.rows[:end], "weights": self.weights[:end], **self.values}
        given = {name: value.detach().double().requires_grad_() for name, value in given.items()}

        def linear(name, expert, x):
            matrix = given[name][expert]
            if f"{name}_a" in given:
                matrix = matrix + given[f"{name}_b"][expert] @ given[f"{name}_a"][expert]
            return x @ matrix.T + (given[f"{name}_bias"][expert] if self.bias else 0)

        outputs = []
        for expert, rows in enumerate(given["rows"].split(self.counts)):
            pre = linear("up", expert, rows)
            if isinstance(self.activation, str):
                gate, up = pre[:, : self.width], pre[:, -self.width :]
                hidden = exact_activation(self.activation, gate, up)
            else:
                hidden = self.activation(pre)
            outputs.append(linear("down", expert, hidden))
        out = torch.cat(outputs) * given["weights"][:, None]
        grads = torch.autograd.grad(out, list(given.values()), self.grad[:end].double())
        return {"out": out.detach(), **dict(zip(given, grads, strict=True))}

    def check(self, kernels=None, fused=None):
        """With `kernels`, the fused ones of that name must run. It returns their problems."""
        with launches() as seen:
            results = self.run(fused=True if kernels else fused)
        assert {name for name, _ in seen} == ({kernels} if kernels else set())
        assert not seen or (seen[0][1].row_index is not None) == self.gathers
        exact, bound = self.exact(), max(3 * torch.finfo(self.dtype).eps, 1e-12)
        assert results.keys() == exact.keys() - set(self.frozen)
        for name, have in results.items():
            # Each expert by itself, or one with few rows could be wrong unseen.
            parts = [1] * len(have) if name in self.values else self.counts
            floor = 3 if name in self.values and (self.buffers or self.slots) else 0
            if name == "weights":  # a lone dot product may cancel to nearly nothing
                floor = self.hidden**0.5
            pairs = zip(have.split(parts), exact[name].split(parts), strict=True)
            for expert, (ours, theirs) in enumerate(pairs):
                scale = theirs.norm() + floor * theirs.numel() ** 0.5 / 8
                assert (ours - theirs).norm() <= bound * scale, (name, expert)
        return [problem for _, problem in seen]


def check_unrounded_sums(fused, counts=(33, 0, 20), **options):
    """Float32 buffers get every bit of sums of small integers, which 16 bits would not hold."""
    problem = Foreign(list(counts), 24, 8, "squared_relu", buffers=torch.float32, **options)
    problem.rows.fill_(1), problem.weights.fill_(1), problem.grad.random_(1, 64)
    for name in "up", "down":
        problem.values[name].zero_()[:, :, 0] = 3
        for part in problem.fields[name].tensors:
            part.detach().zero_()[..., 0] = 3
    # Only `down` is judged: its factors, the gradient and the hidden rows, are exact.
    have, exact = problem.run(fused)["down"], problem.exact()["down"]
    assert torch.equal(have, exact) and not torch.equal(exact.to(problem.dtype).double(), exact)


def check_failed_dispatch(**options):
    """It leaves every segment empty, also of slots that are in use and so will be repaid."""
    for spare in 0, 3:
        problem = Foreign([0] * 4, 24, 8, slots=2, spare=spare, **options)
        with mock.patch.object(torch.Tensor, "new_empty", _new_nans):
            problem.step(fused=True)
        assert [slots.any().item() for slots in problem.loan.repaid] == [False, False]


def _new_nans(like, *shape, **options):
    values = like.new_zeros(*shape, **options)
    return values.fill_(torch.nan) if values.is_floating_point() else values
