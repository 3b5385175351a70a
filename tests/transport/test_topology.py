"""How nodes are found, and which transport follows from them."""

import contextlib
import itertools
import logging
from logging import INFO, WARNING
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers import kernels
from ep_layers.transport.hardware import nvlink, topology
from ep_layers.transport.peer import window
from tests.backends import AT_2X2, on, on_ranks, on_rows, row
from tests.dispatcher.judging import judge, judge_results
from tests.dispatcher.mistakes import assert_same_error
from tests.reference import Case, World
from tests.tools.nodes import Node, Seat, seats_on, survey_of
from tests.transport.scenarios import fresh_trip
from tests.trip import LOW_LATENCY, Trip, caught, make_dispatcher


def _nodes(hosts, domains=None, unlinked=None):
    gpus = [
        {"domain": domain, "unlinked": (unlinked or {}).get(rank, [])}
        for rank, domain in enumerate(domains or hosts)
    ]
    return list(topology.possible_nodes(topology.Survey(hosts, gpus), None))


def test_hosts_are_nodes_whatever_the_order_of_their_ranks():
    assert _nodes([0, 0, 2, 2]) == [[[0, 1], [2, 3]]]
    assert _nodes([0, 1, 0, 1]) == [[[0, 2], [1, 3]]]


def test_an_nvlink_domain_or_a_machine_of_containers_is_tried_before_its_hosts():
    assert _nodes([0, 0, 2, 2], "aaaa") == [[[0, 1, 2, 3]], [[0, 1], [2, 3]]]
    assert _nodes([0, 1, 2, 3], "aabb") == [[[0, 1], [2, 3]], [[0], [1], [2], [3]]]


def test_a_host_splits_into_its_nvlink_islands():
    bridged = {0: [2, 3], 1: [2, 3], 2: [0, 1], 3: [0, 1]}
    assert _nodes([0] * 4, unlinked=bridged) == [[[0, 1], [2, 3]]]


def test_a_full_gpu_is_not_taken_for_a_wrong_build_and_is_tried_again():
    failures = [RuntimeError(f"loading: {why}") for why in ("out of memory", "no kernel image")]
    native = SimpleNamespace(load_kernels=mock.Mock(side_effect=[*failures, 0]))
    with (
        mock.patch.object(kernels, "extension", return_value=native),
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 9)),
    ):
        full, wrong, loaded = (kernels.load(torch.device("cuda", 100)) for _ in range(3))
    assert "free some" in full and "TORCH_CUDA_ARCH_LIST" not in full
    assert "TORCH_CUDA_ARCH_LIST=8.9" in wrong
    assert loaded is None


def test_one_missing_link_is_named():
    with pytest.raises(topology.Unsupported, match="between ranks 1 and 3"):
        _nodes([0] * 4, unlinked={1: [3], 3: [1]})


def _choose(env, case, **options):
    trip = fresh_trip(env, case, **options)
    with mock.patch.object(logging.Logger, "log", autospec=True) as log:
        error = caught(trip.run)
    calls = [call.args for call in log.call_args_list if call.args[0].name == "ep_layers"]
    messages = [f"{level} {message}" for _, level, _, message in calls]
    return error or (trip.result(), trip.dispatcher.transport, messages)


@on_rows(
    "case ranks_per_node transport words",
    row("cpu", Case(), None, "collective", f"{INFO} .* collective transport: ", id="one_node"),
    row("cpu peer", Case(), 2, "forwarding", f"{INFO} .* 2 nodes of 2", id="even"),
    row("cpu peer", Case(), 3, "collective", f"{WARNING} .* uneven, with 3, 1 ranks", id="uneven"),
    row("cpu peer", Case(), 1, "collective", f"{WARNING} .* no two ranks", id="single"),
    row("cpu peer", LOW_LATENCY, 2, "forwarding", f"{INFO} .* 2 nodes of 2", id="low_latency"),
    row("cpu", LOW_LATENCY, 3, "collective", f"{WARNING} .* uneven", id="low_latency-uneven"),
)
def test_auto_follows_ranks_per_node(ranks, monkeypatch, case, ranks_per_node, transport, words):
    monkeypatch.setattr(World, "num_hops", 3)
    outcomes = ranks.run(_choose, 4, case, transport="auto", ranks_per_node=ranks_per_node)
    results, names, logs = zip(*outcomes, strict=True)
    assert names == (transport,) * 4
    pytest.LineMatcher(logs[0]).re_match_lines([words])
    World(case, 4).compare(results)


PEER, UNEVEN = {"transport": "peer"}, {"transport": "forwarding", "ranks_per_node": 3}


@on_rows(
    "size case options word",
    row("cpu", 4, Case(), UNEVEN, "uneven", id="uneven"),
    row("cpu cpu-2x2", 2, Case(), PEER, "CPU", id="cpu"),
    row("peer", 2, Case(dtype=torch.float64), PEER, "float64", id="fp64"),
    row("peer", 2, Case(local_experts=8193), PEER, "16384", id="experts"),
    row("peer", 2, LOW_LATENCY.but(local_experts=2049), PEER, "4096", id="low_latency-experts"),
)
def test_a_transport_that_was_asked_for_never_falls_back(ranks, size, case, options, word):
    assert_same_error(ranks.run(_choose, size, case, **options), ep.InvalidInput, [word])


