"""Dispatch and combine for all ranks at once, in one process, dense and in float64.

Nothing here uses ep_layers. A Case fixes every rank's inputs, so ranks and the reference each build
them from its seed. The rows given to combine and all incoming gradients are random, not derived
from earlier results, so that each of the four transfers is checked alone and to its own rounding.
"""

import dataclasses
import itertools
from collections import Counter

import torch

NAN = float("nan")


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int | tuple[int, ...] = 16  # a tuple is dealt to the ranks, round and round
    top_k: int | tuple[int, ...] = 2
    hidden: int = 256
    local_experts: int = 2
    routing: str = "distinct"
    dtype: torch.dtype = torch.bfloat16
    id_dtype: torch.dtype = torch.int64
    weight_dtype: torch.dtype = torch.float32
    weighted: bool = True
    combine_hidden: int | None = None
    combine_dtype: torch.dtype | None = None
    alignment: int = 1
    spare_rows: int | None = None  # static shapes, with this much room on the fullest rank
    max_recv_rows: int | None = None  # static shapes, for Cases that share a Dispatcher
    strides: str = "contiguous"
    num_sms: int | None = None
    tma: bool = True
    seed: int = 0

    def __repr__(self):
        changed = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return f"Case({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def shape(self, rank):
        """[T, K] on a rank."""
        sizes = [size if isinstance(size, tuple) else (size,) for size in (self.tokens, self.top_k)]
        return tuple(size[rank % len(size)] for size in sizes)


def _routes(case, rank, num_experts):
    generator = torch.Generator().manual_seed(1000 * case.seed + rank)
    num_tokens, top_k = case.shape(rank)
    ids = torch.randint(num_experts, (num_tokens, top_k), generator=generator)
    match case.routing:
        case "distinct":  # as far as there are experts enough
            order = torch.rand(num_tokens, num_experts, generator=generator).argsort(dim=1)
            ids = order[:, torch.arange(top_k) % num_experts]
        case "repeats":
            ids[:, -1] = ids[:, 0]
        case "one_expert_each":
            ids[:] = ids[:, :1].clone()
        case "holes":
            ids[torch.rand(ids.shape, generator=generator) < 0.3] = -1
            ids[:1, 0] = -1
            ids[1:2] = -1
        case "nowhere":
            ids[:] = -1
        case "first_two":
            ids[:] = torch.arange(top_k) % 2
        case "five_and_eleven":
            ids[:] = -1
            ids[:5, 0], ids[5:, 0] = 0, 2
        case _:
            raise ValueError(case.routing)
    return ids


