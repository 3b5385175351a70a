"""The planning kernels against the planner in PyTorch's operations, on one rank of a group."""

import dataclasses
from unittest import mock

import torch
import torch.nn.functional as F

import ep_layers as ep
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Options, Request
from ep_layers.transport.forwarding import kernel_planning
from ep_layers.transport.forwarding.chunks import Cut, route_bytes
from ep_layers.transport.forwarding.planning import Placed, Planner, State
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.header import NONE, Header, Operation
from ep_layers.transport.stats import TransferStats

NUM_LEADING, FAILED_WORD = 5, 2


@dataclasses.dataclass(frozen=True)
class Call:
    nodes: tuple = ((0, 3), (4, 1), (2, 5))
    rank: int = 4
    num_local: int = 3
    tokens: int = 70
    top_k: int = 3
    cut: Cut = Cut(2, 37)  # noqa: RUF009
    alignment: int = 1
    max_recv_rows: int | None = None
    bad_rank: int | None = None  # which has bad ids
    earlier_error: str | None = None  # on the "host" or the "device"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def num_ranks(self):
        return len(self.nodes) * len(self.nodes[0])

    @property
    def num_sizes(self):
        return 0 if self.max_recv_rows else self.cut.num_chunks + 2

    @property
    def num_experts(self):
        return self.num_ranks * self.num_local


def in_order(num_nodes, size):
    return torch.arange(num_nodes * size).view(num_nodes, size).tolist()


def _request(call, device):
    static = (None, None) if call.max_recv_rows is None else (call.tokens, call.max_recv_rows)
    rest = call.alignment, None, True, None, None, 1
    options = Options(call.num_experts, "normal", "forwarding", *static, *rest)
    header = Header(Operation.DISPATCH, max_recv_rows=call.max_recv_rows or NONE, num_slots=1)
    stats = TransferStats(call.num_local)
    stats.connect(device, [call.rank])
    stats.loads += 7
    return Request(options, header, stats)


def _others_reports(call, generator):
    """As the other ranks would send them, with any counts and sizes."""
    reports = torch.randint(4, (call.num_ranks, call.num_experts), generator=generator)
    rest = torch.tensor([NONE, 0, call.max_recv_rows or NONE]).repeat(call.num_ranks, 1)
    if call.bad_rank is not None:
        rest[call.bad_rank, :2] = torch.tensor([3, -9])
    shape = call.num_ranks, call.num_sizes
    sizes = torch.randint(call.cut.chunk_tokens + 1, shape, generator=generator)
    return torch.cat([reports, rest, sizes], dim=1)


def _as_tensors(placed, num_rows, shape):
    """The kernels' tables in the form that Planner gives them."""
    torch.cuda.synchronize()
    lists, top_k = placed.lists, shape[1]

    def table(address, *shape):
        first = (address - lists.memory.data_ptr()) // 4
        return lists.memory[first : first + torch.Size(shape).numel()].view(shape)

    records = placed.routes[: num_rows * route_bytes(top_k)].view(num_rows, route_bytes(top_k))
    rows, bits = records[:, : 8 * top_k].view(torch.int32).chunk(2, dim=1)
    places = records[:, 8 * top_k : 9 * top_k].view(torch.int8).int()
    return Placed(
        table(lists.tokens, num_rows),
        torch.stack([places, rows, bits], dim=1),
        table(lists.slots, *shape).long(),
        table(lists.terms, *shape),
        placed.counts,
        placed.offsets,
        placed.summary and torch.tensor(placed.summary.words),
    )


def _tables(kind, call, device, has_failed=False):
    """All that a planner gives or changes, by name."""
    device, generator = torch.device(device), torch.Generator().manual_seed(0)
    shape, cut = (call.top_k, call.tokens), call.cut
    ids = torch.randint(-call.num_experts // 3, call.num_experts, shape, generator=generator)
    ids, weights = ids.clamp(min=NONE).t(), torch.randn(shape, generator=generator).t()
    if call.bad_rank == call.rank:
        ids[-1, 0], ids[-20, -1], ids[-20, 1] = call.num_experts, -2, 2**40

    request, rails = _request(call, device), RailMap(call.nodes, call.rank, device)
    pending = Pending(call.num_ranks, device)
    if call.earlier_error == "host":
        pending.keep(ep.EPError())
    elif call.earlier_error == "device":
        pending.record(torch.tensor(True, device=device))
    planner = kind(rails, pending)
    counted = planner.count(request, ids.to(device), cut, call.num_sizes)
    reports = F.pad(_others_reports(call, generator), (3, 1)).to(device)[:, 3:-1]
    reports[call.rank] = counted.message[rails.own_hop]
    words = torch.full((NUM_LEADING + 2 * call.num_local,), 9, dtype=torch.int32, device=device)
    words[FAILED_WORD] = has_failed
    state = State(words, NUM_LEADING, FAILED_WORD)
    placed = planner.place(request, counted, weights.to(device), reports, state)

    num_sent = int(counted.message[:, call.num_experts + 3 :].sum())
    if call.max_recv_rows:
        num_sent = len(call.nodes) * cut.num_chunks * cut.chunk_tokens
    if kind is not Planner:
        placed = _as_tensors(placed, num_sent, ids.shape)
    routes = placed.routes[:num_sent].clone()
    routes[:, 1].masked_fill_(routes[:, 0] == NONE, 0)
    return placed._replace(tokens=placed.tokens[:num_sent], routes=routes)._asdict() | {
        "message": counted.message,
        "state": words,
        "loads": request.stats.loads,
        "pending": pending.on_device,
        "pending_fields": pending.fields,
        "may_be_on_device": pending.may_be_on_device,
    }


def check_kernels(call, device):
    def with_junk(shape, dtype):  # so that a gap shows
        return torch.full(shape, 77, dtype=dtype, device=device)

    expected = _tables(Planner, call, "cpu")
    with mock.patch.object(kernel_planning, "new_on_current_gpu", with_junk):
        found = _tables(kernel_planning.KernelPlanner, call, device)
    torch.testing.assert_close(
        found, expected, rtol=0, atol=0, check_device=False, msg=lambda text: f"{call}: {text}"
    )


def check_small_cases(device):
    call = Call()
    static, tiny = call.but(max_recv_rows=900, alignment=4), call.but(tokens=21, cut=Cut(1, 21))
    for each in (
        call,
        static.but(tokens=40, rank=0),
        static.but(max_recv_rows=20),
        static.but(bad_rank=4),
        tiny.but(bad_rank=1, rank=5, earlier_error="host"),
        tiny.but(bad_rank=4, earlier_error="device"),
        tiny.but(top_k=11, nodes=((0, 1),), rank=1, num_local=130, alignment=8),
        tiny.but(tokens=0),
        tiny.but(top_k=1),
        call.but(top_k=300),
        call.but(cut=Cut(35, 2)),
        static.but(tokens=0),
    ):
        check_kernels(each, device)
    # After a failed opening, the reports may hold anything.
    found = _tables(kernel_planning.KernelPlanner, tiny.but(bad_rank=1), device, has_failed=True)
    assert not (found["pending"] or found["counts"].any() or (found["loads"] != 7).any())
    assert found["state"][FAILED_WORD] == 1 and (found["routes"][:, 0] == NONE).all()
