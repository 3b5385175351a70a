"""On made-up clusters: the transport, the SMs and the one warning, where NVLink is lost or not."""

import logging
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.transport import selection
from ep_layers.transport.hardware import topology
from ep_layers.transport.peer.window import CannotMap
from tests.tools.nodes import Node, Seat, seats_on, survey_of

H100 = Node()
GB200 = Node(name="NVIDIA GB200", capability=(10, 0), megabytes=0, cluster=1)
NO_IMEX, OTHER_RACK = replace(GB200, has_imex=False), replace(GB200, cluster=2)
PCIE = Node(name="NVIDIA H100 PCIe", island=1, denies=("links",))
SILENT = Node(denies=("links", "p2p"))


class Cluster:
    """Rank 0's choices. Mapping fails where the driver's would."""

    def __init__(self, seats, imex_runs=True):
        self.seats, self.found, self.imex_runs = seats, survey_of(seats), imex_runs
        self.group = SimpleNamespace(
            rank=0, size=len(seats), transports={}, unmappable={}, logged=set(), diagnostics=set()
        )

    def map(self, nodes):
        for node in nodes:
            seats = [self.seats[rank] for rank in node]
            by_fabric = len({self.found.hosts[rank] for rank in node}) > 1
            has_imex = self.imex_runs and all(s.node.cluster and s.node.has_imex for s in seats)
            if seats[0].sees == "cgroup" or (by_fabric and not has_imex):
                raise CannotMap("rank 0 cannot map")

    def choose(self, mode="normal", nccl_error=None, **given):
        def peer(*arguments):
            self.map([range(len(self.seats))])
            return SimpleNamespace(name="peer")

        def forwarding(rendezvous, device, nodes, timeout):
            made = mock.Mock(users=(), map_node=lambda *_: self.map(nodes))
            made.name = "forwarding"
            return made

        limits = SimpleNamespace(MAX_RANKS=128, MAX_EXPERTS=4096, MAX_PUSHED_EXPERTS=4096)
        rendezvous = SimpleNamespace(group=self.group, exchange=lambda v, _: [v] * self.group.size)
        defaults = {"transport": "auto", "ranks_per_node": None, "num_sms": None}
        options = SimpleNamespace(mode=mode, num_experts=8, timeout=1, **defaults | given)
        self.group.transports.clear()
        with (
            mock.patch.object(topology, "survey", return_value=self.found),
            mock.patch.object(topology, "kernels", SimpleNamespace(extension=lambda: limits)),
            mock.patch.object(
                selection.CollectiveTransport, "__init__", return_value=None, side_effect=nccl_error
            ),
            mock.patch.multiple(
                selection,
                LendingTransport=mock.Mock(side_effect=peer),
                LowLatencyTransport=mock.Mock(side_effect=peer),
                CudaForwarding=forwarding,
            ),
        ):
            return selection.choose(rendezvous, options, torch.device("cuda", 0), float64=False)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def case(name, seats, transport, size, sms, code=None, words=None):
    return pytest.param(seats, transport, size, sms, code, words, id=name)


