import contextlib
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ep_layers import Dispatcher, InvalidInput, kernels
from ep_layers.tools.cli import main
from ep_layers.tools.doctor import job, software
from ep_layers.tools.doctor.checks import check
from ep_layers.tools.doctor.compare import compare
from ep_layers.tools.doctor.machine import read_machine
from ep_layers.tools.doctor.transfer import check_transfer
from ep_layers.tools.launch.join import RankInfo, find_rank_info
from ep_layers.transport.forwarding.cpu import CpuForwarding
from ep_layers.transport.group.store import Store
from ep_layers.transport.hardware import topology
from ep_layers.transport.peer.window import CannotMap
from tests.backends import on
from tests.tools.commands import EP_LAYERS, python, python_process
from tests.tools.nodes import Node, seats_on, survey_of

PEERMEM = "sys/module/nvidia_peermem/version"


def read(node, root):
    node.write_tree(root)
    with node.nvml():
        return read_machine(root)


def test_a_sound_node_is_described_and_not_blamed(tmp_path):
    machine = read(Node(), tmp_path)
    assert check(machine) == []
    assert (machine.gpudirect, machine.ibgda, machine.nic_gbps_per_gpu) == ("peermem", "ready", 400)
    assert [gpu.nvlinks for gpu in machine.gpus] == [18] * 8
    assert [port.nearest_gpus for port in machine.ports] == [[i] for i in range(8)]
    assert (
        list(machine.ports[1].distances.values()) == ["NODE", "PIX", "NODE", "NODE"] + ["SYS"] * 4
    )


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ({"lanes": {3: 2}}, "port_slow", "mlx5_3 (nearest to GPU 3) runs at 200"),
        ({"states": {6: "DOWN"}}, "port_down", "mlx5_6 (nearest to GPU 6) is down"),
        ({"states": {6: "INIT"}}, "port_down", "no subnet manager"),
        ({"pcie_lanes": {1: 8}}, "pcie_slow", "mlx5_1 (nearest to GPU 1) has a 400 Gb/s port"),
        ({"cards": (0, 1, 2, 3, 4, 5, 6)}, "card_far", "with GPU 7"),
        ({"nvlinks": {4: 12}}, "nvlink_down", "GPU 4 has 12 NVLinks up, where others have 18"),
        ({"nvlinks": {4: 0}}, "no_nvlink", "between GPU 4 and GPUs 0-3, 5-7,"),
        ({"no_access": (2,)}, "no_peer_access", "between GPU 2 and"),
        ({"lost": (5,)}, "gpu_lost", "GPU 5"),
        ({"mig": (1,)}, "mig", "GPU 1"),
        ({"narrow": (0,)}, "pcie_slow", "GPU 0 has 8 of its 16"),
        ({"off_fabric": (7,)}, "fabric", "GPU 7"),
        ({"cluster": 1}, "no_imex", "IMEX channel"),
        ({"files": {PEERMEM: None}}, "no_gpudirect", "GPUDirect"),
        ({"files": {"dev/infiniband/uverbs0": None}}, "rdma_hidden", "/dev/infiniband"),
        ({"files": {"proc/self/limits": "Max locked memory 65536 65536"}}, "memlock", "64 KiB"),
    ],
)
def test_each_planted_fault_is_named_alone(tmp_path, fault, code, words):
    (finding,) = [f for f in check(read(Node(**fault), tmp_path)) if f.severity != "note"]
    assert finding.code == code and words in finding.message and finding.cure


def test_dma_buf_serves_for_gpudirect_and_ibgda_is_only_a_note(tmp_path):
    files = {
        PEERMEM: None,
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64",
        "proc/driver/nvidia/params": 'RegistryDwords: ""',
    }
    machine = read(Node(files=files), tmp_path)
    assert (machine.gpudirect, machine.ibgda) == ("dma-buf", "cpu-assisted")
    assert [finding.severity for finding in check(machine)] == ["note"]


@pytest.mark.parametrize(
    ("node", "gbps"),
    [(Node(cards=(0, 4)), 100), (Node(pcie_lanes={1: 8}), 256), (Node(cards=()), None)],
)
def test_the_rate_per_gpu_is_the_worst_share(tmp_path, node, gbps):
    assert read(node, tmp_path).nic_gbps_per_gpu == gbps


@pytest.mark.parametrize(
    ("node", "unsupported_reason", "name", "words"),
    [
        (Node(), None, "peer", "NVLink joins every two"),
        (Node(), "no kernels", "collective", "no kernels"),
        (Node(island=4), None, "forwarding", "sets of 4, 4"),
        (Node(island=1), None, "collective", "sets of 1, 1"),
        (Node(nvlinks={0: 0}), None, "collective", "sets of 1, 7"),
    ],
)
def test_the_transport_is_predicted_from_nvlink(node, unsupported_reason, name, words):
    with (
        node.as_this_machine(),
        mock.patch.object(kernels, "load", return_value=unsupported_reason),
    ):
        transport, _ = software.predict_transport(torch.device("cuda", 0))
    assert transport["name"] == name and words in transport["reason"]


