"""The bytes that dispatch and combine must move, the time that takes, and a verdict on a timing."""

import math
from dataclasses import asdict, dataclass

from ep_layers.errors import InvalidInput
from ep_layers.tools.expect.hardware import Hardware
from ep_layers.tools.expect.routing import places_per_token
from ep_layers.transport.forwarding.chunks import cut

# Bytes per value of the tokens and of combine's rows. "fp8" is bf16, cast for dispatch.
DTYPES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 2}
LINK_NAMES = {"network": "the network", "nvlink": "NVLink", "memory": "GPU memory"}
FORWARDS = "forwarding", "nvshmem"  # which differ only in what carries the network hop
KERNEL_US = 30  # a generous allowance for a launch and a round of flags

_FP8_BLOCK = 128
_NEAR_THE_FLOOR = 0.8
_ORDINARY = 0.5
_TIMING_ERROR = 1.05


@dataclass(frozen=True)
class Shape:
    """The fields are named after their flags. `tokens` is per rank.

    Shapes are static if `max_tokens` is set.
    """

    tokens: int
    hidden: int
    top_k: int
    experts: int
    dtype: str = "bf16"
    mode: str = "normal"
    groups: int = 1
    top_groups: int = 1
    transport: str = "auto"
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        experts, top_k, groups = self.experts, self.top_k, self.groups
        if top_k > experts:
            raise InvalidInput(f"--top-k is {top_k}, but cannot be above --experts, {experts}")
        if self.max_tokens is not None and self.max_tokens < self.tokens:
            raise InvalidInput(
                f"--max-tokens is {self.max_tokens}, but cannot be below --tokens, {self.tokens}"
            )
        if experts % groups:
            raise InvalidInput(f"--groups is {groups}, but must divide --experts, {experts}")
        least = math.ceil(top_k / (experts // groups))
        if not least <= self.top_groups <= groups:
            raise InvalidInput(
                f"--top-groups is {self.top_groups}, but must be from {least}, to hold {top_k} "
                f"routes, to --groups, {groups}"
            )


@dataclass(frozen=True)
class Traffic:
    """Bytes per GPU in one operation: each way on its links, and read plus written in memory."""

    network: float = 0
    nvlink: float = 0
    memory: float = 0


@dataclass(frozen=True)
class Prediction:
    """The logical bytes are those that DeepEP's tests divide by the time, local rows included."""

    transport: str
    num_chunks: int
    nodes_per_token: float
    ranks_per_token: float
    dispatch: Traffic
    combine: Traffic
    logical_dispatch: Traffic
    logical_combine: Traffic
    dispatch_padding: Traffic  # the part of `dispatch` that carries no token
    combine_padding: Traffic


@dataclass(frozen=True)
class Verdict:
    floor_us: float
    bottleneck: str  # a field of Traffic
    link_floors_us: dict[str, float]
    efficiency: float | None  # floor ÷ measured
    text: str


def fp8_row_bytes(hidden: int) -> int:
    """A byte for each channel, and a float32 scale for each block of them."""
    return hidden + 4 * math.ceil(hidden / _FP8_BLOCK)


def transport_of(hardware: Hardware, shape: Shape) -> str:
    """The one that a Dispatcher would take, as transport/selection.py decides."""
    asked, spans_nodes = shape.transport, hardware.nodes > 1
    if asked == "peer" and spans_nodes:
        raise InvalidInput(f"--transport peer serves one node, but --nodes is {hardware.nodes}")
    if asked == "nvshmem" and not (spans_nodes and shape.mode == "low_latency"):
        raise InvalidInput("--transport nvshmem needs --mode low_latency and several --nodes")
    if asked != "auto":
        return asked
    if not spans_nodes:
        return "peer"
    return "forwarding" if hardware.gpus_per_node > 1 else "collective"


def predict(hardware: Hardware, shape: Shape) -> Prediction:
    """The mean traffic of a rank, when no expert is favoured."""
    nodes, per_node, num_ranks = hardware.nodes, hardware.gpus_per_node, hardware.num_ranks
    if shape.experts % num_ranks:
        raise InvalidInput(
            f"--experts is {shape.experts}, but must be a multiple of the {num_ranks} ranks "
            "(--nodes × --gpus-per-node)"
        )
    routing = shape.experts, shape.top_k, shape.groups, shape.top_groups
    nodes_visited = places_per_token(nodes, *routing)
    ranks_visited = places_per_token(num_ranks, *routing)
    transport, row_bytes = transport_of(hardware, shape), shape.hidden * DTYPES[shape.dtype]

    # Rows on the network and on NVLink: those of tokens, and all that are sent.
    tokens, slots, num_chunks = shape.tokens, shape.max_tokens, 1
    if transport in FORWARDS:
        # A token enters a node at the GPU of its own index, which needs no NVLink for itself.
        copies = nodes_visited * (nodes - 1) / nodes, ranks_visited * (per_node - 1) / per_node
    else:
        copies = ranks_visited * (nodes - 1) / nodes, ranks_visited * (per_node - 1) / num_ranks
    wire = routed = tokens * copies[0], tokens * copies[1]
    if transport in FORWARDS:
        num_chunks, chunk_tokens = cut(slots or tokens, row_bytes, shape.top_k, nodes, per_node)
        if slots:
            wire = (nodes - 1) * num_chunks * chunk_tokens, routed[1]
    elif transport == "collective" and slots:
        wire = (num_ranks - per_node) * slots, (per_node - 1) * slots
    padding = max(wire[0] - routed[0], 0), max(wire[1] - routed[1], 0)

    if shape.mode == "low_latency":
        num_routes = float(tokens * shape.top_k)
        logical = (num_routes, 0.0) if nodes > 1 else (0.0, num_routes)
    else:
        logical = tokens * nodes_visited if nodes > 1 else 0.0, tokens * ranks_visited

    def on_links(rows: tuple[float, float], size: int, memory: float = 0) -> Traffic:
        return Traffic(rows[0] * size, rows[1] * size, memory)

    sent = fp8_row_bytes(shape.hidden) if shape.dtype == "fp8" else row_bytes
    return Prediction(
        transport,
        num_chunks,
        nodes_visited,
        ranks_visited,
        dispatch=on_links(wire, sent, tokens * (row_bytes + shape.top_k * sent)),
        combine=on_links(wire, row_bytes, tokens * (1 + shape.top_k) * row_bytes),
        logical_dispatch=on_links(logical, sent),
        logical_combine=on_links(logical, row_bytes),
        dispatch_padding=on_links(padding, sent),
        combine_padding=on_links(padding, row_bytes),
    )


def link_floors_us(hardware: Hardware, traffic: Traffic) -> dict[str, float]:
    return {
        link: size / hardware.gb_per_s[link] / 1e3 if size else 0.0
        for link, size in asdict(traffic).items()
    }


def judge(
    hardware: Hardware,
    traffic: Traffic,
    measured_us: float | None = None,
    fixed_us: float = KERNEL_US,
) -> Verdict:
    """The links work at the same time, so the slowest alone sets the floor."""
    floors = link_floors_us(hardware, traffic)
    link = max(floors, key=floors.__getitem__)
    floor = floors[link]
    limit = f"{LINK_NAMES[link]} sets a floor of {show_number(floor)} µs"
    if not measured_us:
        return Verdict(floor, link, floors, None, limit)

    efficiency = floor / measured_us
    if efficiency > _TIMING_ERROR:
        word = "impossible"
        advice = "check the rates, the shape and the routing given, and that the time is in µs"
    elif efficiency >= _NEAR_THE_FLOOR:
        word, advice = "expected", "only fewer bytes or faster hardware would gain much"
    elif measured_us - floor <= fixed_us:
        word, advice = "expected", "the rest is a call's fixed cost, which the floor leaves out"
    elif efficiency >= _ORDINARY:
        word, advice = "fair", "more SMs or more even routing may gain some"
    elif link == "network":
        word = "slow"
        advice = (
            f"{show_number(efficiency * (hardware.nic_gbps or 0))} Gb/s per GPU would carry this, "
            "so check each card's real rate and nearest GPU with ep-layers doctor"
        )
    else:
        word, advice = "slow", "look for too few SMs, a late rank or skewed routing"
    text = (
        f"{word}: {limit}, which is {efficiency:.2f} of the {show_number(measured_us)} µs "
        f"measured; {advice}"
    )
    return Verdict(floor, link, floors, efficiency, text)


def show_number(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:.3g}"
