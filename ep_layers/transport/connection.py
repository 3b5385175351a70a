"""One Dispatcher's state. In its first call, the ranks compare options and pick a transport."""

import contextlib
import dataclasses
import hashlib
import socket
import weakref
from collections.abc import Hashable
from typing import Any, TypedDict

import torch

from ep_layers import kernels
from ep_layers.errors import EPError, InvalidInput
from ep_layers.transport import checking, memory
from ep_layers.transport.base import Options, Request, Transport
from ep_layers.transport.caller import Caller, CallSite, require_same_layer
from ep_layers.transport.constants import Constants
from ep_layers.transport.group import routing_recorder
from ep_layers.transport.group.deadlock import LOST
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.group.state import GroupState
from ep_layers.transport.hardware import topology
from ep_layers.transport.header import CALLER, DTYPES, SAME_ORDER, Header, Operation, find_mismatch
from ep_layers.transport.selection import choose
from ep_layers.transport.stats import TransferStats

_MAX_REQUESTS = 128  # for each layer


class _Offer(TypedDict):
    """What a rank tells the others in a Dispatcher's first call."""

    x: str  # for errors
    device: str | None
    float64: bool
    memory: tuple[int, str] | None
    max_tokens: int
    max_rows: int
    host: str
    record: dict[str, Any] | None