@pytest.mark.parametrize(
    ("seats", "transport", "size", "sms", "code", "words"),
    [
        case("h100", seats_on([H100]), "peer", 8, 16),
        case("h800", seats_on([Node(nvlinks=dict.fromkeys(range(8), 8))]), "peer", 8, 8),
        case("a100", seats_on([Node(capability=(8, 0), denies=("init",))]), "peer", 8, 10,
             "nvml_restricted", "NVIDIA_DRIVER_CAPABILITIES"),
        case("ray", seats_on([H100] * 2, sees="own"), "forwarding", 8, 16),
        case("bridges", seats_on([Node(name="NVIDIA H100 NVL", island=2)]), "forwarding", 2, 16),
        case("gb200", seats_on([GB200] * 4, 4), "peer", 16, 30),
        case("two_racks", seats_on([GB200] * 2 + [OTHER_RACK] * 2, 4), "forwarding", 8, 30),
        case("one_tray_no_imex", seats_on([NO_IMEX], 4), "peer", 4, 30),
        case("shared_in_a_vm", [Seat(replace(SILENT, off_fabric=(0,)), 0, "own")] * 8,
             "peer", 8, 16),
        case("cgroups", seats_on([H100] * 2, sees="cgroup"), "collective", 8, 16,
             "gpus_hidden", "use --gpus-per-node"),
        case("no_imex", seats_on([GB200, NO_IMEX], 4), "forwarding", 4, 30,
             "no_imex", "on rank 4 and 3 more, there is no IMEX channel"),
        case("36_and_28", seats_on([GB200] * 9 + [OTHER_RACK] * 7, 4), "forwarding", 4, 30,
             "uneven_nodes", "from 28 to 36"),
        case("too_large", seats_on([GB200] * 17), "forwarding", 8, 30, None, "ranks_per_node"),
        case("uneven_hosts", seats_on([H100] * 2)[:12], "collective", 8, 16,
             "uneven_nodes", "--ntasks-per-node"),
        case("off_fabric", seats_on([replace(GB200, off_fabric=(0, 1))] * 2, 2), "forwarding",
             2, 30, "fabric", "nvidia-fabricmanager"),
        case("containers", [Seat(H100, gpu, container=gpu // 4) for gpu in range(8)],
             "forwarding", 4, 16, "containers_apart", "one container"),
        case("links_down", seats_on([Node(nvlinks={4: 12})]), "peer", 8, 16,
             "nvlink_down", "on rank 4, the GPU has 12"),
        case("all_on_gpu_0", [Seat(H100, 0)] * 8, "peer", 8, 16, "gpu_shared", "set_device"),
        *(
            case(f"nvml_{'_'.join(denies)}_{sees}", seats_on([Node(denies=denies)], sees=sees),
                 "peer", 8, 16, "nvml_restricted", "nvidia-smi nvlink --status")
            for denies in [("links",), ("links", "p2p"), ("links", "says_no"), ("p2p",), ("init",)]
            for sees in ["all", "own"]
        ),
        case("nvml_silent_on_islands", seats_on([replace(SILENT, island=4)]), "forwarding", 4, 16,
             "nvml_restricted", "inferred"),
        *(
            case(f"pcie_{sees}", seats_on([PCIE], sees=sees), "collective", 1, 4, None, "no two")
            for sees in ["all", "own", "cgroup"]
        ),
    ],
)  # fmt: skip
def test_the_best_path_is_taken_and_a_loss_is_told_once(
    caplog, monkeypatch, seats, transport, size, sms, code, words
):
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    cluster = Cluster(seats)
    for _ in range(2):
        chosen = cluster.choose()
        assert (chosen.transport.name, len(chosen.nodes[0])) == (transport, size)
        assert list(cluster.group.transports.values()) == [chosen.transport]
    assert cluster.found.gpus[0]["link_sms"] == sms
    assert [p.code for p in cluster.group.diagnostics] == ([code] if code else [])
    assert [words in message for message in warnings(caplog)] == ([True] if words else [])


def test_a_second_mode_does_not_repeat_the_warning(caplog):
    cluster = Cluster(seats_on([SILENT]))
    assert [cluster.choose(mode).transport.name for mode in ("normal", "low_latency")] == [
        "peer"
    ] * 2
    assert len(warnings(caplog)) == 1


def test_the_options_that_the_warning_names_end_it(caplog):
    assert Cluster(seats_on([SILENT])).choose(num_sms=16, ranks_per_node=8).transport.name == "peer"
    assert not warnings(caplog)


def test_low_latency_mode_warns_when_it_loses_its_domain(caplog):
    cluster = Cluster(seats_on([GB200] * 2, 4), imex_runs=False)
    assert cluster.choose("low_latency").transport.name == "forwarding"
    [message] = warnings(caplog)
    assert "IMEX does not share" in message and "nvidia-imex-ctl" in message


def test_the_warning_comes_before_nccl_can_fail_for_the_same_cause(caplog):
    cluster = Cluster(seats_on([H100], sees="cgroup"))
    with pytest.raises(RuntimeError, match="ordinal"):
        cluster.choose(nccl_error=RuntimeError("invalid device ordinal"))
    assert "--gpus-per-node" in warnings(caplog)[0]


def test_a_named_transport_raises_with_the_fix():
    with pytest.raises(ep.InvalidInput, match="use --gpus-per-node"):
        Cluster(seats_on([H100], sees="cgroup")).choose(transport="peer")
    with pytest.raises(ep.InvalidInput, match="several NVLink domains"):
        Cluster(seats_on([H100] * 2)).choose(transport="peer")


def test_rails_follow_pci_order_on_each_host_of_a_domain():
    a, b, c, d = (replace(GB200, serial=i, cluster=1 + i // 2) for i in range(4))
    places = [(a, 1), (b, 0), (a, 0), (b, 1), (c, 0), (c, 1), (d, 1), (d, 0)]
    chosen = Cluster([Seat(*place) for place in places]).choose()
    assert chosen.nodes == [[2, 0, 1, 3], [4, 5, 7, 6]] and "PCI order" in chosen.reason
