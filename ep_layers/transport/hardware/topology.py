"""Which ranks form a node: those whose GPUs can map each other's memory over NVLink."""

import collections
import contextlib
import os
import secrets
import socket
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch

from ep_layers import kernels
from ep_layers.errors import EPError
from ep_layers.transport.group.rendezvous import Rendezvous
from ep_layers.transport.hardware import nvlink
from ep_layers.transport.peer import sm_count

Nodes = list[list[int]]


class Device(TypedDict):
    """What a rank can tell of its GPU alone."""

    uuid: str
    name: str
    pci: list[int]  # domain, bus and device
    machine: str  # the same in all containers of a machine
    domain: str  # its NVLink domain, if that can have several hosts; otherwise its machine
    links: int | None  # the NVLinks that are up, if NVML says
    is_off_fabric: bool
    has_imex: bool
    unsupported_reason: str | None  # why our kernels cannot run on it


class Reach(TypedDict):
    """What a rank can tell once it knows the other ranks' GPUs."""

    host: int  # the lowest rank that can pass this one a file descriptor
    unlinked: list[int]  # the ranks of its machine that it reaches only over PCIe
    hidden: list[int]  # those whose GPUs it may not open
    is_guessed: bool  # it seems to have NVLink, of which NVML says too little
    has_spare: bool  # it sees a GPU that no rank uses, and is not meant to share its own
    link_sms: int  # the default num_sms


class Gpu(Device, Reach):
    pass


class Survey(NamedTuple):
    hosts: list[int]  # as in Gpu
    gpus: list[Gpu]  # empty on CPU


class Unsupported(Exception):
    """Raised on all ranks, with why a transport cannot serve them."""


def survey(rendezvous: Rendezvous, device: torch.device, timeout: float) -> Survey:
    """Names say little: containers share a machine but not its sockets, or the reverse."""
    gpu = describe_gpu(device.index, kernels.load(device)) if device.type == "cuda" else None
    rank, name = rendezvous.group.rank, f"\0ep_layers-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        with contextlib.suppress(OSError):  # then this rank is a host of its own
            listener.bind(name)
            listener.listen(rendezvous.group.size)
        names, gpus = zip(*rendezvous.exchange([name, gpu], timeout), strict=True)
        host = next((r for r in range(rank) if _answers(names[r])), rank)
        reach = {"host": host} if gpu is None else find_reach(gpus, rank, host)
        found = rendezvous.exchange(reach, timeout)
    gpus = () if gpu is None else gpus
    return Survey([f["host"] for f in found], [g | f for g, f in zip(gpus, found, strict=False)])