class Connection:
    """Held by a Dispatcher and by the autograd nodes of its calls."""

    def __init__(self, group: GroupState, options: Options) -> None:
        group.num_dispatchers += 1
        self.group = group
        self.stats = TransferStats(options.num_experts // group.size)
        self.options, self.constants = options, Constants()
        self.requests: dict[Hashable, Request] = {}  # of the calls that have passed their checks
        self.transport: Transport | None = None
        self.reason = ""  # why that transport
        self.nodes: topology.Nodes | None = None  # where the choice depended on them
        self.metered_nodes: topology.Nodes = []  # those by which bytes are counted
        # The layers that the ranks have met on, each with a number that is the same on all.
        self.layers: weakref.WeakKeyDictionary[Caller, int] = weakref.WeakKeyDictionary()
        self._ordinal = group.num_dispatchers
        self._closed = False

    def live(self) -> Transport | None:
        """The transport, if connected. Raises if this Dispatcher may no longer be used."""
        if self._closed:
            raise EPError("this Dispatcher is closed; close it after its last backward pass")
        self.group.raise_if_ended(self._ordinal)
        return self.transport

    def raise_if_ended(self) -> None:
        self.group.raise_if_ended(self._ordinal)

    def connected(self) -> Transport:
        if (transport := self.live()) is None:
            raise EPError(LOST)
        return transport

    def transport_for(self, x: object, site: CallSite | None = None) -> Transport:
        """The transport, connected on the device of `x` if this is the first call."""
        transport = self.live()
        if transport is None:
            return self._connect(x, site)
        # Alone, a Dispatcher can follow its model to another device or to float64.
        if self.group.size == 1 and isinstance(x, torch.Tensor):
            too_wide = x.dtype == torch.float64 and not transport.carries_float64
            if too_wide or x.device != transport.device:
                return self._connect(x, None)
        return transport

    def request(self, header: Header) -> Request:
        return Request(self.options, header, self.stats)

    def remember(self, key: Hashable, header: Header) -> Request:
        if len(self.requests) >= _MAX_REQUESTS * max(len(self.layers), 1):  # shapes never repeat
            self.requests.clear()
        request = self.requests[key] = self.request(header)
        return request

    def request_on_plan(
        self, operation: Operation, rows: torch.Tensor | None, flags: int, encoding: int = 0
    ) -> Request:
        """For a transfer along a saved plan, of rows that need no checks."""
        hidden, dtype = (0, DTYPES[0]) if rows is None else (rows.shape[1], rows.dtype)
        key = operation, hidden, dtype, flags, encoding
        if request := self.requests.get(key):
            return request
        header = Header(operation, hidden=hidden, dtype=DTYPES.index(dtype), flags=flags)
        header.encoding = encoding
        return self.remember(key, header)

    def request_for_numbers(self, request: Request) -> Request:
        """The same dispatch, of one 32-bit word for each token."""
        if (twin := self.requests.get(request)) is None:
            word = DTYPES.index(torch.float32)
            twin = self.remember(request, dataclasses.replace(request.header, hidden=1, dtype=word))
            twin.reader = request.reader
        return twin

    def set_num_sms(self, num_sms: int) -> None:
        """Ranks need not agree on the SM count, so it can change without a new connection."""
        if self.options.num_sms != num_sms:
            self.options = dataclasses.replace(self.options, num_sms=num_sms)
            self.requests.clear()

    def refuse(self, operation: Operation, error: EPError) -> None:
        """Fail the other ranks' next transfer with `error`, which this rank raises by itself."""
        if (transport := self.live()) is not None and self.group.size > 1:
            transport.refuse(self.request(Header(operation).refused(error, raised=True)))

    def abandon(self, site: CallSite, x: object, error: EPError, num_transfers: int) -> None:
        """As `refuse`, for the transfers that are left of a layer's call, and at least one."""
        if self.group.size > 1:
            with contextlib.suppress(RuntimeError):  # which would hide the cause
                self.transport_for(x, site)
                self.identify(site)
                for _ in range(num_transfers - 1):
                    self.refuse(Operation.COMBINE, error)
                # A dispatch that waits, so hosts that see the headers raise as this one does.
                self.refuse(Operation.DISPATCH, error)

    def disconnect(self) -> None:
        """The group has dropped its transports, so the next dispatch is a first call again."""
        self.transport = None
        self.requests.clear()

    def check(self) -> None:
        if not self._closed:
            self.raise_if_ended()
        checking.check(self.group, self.options.timeout)
        if not self._closed:
            self.raise_if_ended()

    def leave_block(self, exception: BaseException | None) -> None:
        """Close, and leave no error behind for other Dispatchers."""
        with contextlib.closing(self):
            try:
                self.raise_if_ended()
            except EPError:
                return  # nothing is in flight any more
            if exception is None:
                self.check()
            # The other ranks may never make the calls that this one has in flight.
            elif isinstance(exception, Exception) and checking.runs_dry(self.group):
                try:
                    self.check()
                except RuntimeError as error:
                    exception.add_note(f"ep_layers had an error pending: {error!r}")

    def read_stats(self) -> dict[str, Any]:
        if (transport := self.transport) is not None:
            on_gpu = transport.device.type == "cuda"
            if on_gpu and torch.cuda.is_current_stream_capturing():
                raise EPError("stats() waits for the GPU; call it outside the CUDA graph capture")
            if transport in self.group.transports.values():
                transport.settle(self.options.timeout)
            if on_gpu:  # a graph may replay our kernels on any stream
                torch.cuda.synchronize(transport.device)
        return self.stats.read()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        transport, held = self.transport, self.group.transports
        if transport is not None:
            transport.users.discard(self)
            key = (transport.kind, transport.device)
            if held.get(key) is transport and not transport.users and transport.release():
                checking.note_release(self.group, held.pop(key), self.options.timeout)

    def identify(self, site: CallSite | None) -> tuple[int, str]:
        """A dispatch's Header.dispatcher, and what it stands for. A new layer meets the others."""
        options = self.options
        name = f"{CALLER} {options.number} (mode {options.mode})"
        if site is None or self.group.size == 1:
            return options.number, name
        caller, variant = site.caller, site.options
        if caller not in self.layers:
            rendezvous = Rendezvous(self.group, self._ordinal)
            self._meet(rendezvous, site, None)
            self.layers[caller] = rendezvous.number
        shown = "".join(f", with {option} {value}" for option, value in variant)
        digest = hashlib.sha256(f"{name} {self.layers[caller]} {shown}".encode()).digest()
        return int.from_bytes(digest[:8]) >> 1, f"{name} from its {caller.name}{shown}"

    def _meet(
        self, rendezvous: Rendezvous, site: CallSite | None, offer: _Offer | None
    ) -> list[_Offer]:
        """Every rank's `offer`, if all are in the same call of the same Dispatcher and layer."""
        options = self.options
        settings = {
            "num_experts": options.num_experts,
            "expert_alignment": options.expert_alignment,
            "mode": options.mode,
            "transport": options.transport,
            "ranks_per_node": options.ranks_per_node,
            "quantization": options.quantization,
            "dequantize": options.dequantize,
            "max_recv_rows": "unset" if options.max_recv_rows is None else "set",
        }
        which = f"{CALLER} {options.number}" if not offer else f"a new {CALLER}"
        layer = site and site.caller.describe(site)
        sent = rendezvous.exchange([settings, f"calls {which}", layer, offer], options.timeout)
        all_settings, calls, layers, offers = zip(*sent, strict=True)
        for name in settings:
            values = [f"has {name} {each[name]}" for each in all_settings]
            if error := find_mismatch(values, str, "build the Dispatcher alike on every rank"):
                raise error
        if error := find_mismatch(calls, str, SAME_ORDER):
            raise error
        require_same_layer(rendezvous, site, layers, options.timeout)
        return list(offers)

    def _connect(self, x: object, site: CallSite | None) -> Transport:
        """Meet the other ranks, on the device of the first call's `x`."""
        group, options = self.group, self.options
        device, dtype, shown = None, None, f"an object of type {type(x).__name__}"
        if isinstance(x, torch.Tensor):
            dtype, shown = x.dtype, f"a tensor on {x.device.type}"
            device = x.device if x.device.type in ("cpu", "cuda") else None
        if device is not None and device.type == "cuda":
            topology.refuse_capture("a Dispatcher's first call")
        rendezvous, site = Rendezvous(group, self._ordinal), site if group.size > 1 else None
        offer: _Offer = {
            "memory": None if device is None else memory.capacity(group.rank, device),
            "x": shown,
            "device": None if device is None else device.type,
            "max_tokens": options.max_tokens_per_rank or 0,
            "max_rows": options.max_recv_rows or 0,
            "float64": dtype == torch.float64,
            "host": socket.gethostname(),
            "record": routing_recorder.request(),
        }
        offers = self._meet(rendezvous, site, offer)
        device = self._agree_on_device(device, offers)
        for rank, wish in enumerate(offer["record"] for offer in offers):
            if wish is not None:
                recording = Rendezvous(group, self._ordinal, "the recording of a dispatch")
                group.recorder = routing_recorder.RoutingRecorder(
                    recording, rank, wish, options.num_experts
                )

        float64 = any(offer["float64"] for offer in offers)
        before = dict(group.transports)
        transport, self.reason, self.nodes = choose(rendezvous, options, device, float64)
        for key, old in before.items():
            if group.transports.get(key) is not old:
                checking.note_release(group, old, options.timeout)
        self.layers.clear()
        self.requests.clear()
        if site is not None:
            self.layers[site.caller] = rendezvous.number
        if self.transport is not None:
            self.transport.users.discard(self)
        transport.users.add(self)
        self.transport = transport
        self.stats = TransferStats(options.num_experts // group.size)
        self.metered_nodes = self.nodes or self._named_nodes([offer["host"] for offer in offers])
        own_node = next(node for node in self.metered_nodes if group.rank in node)
        totals = self.stats.connect(device, own_node)
        if totals.is_cuda:
            transport.kept.append(totals)
        self.options = dataclasses.replace(
            options,
            number=rendezvous.number,
            group_max_tokens=max(offer["max_tokens"] for offer in offers),
            group_min_rows=min(offer["max_rows"] for offer in offers),
            memory=min(memory.Capacity(*offer["memory"]) for offer in offers if offer["memory"]),
            use_tma=kernels.may_use_tma(),
        )
        return transport

    def _named_nodes(self, hosts: list[str]) -> topology.Nodes:
        """Where the choice of transport found no nodes, ranks_per_node or host names serve."""
        size = self.options.ranks_per_node
        keys = hosts if size is None else [rank // size for rank in range(len(hosts))]
        return topology.group_by(keys)

    def _agree_on_device(self, device: torch.device | None, offers: list[_Offer]) -> torch.device:
        """A rank whose x is unusable follows the others, and reports that in its header."""
        kinds = [offer["device"] for offer in offers]
        usual = next(filter(None, kinds), None)
        if usual is None:
            raise InvalidInput(f"rank 0 passed {offers[0]['x']} as x; pass a CPU or CUDA tensor")
        values = [f"has x on {kind or usual}" for kind in kinds]
        if error := find_mismatch(values, str, "use one kind of device on every rank"):
            raise error
        if device is None and usual == "cuda":
            return torch.device("cuda", torch.cuda.current_device())
        return device or torch.device("cpu")