class World:
    """A Case on a number of ranks: where each route lands, and each rank's inputs."""

    def __init__(self, case, num_ranks):
        self.case, self.num_ranks = case, num_ranks
        self.num_experts = case.local_experts * num_ranks
        self.ids = [_routes(case, rank, self.num_experts) for rank in range(num_ranks)]
        arrivals = sorted(
            (expert, source, token, k)
            for source, ids in enumerate(self.ids)
            for token, experts in enumerate(ids.tolist())
            for k, expert in enumerate(experts)
            if expert != -1
        )
        loads = Counter(arrival[0] for arrival in arrivals)
        counts = torch.tensor([loads[expert] for expert in range(self.num_experts)])
        self.counts = counts.view(num_ranks, -1)
        padded = (self.counts + case.alignment - 1) // case.alignment * case.alignment
        self.offsets = padded.cumsum(dim=1)
        self.num_rows = self.offsets[:, -1].tolist()
        self.max_recv_rows = case.max_recv_rows
        if case.spare_rows is not None:
            self.max_recv_rows = max(1, max(self.num_rows) + case.spare_rows)
        if self.max_recv_rows is not None:
            self.num_rows = [self.max_recv_rows] * num_ranks

        # All ranks' rows are numbered end to end. One more, of zeros, stands for "no route".
        self.first_row = [0, *itertools.accumulate(self.num_rows)]
        starts = (self.offsets - padded + torch.tensor(self.first_row[:-1])[:, None]).flatten()
        next_row = starts.tolist()
        row_of = [torch.full(ids.shape, self.first_row[-1]).tolist() for ids in self.ids]
        for expert, source, token, k in arrivals:
            row_of[source][token][k] = next_row[expert]
            next_row[expert] += 1
        self.row_of = [
            torch.tensor(rows, dtype=torch.int64).view(ids.shape)
            for rows, ids in zip(row_of, self.ids, strict=True)
        ]
        real = torch.zeros(self.first_row[-1] + 1, dtype=torch.bool)
        real[torch.cat([rows.flatten() for rows in self.row_of])] = True
        self.real = real[:-1].split(self.num_rows)

    def inputs(self, rank):
        """A rank's tensors by name, with NaN wherever the contract says that nothing is read."""
        case, ids, real = self.case, self.ids[rank], self.real[rank]
        generator = torch.Generator().manual_seed(1000 * case.seed + 500 + rank)
        combine_hidden = case.combine_hidden or case.hidden
        combine_dtype = case.combine_dtype or case.dtype

        def random(shape, dtype, used=None):
            values = torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
            if used is not None:
                values[~used] = NAN
            return values

        return {
            "ids": ids.to(case.id_dtype),
            "x": random((len(ids), case.hidden), case.dtype),
            "topk_weights": random(ids.shape, case.weight_dtype, ids != -1),
            "rows": random((len(real), combine_hidden), combine_dtype, real),
            "grad_tokens": random((len(real), case.hidden), case.dtype, real),
            "grad_weights": random(real.shape, _sum_dtype(case.dtype), real),
            "grad_y": random((len(ids), combine_hidden), combine_dtype),
        }

    def _evaluate(self, inputs):
        """Each rank's float results by name. Autograd supplies the gradients."""
        leaves = {
            name: [each[name].clone().requires_grad_() for each in inputs]
            for name in ("x", "topk_weights", "rows")
        }
        total = self.first_row[-1]
        tokens = torch.zeros(total + 1, self.case.hidden, dtype=torch.float64)
        weights = torch.zeros(total + 1, dtype=torch.float64)
        for x, topk_weights, row_of in zip(
            leaves["x"], leaves["topk_weights"], self.row_of, strict=True
        ):
            tokens[row_of] = x[:, None]
            weights[row_of] = topk_weights
        tokens, weights = tokens[:-1], weights[:-1]
        weights.retain_grad()

        rows = torch.cat(leaves["rows"])
        loss = (tokens * torch.cat([each["grad_tokens"] for each in inputs])).sum()
        if self.case.weighted:
            rows = rows * weights[:, None]
        else:
            loss = loss + (weights * torch.cat([each["grad_weights"] for each in inputs])).sum()
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
        ys = [rows[row_of].sum(dim=1) for row_of in self.row_of]
        loss = loss + sum((y * each["grad_y"]).sum() for y, each in zip(ys, inputs, strict=True))
        loss.backward()

        by_name = {
            "tokens": tokens.split(self.num_rows),
            "weights": weights.split(self.num_rows),
            "y": ys,
            "weights.grad": weights.grad.split(self.num_rows),
            **{f"{name}.grad": [leaf.grad for leaf in each] for name, each in leaves.items()},
        }
        return [
            {name: values[rank].detach() for name, values in by_name.items()}
            for rank in range(self.num_ranks)
        ]

    def _allowance(self, name, dtype, top_k):
        """The error allowed, as a fraction of the sum of the magnitudes of a result's terms."""
        eps, sum_eps = torch.finfo(dtype).eps, torch.finfo(_sum_dtype(self.case.dtype)).eps
        if name in ("y", "x.grad"):  # two hops, each rounded by at most eps / 2
            return 1.01 * eps + (top_k + 2) * sum_eps
        if self.case.weighted and name == "rows.grad":
            return eps / 2 + sum_eps
        if self.case.weighted and name.endswith("weights.grad"):
            return eps + 32 * sum_eps
        return eps / 2 if name == "topk_weights.grad" else 0

    def compare(self, results, *, backward=True):
        """Asserts that `results`, one dictionary a rank, are what the contract promises."""
        __tracebackhide__ = True
        assert len(results) == self.num_ranks
        inputs = [self.inputs(rank) for rank in range(self.num_ranks)]
        clean = [{name: t.double().nan_to_num(0) for name, t in each.items()} for each in inputs]
        expected = self._evaluate(clean)
        magnitudes = self._evaluate([{name: t.abs() for name, t in c.items()} for c in clean])
        problems = []
        for rank, result in enumerate(results):
            given = inputs[rank]
            dtypes = {"tokens": "x", "weights": "grad_weights", "y": "rows"}
            if backward:
                dtypes |= {f"{name}.grad": name for name in ("x", "topk_weights", "rows")}
                dtypes |= {"weights.grad": "grad_weights"} if self.case.weighted else {}
            checks = [
                ("tokens_per_expert", self.counts[rank], torch.int64, 0),
                ("offsets", self.offsets[rank], torch.int32, 0),
            ]
            for name, like in dtypes.items():
                dtype, magnitude = given[like].dtype, magnitudes[rank][name]
                allowance = self._allowance(name, dtype, self.ids[rank].shape[1])
                underflow = torch.finfo(dtype).smallest_normal * self.num_ranks * (magnitude > 0)
                bound = allowance * (magnitude + underflow)
                checks.append((name, expected[rank][name], dtype, bound))
            for name, want, dtype, bound in checks:
                have = result[name]
                if not backward and name in ("tokens", "weights") and have.shape == want.shape:
                    end = int(self.offsets[rank, -1])  # later rows are unspecified
                    have, want, bound = have[:end], want[:end], 0
                if problem := _difference(have, want, dtype, bound):
                    problems.append(f"rank {rank}, {name}: {problem}")
        if problems:
            raise AssertionError("\n".join([f"{self.case} on {self.num_ranks} ranks", *problems]))


def _sum_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def _difference(have, want, dtype, bound):
    if have.shape != want.shape or have.dtype != dtype:
        return f"is {have.dtype} {list(have.shape)}, should be {dtype} {list(want.shape)}"
    wrong = ~((have.double() - want).abs() <= bound)
    if not wrong.any():
        return None
    places = wrong.nonzero()
    first, rows = tuple(places[0].tolist()), places[:, 0].unique().tolist()
    columns = f", columns {places[:, 1].min()} to {places[:, 1].max()}" if have.dim() == 2 else ""
    return (
        f"{len(places)} of {list(have.shape)} wrong ({have.isnan().sum()} NaN) in {len(rows)} rows "
        f"{rows[:12]}{columns}; at {first} is {have[first]:.8g}, should be {want[first]:.8g}"
    )


def dense_moe(x, ids, topk_weights, experts):
    """Runs every expert, a matrix in `experts` [E, H, H], on every token, and mixes the outputs."""
    chosen = ids[:, :, None] == torch.arange(len(experts))
    gates = torch.where(chosen, topk_weights[:, :, None], 0).sum(dim=1)
    return torch.einsum("te,eto->to", gates, torch.tanh(x @ experts))