def _answers(name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(name) == 0


def _machine() -> str:
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text().strip() if boot_id.exists() else socket.gethostname()


def _visible_gpus() -> dict[str, int]:
    """CUDA's index of each, by UUID."""
    indices = range(torch.cuda.device_count())
    return {f"GPU-{torch.cuda.get_device_properties(index).uuid}": index for index in indices}


def describe_gpu(index: int, unsupported_reason: str | None) -> Device:
    gpu: Any = torch.cuda.get_device_properties(index)  # its stub lacks the PCI address
    uuid, machine = f"GPU-{gpu.uuid}", _machine()
    handle = nvlink.find_gpu(uuid)
    fabric = nvlink.Fabric() if handle is None else nvlink.read_fabric(handle)
    return Device(
        uuid=uuid,
        name=gpu.name,
        pci=[gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id],
        machine=machine,
        domain=fabric.clique or machine,
        links=None if handle is None else nvlink.count_links(handle),
        is_off_fabric=fabric.is_off,
        has_imex=nvlink.has_imex_channel(),
        unsupported_reason=unsupported_reason,
    )


def find_reach(gpus: Sequence[Device], rank: int, host: int) -> Reach:
    """NVML is asked first, then CUDA. If neither can tell, the GPU's own links or model decide."""
    own, visible = gpus[rank], _visible_gpus()
    index, links, uuids = visible[own["uuid"]], own["links"], [gpu["uuid"] for gpu in gpus]
    properties = torch.cuda.get_device_properties(index)
    capability, handle = (properties.major, properties.minor), nvlink.find_gpu(own["uuid"])
    is_likely = sm_count.is_usually_linked(own["name"], capability) if links is None else links > 0
    unlinked, hidden, is_guessed = [], [], False
    for other, gpu in enumerate(gpus):
        if gpu["machine"] != own["machine"] or gpu["uuid"] == own["uuid"]:
            continue
        peer = None if handle is None else nvlink.find_gpu(gpu["uuid"])
        said = None if peer is None else nvlink.linked_by_nvml(handle, peer)
        # A restricted NVML may also deny a link that is there.
        is_linked = said if said or links is not None else None
        if is_linked is None and gpu["uuid"] in visible:
            is_linked = nvlink.linked_by_cuda(index, visible[gpu["uuid"]])
        if not (is_likely if is_linked is None else is_linked):
            unlinked.append(other)
        elif handle is not None and peer is None and gpu["uuid"] not in visible:
            hidden.append(other)
        else:
            is_guessed |= links is None or said is None

    usual_links, rate = sm_count.usual_links(capability)
    if uuids.count(own["uuid"]) > 1:  # they use no link, and get the count for the usual ones
        links = usual_links
    else:
        domain = [r for r, gpu in enumerate(gpus) if gpu["domain"] == own["domain"]]
        links = links or (usual_links if set(domain) - {rank, *unlinked} else 0)
        rate = (handle is not None and nvlink.read_link_rate(handle)) or rate
    return Reach(
        host=host,
        unlinked=unlinked,
        hidden=hidden,
        is_guessed=is_guessed,
        # NCCL lets ranks share a GPU only with this variable, so it shows that they mean to.
        has_spare=bool(visible.keys() - set(uuids)) and "NCCL_HOSTID" not in os.environ,
        link_sms=sm_count.sms_to_fill(links * rate),
    )


def group_by(keys: Sequence[Hashable]) -> Nodes:
    nodes = collections.defaultdict(list)
    for rank, key in enumerate(keys):
        nodes[key].append(rank)
    return list(nodes.values())


def possible_nodes(found: Survey, ranks_per_node: int | None) -> Iterator[Nodes]:
    """The ways to form nodes, the largest first. Only mapping memory shows whether one works."""
    if ranks_per_node is not None:
        yield group_by([rank // ranks_per_node for rank in range(len(found.hosts))])
    elif not found.gpus:
        yield group_by(found.hosts)
    else:
        by_domain = _islands(group_by([gpu["domain"] for gpu in found.gpus]), found.gpus)
        yield by_domain
        if (by_host := _islands(group_by(found.hosts), found.gpus)) != by_domain:
            yield by_host


def _islands(nodes: Nodes, gpus: list[Gpu]) -> Nodes:
    """Split `nodes` into parts within which every two GPUs have NVLink."""
    reach = {
        rank: frozenset(r for r in node if rank not in gpus[r]["unlinked"])
        - set(gpus[rank]["unlinked"])
        for node in nodes
        for rank in node
    }
    for rank, island in sorted(reach.items()):
        for other in sorted(island):
            if apart := island - reach[other]:
                raise Unsupported(
                    f"there is no NVLink between ranks {other} and {min(apart)}, though rank "
                    f"{rank} has it to both; see nvidia-smi topo -m"
                )
    return group_by([reach[rank] for rank in range(len(gpus))])


def in_pci_order(nodes: Nodes, gpus: list[Gpu]) -> Nodes:
    """Each node's ranks by machine and PCI address, so that equal places share a network rail."""
    if not gpus:
        return nodes
    first = {gpu["machine"]: rank for rank, gpu in reversed(list(enumerate(gpus)))}
    keys = [(first[gpu["machine"]], gpu["pci"]) for gpu in gpus]
    return [sorted(node, key=keys.__getitem__) for node in nodes]


def require_kernels(gpus: list[Gpu]) -> None:
    for rank, gpu in enumerate(gpus):
        if gpu["unsupported_reason"]:
            raise Unsupported(f"on rank {rank}, {gpu['unsupported_reason']}")


def require_fit(num_ranks: int, num_experts: int, low_latency: bool) -> None:
    limits = kernels.extension()
    if num_ranks > limits.MAX_RANKS:
        raise Unsupported(
            f"a node has {num_ranks} ranks and the kernels take {limits.MAX_RANKS}; ranks_per_node "
            "can cut it into a few large ones"
        )
    most = limits.MAX_PUSHED_EXPERTS if low_latency else limits.MAX_EXPERTS
    if num_experts > most:
        raise Unsupported(f"there are {num_experts} experts and this mode's kernels take {most}")


def num_sharing(gpus: list[Gpu], rank: int) -> int:
    """How many ranks draw on the SMs of this rank's GPU, itself included."""
    return sum(gpu["uuid"] == gpus[rank]["uuid"] for gpu in gpus)


def refuse_capture(what: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise EPError(
            f"{what} waits for the host, so it cannot be captured in a CUDA graph; set "
            "max_tokens_per_rank and max_recv_rows, and warm up with the same calls first"
        )