BOUND = {"SLURM_GPUS_PER_TASK": "h100:1", "SLURM_GPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
    ("node", "visible", "environ", "codes"),
    [
        (Node(), range(8), {}, []),
        (Node(cluster=1), range(8), {}, []),
        (Node(cluster=1, has_imex=False), range(8), {}, ["no_imex"]),
        (Node(denies=("links",)), range(8), {}, ["nvml_restricted"]),
        (Node(denies=("links", "says_no")), range(8), {}, ["nvml_restricted"]),
        (Node(denies=("init",)), range(8), {}, ["nvml_restricted"]),
        (Node(nvlinks={4: 12}), range(8), {}, ["nvlink_down"]),
        (Node(), [1, 0, 2], {}, ["rail_order"]),
        (Node(), range(8), BOUND, ["gpus_hidden"]),
        (Node(), range(8), BOUND | {"SLURM_GPUS_PER_TASK": "8"}, []),
        (Node(), range(8), BOUND | {"SLURM_TRES_BIND": "gres/gpu:none"}, []),
    ],
)
def test_alone_it_finds_what_would_cost_nvlink(tmp_path, node, visible, environ, codes):
    node.write_tree(tmp_path)
    with (
        node.as_this_machine(visible),
        mock.patch.dict(os.environ, environ),
        mock.patch.object(kernels, "load", return_value=None),
        mock.patch.object(job, "read_machine", lambda: read_machine(tmp_path)),
        mock.patch.object(job, "take_device", return_value=(torch.device("cuda", 0), [])),
    ):
        report = job.examine_alone()
    assert [finding["code"] for finding in report["findings"]] == codes
    assert report["transport"]["name"] == "peer"


def test_an_imex_channel_is_a_file_in_dev(tmp_path):
    channel = {"dev/nvidia-caps-imex-channels/channel0": ""}
    assert check(read(Node(cluster=1, files=channel), tmp_path)) == []


def transfer_without_imex(env):
    def map_node(transport, *arguments):
        if len(transport._map.node) > 2:
            raise CannotMap("rank 0 cannot allocate memory for other ranks to map")

    nodes = [Node(cluster=cluster, has_imex=False) for cluster in (1, 1, 2, 2)]
    limits = SimpleNamespace(MAX_RANKS=8, MAX_EXPERTS=64)
    with (
        mock.patch.object(topology, "survey", return_value=survey_of(seats_on(nodes, 2))),
        mock.patch.object(topology, "kernels", SimpleNamespace(extension=lambda: limits)),
        mock.patch.object(CpuForwarding, "map_node", map_node),
    ):
        return check_transfer(env.fresh_group(), env.device, transport="forwarding")


@on("cpu")
def test_under_a_launcher_it_reports_what_the_dispatcher_warned_of(ranks):
    outcomes = dict(enumerate(json.loads(json.dumps(ranks.run(transfer_without_imex, 8)))))
    offers = {rank: {"machine": {}, "findings": [], "software": None} for rank in outcomes}
    report = job.merge(offers, outcomes, [], 8)
    [finding] = report["findings"]
    assert (finding["code"], finding["ranks"]) == ("no_imex", tuple(range(8)))
    assert report["transfer"] == "passed" and "4 nodes of 2" in report["transport"]["reason"]


def test_it_works_without_a_gpu_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(job, "read_machine", lambda: read_machine(tmp_path))
    with Node(denies=("init",)).nvml():
        assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    for words in "no GPU was found", "collective: ", torch.__version__, "No problem found":
        assert words in out

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(job, "read_machine", lambda: read(Node(), tmp_path))
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert "can use no GPU here" in out and "GPUDirect RDMA: peermem; IBGDA: ready" in out


@pytest.mark.gpu
def test_the_prediction_is_what_the_ranks_choose():
    alone = json.loads(python(*EP_LAYERS, "doctor", "--json")[0])
    launched = json.loads(python(*EP_LAYERS, "launch", *EP_LAYERS, "doctor", "--json")[0])
    assert alone["transport"]["name"] == launched["transport"]["name"]
    assert alone["machines"][0]["gpus"] and launched["transfer"] == "passed"
    codes = {finding["code"] for finding in alone["findings"] + launched["findings"]}
    assert codes.isdisjoint({"gpus_hidden", "gpu_shared", "no_imex", "nvml_restricted"})


