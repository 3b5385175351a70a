"""The planning kernels against the planner in PyTorch's operations, on one rank of a group."""

import dataclasses
from unittest import mock

import torch

import ep_layers as ep
from ep_layers.transport.all_to_all.pending import Pending
from ep_layers.transport.base import Options, Request
from ep_layers.transport.forwarding import kernel_planning
from ep_layers.transport.forwarding.chunks import Cut
from ep_layers.transport.forwarding.intranode import StateFormat
from ep_layers.transport.forwarding.planning import Planner
from ep_layers.transport.forwarding.rails import RailMap
from ep_layers.transport.header import NONE, Header, Operation
from ep_layers.transport.stats import TransferStats

FORMAT = StateFormat(num_words=5, failed_word=2)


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
    shape = call.num_ranks, call.cut.num_chunks
    sizes = torch.randint(call.cut.chunk_tokens + 1, shape, generator=generator)
    return torch.cat([reports, rest, sizes], dim=1)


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
    counted = planner.count(request, ids.to(device), cut)
    found = {"message": counted.message, "reports": counted.reports.clone()}
    counted.reports.copy_(_others_reports(call, generator))
    counted.reports[call.rank] = counted.message[rails.relays.index(call.rank)]
    relayed = counted.reports[rails.relays]
    placed = planner.place(request, counted, weights.to(device), relayed, FORMAT)

    num_sent, num_arrived = (int(m[:, -cut.num_chunks :].sum()) for m in (counted.message, relayed))
    routes = placed.routes[:num_sent].clone()
    routes[:, 1].masked_fill_(routes[:, 0] == NONE, 0)
    arrived = torch.arange(num_arrived * 3 * call.top_k, dtype=torch.int32, device=device)
    found |= placed._replace(tokens=placed.tokens[:num_sent], routes=routes)._asdict()
    return found | {
        "arranged": planner.arrange(arrived.view(num_arrived, 3, call.top_k), relayed, cut),
        "loads": request.stats.loads,
        "pending": pending.on_device,
        "pending_fields": pending.fields,
        "may_be_on_device": pending.may_be_on_device,
    }


def _junk(tensor, *shape, new_empty=torch.Tensor.new_empty, **options):
    return new_empty(tensor, *shape, **options).fill_(77)


def check_kernels(call, device):
    expected = _tables(Planner, call, "cpu")
    with mock.patch.object(torch.Tensor, "new_empty", _junk):  # so that a gap shows
        found = _tables(kernel_planning.KernelPlanner, call, device)
    torch.testing.assert_close(
        found, expected, rtol=0, atol=0, check_device=False, msg=lambda text: f"{call}: {text}"
    )


def check_small_cases(device):
    kernel_planning._plan_one_token(torch.device(device))  # as when ranks connect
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
    ):
        check_kernels(each, device)
