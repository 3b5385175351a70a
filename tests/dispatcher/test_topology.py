"""How nodes are found, and which transport follows from them."""

import contextlib
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers import kernels
from ep_layers.transport import choice, topology
from tests.dispatcher.trip import LOW_LATENCY, Trip, caught, make_dispatcher
from tests.reference import Case, World


def _nodes(hosts, domains=None, unlinked=None, unread=None):
    gpus = [
        {"domain": domain, "unlinked": (unlinked or {}).get(rank, []), "unread": unread}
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


def test_one_missing_link_or_an_unreadable_state_is_named():
    with pytest.raises(topology.Unusable, match="between ranks 1 and 3"):
        _nodes([0] * 4, unlinked={1: [3], 3: [1]})
    with pytest.raises(topology.Unusable, match="no driver"):
        _nodes([0] * 4, unread="no driver")


def _choose(env, case, **options):
    dispatcher = make_dispatcher(env, case, ep_group=env.fresh_group(), **options)
    trip = Trip(env, case, dispatcher)
    with mock.patch.object(logging.Logger, "log", autospec=True) as log:
        error = caught(trip.run)
        messages = [f"{call.args[1]} {call.args[3]}" for call in log.call_args_list]
    return error or (trip.result(), dispatcher.transport, messages)


@pytest.mark.backends("cpu", "peer")
@pytest.mark.parametrize(
    ("case", "ranks_per_node", "transport", "words"),
    [
        (Case(), 2, "forwarding", f"{logging.INFO} .* 2 nodes of 2"),
        (Case(), 3, "collective", f"{logging.WARNING} .* uneven, with 3, 1 ranks"),
        (Case(), 1, "collective", f"{logging.WARNING} .* no two ranks"),
        (LOW_LATENCY, 2, "collective", f"{logging.INFO} .* low-latency mode spans 2 nodes"),
    ],
    ids=["even", "uneven", "single", "low_latency"],
)
def test_auto_follows_ranks_per_node(ranks, monkeypatch, case, ranks_per_node, transport, words):
    monkeypatch.setattr(World, "num_hops", 3)
    outcomes = ranks.run(_choose, 4, case, transport="auto", ranks_per_node=ranks_per_node)
    results, names, logs = zip(*outcomes, strict=True)
    assert names == (transport,) * 4
    pytest.LineMatcher(logs[0]).re_match_lines([words])
    World(case, 4).compare(results)


@pytest.mark.backends("cpu")
def test_forwarding_asked_for_by_name_refuses_uneven_nodes(ranks):
    for error in ranks.run(_choose, 4, Case(), transport="forwarding", ranks_per_node=3):
        assert error.kind is ep.InvalidInput
        assert "uneven" in error.message


def _on_hosts(env, case, hosts):
    """Only the ranks of one host can reach each other's Unix sockets."""
    asked = iter(range(env.num_ranks))
    answers = topology._answers

    def within_host(name):
        return hosts[next(asked)] == hosts[env.rank] and answers(name)

    transport = "auto" if env.device.type == "cuda" else "forwarding"
    with (
        mock.patch.object(topology, "_answers", within_host),
        mock.patch.object(topology, "_fabric_of", return_value=hosts[env.rank]),
    ):
        dispatcher = make_dispatcher(env, case, transport=transport)
        result = Trip(env, case, dispatcher).run().result()
    return result, dispatcher.transport, dispatcher._link.nodes


@pytest.mark.backends("cpu", "peer")
@pytest.mark.parametrize(
    ("hosts", "nodes"), [("abab", [[0, 2], [1, 3]]), ("abba", [[0, 3], [1, 2]])]
)
def test_detected_nodes_need_not_be_runs_of_ranks(ranks, monkeypatch, hosts, nodes):
    monkeypatch.setattr(World, "num_hops", 3)
    case = Case(top_k=3, routing="holes", alignment=2)
    results, *found = zip(*ranks.run(_on_hosts, 4, case, hosts), strict=True)
    assert found == [("forwarding",) * 4, (nodes,) * 4]
    World(case, 4).compare(results)


@contextlib.contextmanager
def _fake_gpus(hosts, domains):
    """One letter a rank for each. The kernels take nodes of 3 ranks."""
    gpus = [{"domain": each, "obstacle": None, "unlinked": [], "unread": None} for each in domains]
    limits = SimpleNamespace(MAX_RANKS=3, MAX_EXPERTS=64, MAX_PUSHED_EXPERTS=64)
    with (
        mock.patch.object(topology, "survey", return_value=topology.Survey(hosts, gpus)),
        mock.patch.object(topology, "kernels", SimpleNamespace(extension=lambda: limits)),
        mock.patch.object(choice.ForwardingTransport, "map_node"),
    ):
        yield


def _on_one_large_domain(env, case):
    with _fake_gpus("aabb", "xxxx"):
        dispatcher = make_dispatcher(env, case, transport="forwarding")
        return Trip(env, case, dispatcher).run().result(), dispatcher._link.nodes


@pytest.mark.backends("cpu")
def test_all_ranks_forward_between_the_hosts_of_too_large_a_domain(ranks, monkeypatch):
    monkeypatch.setattr(World, "num_hops", 3)
    results, nodes = zip(*ranks.run(_on_one_large_domain, 4, Case()), strict=True)
    assert nodes == ([[0, 1], [2, 3]],) * 4
    World(Case(), 4).compare(results)


@pytest.mark.parametrize(
    ("hosts", "domains", "mode", "transport", "sizes", "reasons"),
    [
        ("aabbcc", "xxxxyy", "normal", "forwarding", [2, 2, 2], ["3 nodes of 2", "with 4, 2 "]),
        ("aabb", "xxxx", "normal", "forwarding", [2, 2], ["2 nodes of 2", "has 4 ranks"]),
        ("aaab", "xxxx", "normal", "collective", [4], ["with 3, 1 ", "has 4 ranks"]),
        ("aabb", "xxxx", "low_latency", "collective", [4], ["spans 2 nodes", "has 4 ranks"]),
    ],
    ids=["uneven", "large", "neither", "low_latency"],
)
def test_auto_tries_the_hosts_of_an_unusable_domain(
    caplog, hosts, domains, mode, transport, sizes, reasons
):
    group = SimpleNamespace(rank=0, size=len(hosts), transports={}, unmappable={}, announced=set())
    meeting = SimpleNamespace(group=group, exchange=lambda value, _: [value] * group.size)
    options = SimpleNamespace(
        transport="auto", mode=mode, num_experts=12, ranks_per_node=None, timeout=1
    )
    with (
        _fake_gpus(hosts, domains),
        mock.patch.object(choice.ForwardingTransport, "__init__", return_value=None),
        mock.patch.object(choice.CollectiveTransport, "__init__", return_value=None),
        caplog.at_level(logging.INFO, "ep_layers"),
    ):
        chosen = choice.choose(meeting, options, torch.device("cuda", 0), float64=False)
    assert (chosen.transport.name, list(map(len, chosen.nodes))) == (transport, sizes)
    [record] = caplog.records
    assert record.levelno == (logging.WARNING if transport == "collective" else logging.INFO)
    assert all(reason in record.message for reason in reasons), record.message
