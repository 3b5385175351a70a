"""The inputs of one case on one rank, and the results that they must give."""

from collections.abc import Callable

import torch

from ep_layers.tools.bench.cases import DTYPES, Case
from ep_layers.tools.bench.team import Team, WrongResult

_SKEW = 4
_CHUNK_ELEMENTS = 1 << 24  # checks go a few rows at a time, to need little memory


def draw_routes(case: Case, num_ranks: int, generator: torch.Generator) -> torch.Tensor:
    """[T, K] distinct experts for each token.

    Skewed routing gives rank 0 four times its share, or as much as its experts can take.
    """

    def random(width: int) -> torch.Tensor:
        return torch.rand(case.tokens, width, generator=generator, device=generator.device)

    scores = random(case.experts)
    if case.routing == "skewed":
        num_local_experts = case.experts // num_ranks
        num_hot_routes = (random(case.top_k) < _SKEW / num_ranks).sum(dim=1, keepdim=True)
        is_chosen = random(num_local_experts).argsort(dim=1) < num_hot_routes
        scores[:, :num_local_experts] = torch.where(is_chosen, 2.0, -1.0)
    return scores.topk(case.top_k, dim=1).indices


class Workload:
    """Routes are the same each time a case is built. Values are new for every check.

    Token g, counted over all ranks, is `noise[g : g + H]` of one random vector that every rank
    draws alike. So a rank knows the rows that it should receive without any transfer.
    """

    def __init__(self, case: Case, team: Team) -> None:
        self.case = case
        self.team = team
        self.dtype: torch.dtype = getattr(torch, DTYPES[case.dtype])
        self.row_bytes = case.hidden * self.dtype.itemsize

        generator = torch.Generator(team.device).manual_seed(team.rank)
        self.topk_idx = draw_routes(case, team.num_ranks, generator)
        self.topk_weights = 0.5 + torch.rand(
            self.topk_idx.shape, generator=generator, device=team.device
        )
        routes = team.gather((self.topk_idx.cpu().numpy(), self.topk_weights.cpu().numpy()))
        experts, weights = (
            torch.cat([torch.from_numpy(part) for part in parts]).to(team.device)
            for parts in zip(*routes, strict=True)
        )

        num_local_experts = case.experts // team.num_ranks
        owners = experts // num_local_experts
        ours = (owners.flatten() == team.rank).nonzero().squeeze(1)
        ours = ours[experts.flatten()[ours].argsort(stable=True)]
        self._row_tokens = ours // case.top_k
        self._row_weights = weights.flatten()[ours]

        visits = torch.zeros(len(owners), team.num_ranks, device=team.device).scatter_(1, owners, 1)
        self.ranks_per_token = int(visits.count_nonzero()) / len(owners)
        self.busiest_rank_load = (
            int(owners.flatten().bincount().max()) * team.num_ranks / owners.numel()
        )
        self._values = torch.Generator().manual_seed(team.gather(torch.Generator().seed())[0])
        self._all_tokens = torch.empty(0)

    def new_tokens(self) -> torch.Tensor:
        """[T, H] of new values, so that no stale result can pass the next check."""
        case, team = self.case, self.team
        noise = torch.randn(team.num_ranks * case.tokens + case.hidden - 1, generator=self._values)
        self._all_tokens = noise.to(team.device, self.dtype).unfold(0, case.hidden, 1)
        return self._own_tokens().clone(memory_format=torch.contiguous_format)

    def new_expert_outputs(self) -> torch.Tensor:
        """[N, H] to combine: each row is its token, of new values, times its route's weight."""
        self.new_tokens()
        shape = (len(self._row_tokens), self.case.hidden)
        rows = torch.empty(shape, dtype=self.dtype, device=self.team.device)
        for chunk in self._chunks(len(rows)):
            rows[chunk] = self._all_tokens[self._row_tokens[chunk]] * self._row_weights[chunk, None]
        return rows

    def check_dispatched(self, name: str, rows: torch.Tensor) -> None:
        """The rows of the latest tokens, exactly, by (expert, source rank, token)."""
        self._compare(
            name, rows, len(self._row_tokens), lambda at: self._all_tokens[self._row_tokens[at]]
        )

    def check_weights(self, name: str, weights: torch.Tensor) -> None:
        if not torch.equal(weights, self._row_weights):
            raise WrongResult(f"{name} gave the wrong route weights")

    def check_combined(self, name: str, y: torch.Tensor) -> None:
        """The sums of the latest expert outputs, within their roundings."""
        total_weights = self.topk_weights.sum(dim=1, keepdim=True)
        # A token's terms have one sign, so its three roundings bound the relative error.
        limits = torch.finfo(self.dtype)
        self._compare(
            name,
            y,
            self.case.tokens,
            lambda at: self._own_tokens()[at] * total_weights[at],
            rtol=2 * limits.eps + self.case.top_k * torch.finfo(torch.float32).eps,
            atol=self.case.top_k * limits.eps * limits.tiny,
        )

    def _own_tokens(self) -> torch.Tensor:
        return self._all_tokens.narrow(0, self.team.rank * self.case.tokens, self.case.tokens)

    def _chunks(self, num_rows: int) -> list[slice]:
        step = max(_CHUNK_ELEMENTS // self.case.hidden, 1)
        return [slice(start, start + step) for start in range(0, num_rows, step)]

    def _compare(
        self,
        name: str,
        actual: torch.Tensor,
        num_rows: int,
        expected: Callable[[slice], torch.Tensor],
        rtol: float = 0,
        atol: float = 0,
    ) -> None:
        shape = [num_rows, self.case.hidden]
        if list(actual.shape) != shape or actual.dtype != self.dtype:
            raise WrongResult(
                f"{name} gave {actual.dtype} {list(actual.shape)}, not {self.dtype} {shape}"
            )
        for chunk in self._chunks(num_rows):
            got, wanted = actual[chunk].float(), expected(chunk).float()
            is_right = (got - wanted).abs() <= atol + rtol * wanted.abs()
            if not is_right.all():
                row, column = divmod(int(is_right.flatten().byte().argmin()), self.case.hidden)
                raise WrongResult(
                    f"{name} gave {got[row, column]:.6g}, not {wanted[row, column]:.6g}, "
                    f"at [{chunk.start + row}, {column}] of {shape}"
                )