@on_ranks(4, "cpu peer")
@pytest.mark.parametrize(
    ("hosts", "nodes"), [("abab", [[0, 2], [1, 3]]), ("abba", [[0, 3], [1, 2]])]
)
def test_detected_nodes_need_not_be_runs_of_ranks(env, hosts, nodes):
    """Only the ranks of one host can reach each other's Unix sockets."""
    case = Case(top_k=3, routing="holes", alignment=2)
    asked = iter(range(env.num_ranks))
    answers = topology._answers

    def within_host(name):
        return hosts[next(asked)] == hosts[env.rank] and answers(name)

    transport = "auto" if env.device.type == "cuda" else "forwarding"
    with (
        mock.patch.object(topology, "_answers", within_host),
        mock.patch.object(topology, "_machine", return_value=hosts[env.rank]),
        mock.patch.object(nvlink, "read_fabric", return_value=nvlink.Fabric()),
    ):
        trip = Trip(env, case, make_dispatcher(env, case, transport=transport)).run()
    judge(env, trip, num_hops=3)
    assert (trip.dispatcher.transport, trip.dispatcher._connection.nodes) == ("forwarding", nodes)


@contextlib.contextmanager
def _fake_gpus(seats, max_ranks):
    limits = SimpleNamespace(MAX_RANKS=max_ranks, MAX_EXPERTS=64, MAX_PUSHED_EXPERTS=64)
    with (
        mock.patch.object(topology, "survey", return_value=survey_of(seats)),
        mock.patch.object(topology, "kernels", SimpleNamespace(extension=lambda: limits)),
    ):
        yield


@on_ranks(4, "cpu")
def test_all_ranks_forward_between_the_hosts_of_too_large_a_domain(env):
    with _fake_gpus(seats_on([Node(cluster=1), Node(cluster=1)], 2), max_ranks=3):
        trip = Trip(env, Case(), make_dispatcher(env, Case(), transport="forwarding")).run()
    judge(env, trip, num_hops=3)
    assert trip.dispatcher._connection.nodes == [[0, 1], [2, 3]]


def _on_rails(env, case, hosts, slots):
    """Rank r has GPU `slots[r]` of its host. On a GPU only the PCI addresses are made up."""
    if env.device.type == "cuda":
        real, options = topology.describe_gpu, {}
        made_up = {"pci": [0, slots[env.rank], 0]}
        patch = mock.patch.object(topology, "describe_gpu", lambda *given: real(*given) | made_up)
    else:
        seats = [Seat(Node(serial=ord(h)), slot) for h, slot in zip(hosts, slots, strict=True)]
        patch, options = _fake_gpus(seats, max_ranks=8), {"ranks_per_node": None}
    with patch:
        dispatcher = make_dispatcher(env, case, **options)
        result = Trip(env, case, dispatcher).run().result()
    return result, dispatcher._connection.transport._map.relays, dispatcher.window_bytes


RAILS = [  # each rank's host and GPU
    ("aabb", (0, 1, 1, 0)),
    ("aabb", (1, 0, 0, 1)),
    ("aaaabbbb", (2, 0, 3, 1, 7, 4, 5, 6)),
    ("abcbca", (1, 0, 1, 1, 0, 0)),
]


@on(AT_2X2)
def test_relays_are_paired_by_pci_order_and_the_results_stay(ranks):
    case = Case(tokens=(23, 4, 0, 9), top_k=3, routing="holes", alignment=2)
    cases = case, case.but(spare_rows=2)
    for (hosts, slots), case in itertools.product(
        RAILS[:2] if ranks.forwards_on_gpu else RAILS, cases
    ):
        size = len(hosts)
        results, relays, windows = zip(*ranks.run(_on_rails, size, case, hosts, slots), strict=True)
        rails = [
            sum(hosts[other] == hosts[r] and slots[other] < slots[r] for other in range(size))
            for r in range(size)
        ]
        assert list(relays) == [[r for r in range(size) if rails[r] == rail] for rail in rails]
        assert all(windows) == ranks.forwards_on_gpu
        World(case, size).compare(results)


@on_ranks(4, "nccl-2x2")
def test_nodes_that_cannot_map_go_on_with_the_collective_transport_alone(env):
    trip = fresh_trip(env, Case(), transport="auto")
    with mock.patch.object(window._Mailslot, "receive", side_effect=OSError("no way")):
        judge(env, trip.run())
    held = trip.dispatcher._connection.group.transports.values()
    assert [each.name for each in held] == ["collective"]


@on_ranks(8, "peer")
def test_a_sound_machine_gets_the_peer_transport_and_no_warning(env):
    assert nvlink.linked_by_cuda(0, 99) is None  # there is no such GPU
    result, transport, (message,) = _choose(env, Case(), transport="auto")
    judge_results(env, [Case()], [result])
    assert transport == "peer"
    assert message.startswith(f"{INFO} ep_layers uses the peer transport: ")