def test_the_few_are_blamed_and_not_the_many():
    traits = {rank: {"host": f"n{rank // 2}", "torch": "2.13", "network": 400} for rank in range(6)}
    assert compare(traits) == []
    traits[0]["torch"] = "2.11"
    traits[4]["network"] = traits[5]["network"] = 200
    torch_differs, network_differs = compare(traits)
    assert torch_differs.message == "PyTorch version is 2.11 on rank 0 (n0), but 2.13 on ranks 1-5"
    assert (torch_differs.severity, torch_differs.ranks) == ("error", (0,))
    assert (network_differs.severity, network_differs.ranks) == ("warning", (4, 5))


def test_slurm_is_a_launcher_only_inside_a_step():
    batch = {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "2"}
    assert find_rank_info(batch) is None
    step = batch | {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NODELIST": "gpu[07,09-11],login"}
    assert find_rank_info(step) == RankInfo(9, 16, 1, "gpu07", 20032, hosts_store=False)
    with pytest.raises(InvalidInput, match="RANK is '2', but must be a whole number below 2"):
        find_rank_info({"RANK": "2", "WORLD_SIZE": "2"})


def transfer(env, spoil, **options):
    real = getattr(Dispatcher, spoil or "dispatch")

    def spoiled(*arguments):
        result = real(*arguments)
        if spoil and env.rank == 1:
            (result if spoil == "combine" else result.tokens)[-1, 5] += 1
        return result

    with mock.patch.object(Dispatcher, real.__name__, spoiled):
        return check_transfer(env.group, env.device, **options)


@on("cpu peer")
def test_the_transfer_sees_one_wrong_value(ranks):
    outcomes = ranks.run(transfer, 4, None, ranks_per_node=2)
    assert {(o["name"], o["error"]) for o in outcomes} == {("forwarding", None)}
    assert "2 nodes of 2 ranks" in outcomes[0]["reason"]
    assert ranks.run(transfer, 4, "dispatch")[1]["error"] == "dispatch gave a wrong row from rank 3"
    errors = [outcome["error"] for outcome in ranks.run(transfer, 3, "combine")]
    assert errors == [None, "combine gave wrong sums", None]


def test_a_rank_with_another_version_is_named(tmp_path):
    other = tmp_path / "other" / "ep_layers-0.0.7.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: ep-layers\nVersion: 0.0.7\n")
    (tmp_path / "script.py").write_text(
        "import os, sys\n"
        "from ep_layers.tools.cli import main\n"
        f"sys.path[:0] = [{str(other.parent)!r}] * (os.environ['RANK'] == '1')\n"
        "sys.exit(main(['doctor', '--json']))"
    )
    out, _ = python(
        *EP_LAYERS, "launch", "--ranks=2", "--device=cpu", tmp_path / "script.py", status=1
    )
    report = json.loads(out)
    (finding,) = [f for f in report["findings"] if f["ranks"] == [1]]
    assert finding["message"].startswith("ep_layers version is 0.0.7 on rank 1 ")
    assert (report["ok"], report["transfer"]) == (False, "skipped")


def test_sound_ranks_under_slurm_pass_and_no_one_is_blamed(slurm_step):
    command = *EP_LAYERS, "doctor", "--json", "--transport=forwarding", "--ranks-per-node=1"
    slurm_step(1, 2)
    with python_process(*command) as second:
        slurm_step(0, 2)
        report = json.loads(python(*command)[0])
        assert (second.communicate(timeout=60)[0], second.returncode) == ("", 0)
    assert (report["ok"], report["num_ranks"], report["transfer"]) == (True, 2, "passed")
    assert report["transport"]["name"] == "forwarding"
    assert {f["code"] for f in report["findings"]}.isdisjoint({"ranks_differ", "rank_missing"})


def test_ranks_that_never_come_are_named(slurm_step, monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    slurm_step(2, 3)
    assert main(["doctor", "--timeout=1"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "rank 2 cannot meet rank 0 at 127.0.0.1:" in line

    slurm_step(0, 3)
    assert main(["doctor", "--timeout=1"]) == 1
    assert "error: ranks 1-2 of 3 did not arrive within 1 s" in capfd.readouterr().out


def test_a_rank_that_comes_too_late_fails_and_prints_no_second_report(slurm_step, capsys):
    store = torch.distributed.HashStore()
    with contextlib.closing(Store(store, 0, 2)) as first:
        assert first.call_roll("ranks", None, 0).missing == [1]
        late = contextlib.nullcontext((store, Store(store, 1, 2)))
        slurm_step(1, 2)
        with mock.patch.object(job, "job_store", return_value=late):
            assert main(["doctor", "--timeout=1"]) == 1
    assert capsys.readouterr().out == ""
