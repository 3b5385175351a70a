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
    has_failed: bool = False  # in its opening
    hears_itself: bool = True  # its report comes back with its share of the pool
    others_share: int = 1  # of the pool of routes, that the other ranks need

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
    return F.pad(torch.cat([reports, rest, sizes], dim=1), (0, 1), value=call.others_share)


def _unpacked(records, top_k):
    """Routes [M, 3, K] from one message's records, by the layout in csrc/forwarding/record.cuh."""
    words, first_shared = records.view(torch.int32), 1 + -(-top_k // 4)
    places, shares = records[:, 4 : 4 + top_k].view(torch.int8).int(), words[:, first_shared:]
    starts = torch.arange(len(words)) * shares.shape[1] + words[:, 0]
    exists = places != NONE
    indices = (starts[:, None] + 2 * (exists.cumsum(1) - 1))[exists]
    assert indices.tolist() == list(range(0, 2 * len(indices), 2))  # no gaps
    routes = F.pad(places[:, None], (0, 0, 0, 2))
    routes[:, 1][exists], routes[:, 2][exists] = shares.flatten()[
        torch.stack([indices, indices + 1])
    ]
    return routes


def _as_tensors(call, placed, sizes, shares):
    """The kernels' tables in the form that Planner gives them. `shares` are what all ranks need."""
    lists, summary, top_k, num_rows = placed.lists, placed.summary, call.top_k, sum(sizes)

    def table(address, *shape):
        first = (address - lists.memory.data_ptr()) // 4
        return lists.memory[first : first + torch.Size(shape).numel()].view(shape)

    assert summary is None or summary.wait(10)
    width = route_bytes(top_k) if summary is None else summary.record_bytes
    records = placed.records[: num_rows * width].view(num_rows, width).cpu()
    messages = [_unpacked(each, top_k) for each in records.split(sizes)]
    if summary is not None:
        assert width == route_bytes(top_k) - 8 * top_k + 4 * max(*shares, 1)
        needs = [-(-2 * int((m[:, 0] != NONE).sum()) // len(m)) for m in messages if len(m)]
        assert max(needs, default=0) in (shares[call.rank], *[0] * call.has_failed)
        sizes = torch.tensor(summary.sizes(call.num_sizes)).mT.flatten()
        firsts = torch.tensor([summary.has_error, summary.num_rows])
        summary = torch.cat([firsts, summary.counts(), sizes])
    return Placed(
        table(lists.tokens, num_rows),
        torch.cat(messages),
        table(lists.slots, call.tokens, top_k).long(),
        table(lists.terms, call.tokens, top_k),
        placed.counts,
        placed.offsets,
        summary,
    )


def _tables(kind, call, device):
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
    message = counted.message
    reports = F.pad(_others_reports(call, generator), (3, 1)).to(device)[:, 3:][
        :, : message.shape[1]
    ]
    reports[call.rank] = message[rails.own_hop]
    shares = reports[:, -1].tolist()
    if kind is not Planner and not call.hears_itself:
        reports[call.rank, -1] = 0
    words = torch.full((NUM_LEADING + 2 * call.num_local,), 9, dtype=torch.int32, device=device)
    words[FAILED_WORD] = call.has_failed
    state = State(words, NUM_LEADING, FAILED_WORD)
    placed = planner.place(request, counted, weights.to(device), reports, state)

    message = message[:, : call.num_experts + 3 + call.num_sizes]
    sizes = message[:, call.num_experts + 3 :].t().flatten().tolist()
    if call.max_recv_rows:
        sizes = [cut.chunk_tokens] * cut.num_chunks * len(call.nodes)
    if kind is not Planner:
        placed = _as_tensors(call, placed, sizes, shares)
    routes = placed.routes[: sum(sizes)].clone()
    routes[:, 1:].masked_fill_(routes[:, :1] == NONE, 0)
    return placed._replace(tokens=placed.tokens[: sum(sizes)], routes=routes)._asdict() | {
        "message": message,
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
        call.but(others_share=6),
        call.but(top_k=32, hears_itself=False),
        call.but(top_k=300),
        call.but(cut=Cut(35, 2)),
        static.but(tokens=0),
    ):
        check_kernels(each, device)
    # After a failed opening, the reports may hold anything.
    found = _tables(kernel_planning.KernelPlanner, tiny.but(bad_rank=1, has_failed=True), device)
    assert not (found["pending"] or found["counts"].any() or (found["loads"] != 7).any())
    assert found["state"][FAILED_WORD] == 1 and (found["routes"][:, 0] == NONE).all()
