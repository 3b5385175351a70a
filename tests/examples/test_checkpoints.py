"""The examples replace no good checkpoint or log, and go on from those of earlier releases."""

import ast
import json
import runpy
import shutil
import sys
import tarfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.backends import on
from tests.examples.programs import TEXT, TINY, example, losses, output
from tests.programs import ROOT


@pytest.fixture
def released(tmp_path):
    """A run of format version 1, saved at step 4 by 2 ranks, with its text and its log.

    ranks-R-top-K.jsonl has that program's next steps on R ranks, with top_k set to K in the index.
    """
    with tarfile.open(ROOT / "tests/stored/pretrain-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "pretrain-1"


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (data := tmp_path_factory.mktemp("data") / "text").write_bytes(TEXT)
    files = "--data", data, "--save", folder / "run", "--log", folder / "log"
    output(ranks, 2, *TINY, "--layers", 1, "--steps", 3, *files)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    """A checkpoint at step 3, with its log beside it."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def index_of(run):
    return json.loads((run / "pretrain.json").read_text())


def edit_settings(run, **changes):
    index = index_of(run)
    index["settings"] |= changes
    (run / "pretrain.json").write_text(json.dumps(index))


def assert_refused(ranks, folder, words, *arguments):
    """In one line, on both ranks, with no file in `folder` changed."""
    before = contents(folder)
    (status, _, err), other = ranks.run(example, 2, "--steps", 4, *arguments)
    assert (status, other) == (2, (2, "", ""))
    assert words in err and err.count("\n") == 1, err
    assert contents(folder) == before


@on("cpu")
@pytest.mark.parametrize(("num_ranks", "top_k"), [(1, 2), (2, 2), (1, 1)])
def test_version_1_resumes_to_the_same_losses(ranks, released, tmp_path, num_ranks, top_k):
    edit_settings(released, top_k=top_k)
    log = tmp_path / "log.jsonl"
    wanted = losses(log) | losses(tmp_path / f"ranks-{num_ranks}-top-{top_k}.jsonl")
    run = "--resume", released, "--save", released, "--log", log
    output(ranks, num_ranks, *run, "--steps", 7, "--data", tmp_path / "text")
    output(ranks, num_ranks, *run, "--steps", 10)  # from today's format
    assert losses(log) == pytest.approx(wanted, abs=1e-4)


@on("cpu")
def test_a_change_of_format_needs_a_new_version(ranks, run, tmp_path):
    index, line = index_of(run), json.loads((tmp_path / "log").read_text().splitlines()[0])
    assert (index["version"], line["version"]) == (2, 1)
    assert [" ".join(sorted(each)) for each in (index, index["settings"], line)] == [
        "data data_checksum loss settings slot step version",
        "batch_size expert_size experts hidden_size layers lr renormalize seed seq_len top_k",
        "balance loss step version",
    ]


@on("cpu")
def test_a_new_run_with_one_expert_for_each_token_does_not_renormalize(ranks, tmp_path):
    output(ranks, 1, *TINY, "--top-k", 1, "--steps", 1, "--save", tmp_path)
    assert index_of(tmp_path)["settings"]["renormalize"] is False


@on("cpu")
def test_no_run_replaces_another(ranks, run, released, tmp_path):
    log, old_log, text = tmp_path / "log", tmp_path / "log.jsonl", tmp_path / "text"
    for words, arguments in [
        ("holds a checkpoint at step 3", ["--save", run, "--log", log]),
        ("the log of an earlier run", ["--log", log]),
        ("holds a checkpoint at step 4", ["--resume", run, "--save", released]),
        ("log of another run", ["--resume", run, "--log", old_log]),
        ("log of another run", ["--resume", run, "--log", tmp_path / "ranks-2-top-2.jsonl"]),
        ("line 1 of", ["--resume", run, "--log", text]),
        ("line 1 of", ["--resume", run, "--log", run / "pretrain.json"]),
        ("trained on other data", ["--resume", run, "--save", run, "--data", text]),
        ("trained on other data", ["--resume", released, "--save", released]),
    ]:
        assert_refused(ranks, tmp_path, words, *arguments)


def overtaken(env, other, folder, *arguments):
    """Another run saves to the folder after this one has found it empty."""
    step = torch.optim.AdamW.step

    def step_and_be_overtaken(optimizer):
        shutil.copytree(other, folder, dirs_exist_ok=True)
        return step(optimizer)

    with mock.patch.object(torch.optim.AdamW, "step", step_and_be_overtaken):
        return example(env, *arguments, "--save", folder)


@on("cpu")
def test_of_two_runs_at_once_the_first_to_save_keeps_the_folder(ranks, run, tmp_path):
    status, _, err = ranks.run_alone(overtaken, run, tmp_path / "both", *TINY, "--steps", 1)
    assert status == 2 and "another run has saved" in err
    assert index_of(tmp_path / "both") == index_of(run)


@on("cpu")
def test_a_resumed_run_finds_its_data(ranks, run, tmp_path):
    before = index_of(run)
    (tmp_path / "alias").symlink_to(run)
    out = output(ranks, 2, "--resume", run, "--save", tmp_path / "alias", "--steps", 4)
    assert out.startswith(f"resuming from step 3\ndata: {before['data']!r}")
    assert (index_of(run)["step"], index_of(run)["data_checksum"]) == (4, before["data_checksum"])
    (run / "pretrain.json").write_text(json.dumps(index_of(run) | {"data": "moved"}))
    assert_refused(ranks, tmp_path, "'moved', is gone; name it in --data", "--resume", run)


@on("cpu")
@pytest.mark.parametrize(("lr", "steps"), [(1e3, 4), (1e3, 12), (10, 6)])
def test_diverged_weights_replace_no_checkpoint(ranks, run, lr, steps):
    before = contents(run)
    arguments = "--resume", run, "--save", run, "--save-every", 1, "--steps", steps
    (status, _, err), other = ranks.run(example, 2, *arguments, "--lr", lr)
    assert (status, other[0]) == (2, 2) and err.endswith("lower --lr\n")
    assert contents(run) == before
    assert output(ranks, 2, *arguments).startswith("resuming from step 3\n")


def with_probe_losses(env, values, *arguments):
    example(env, *TINY, "--steps", 0)  # imports the program
    with mock.patch.object(sys.modules["pretrain"], "probe_loss", side_effect=values):
        return example(env, *arguments)


@on("cpu")
def test_a_spike_is_skipped_and_a_slow_rise_is_noticed(ranks, run):
    arguments = "--resume", run, "--save", run, "--save-every", 1, "--steps", 8
    values = [3.0, 9.0, 2.0, 2.3, 2.6, 2.9]  # at steps 3 to 8
    status, out, err = ranks.run_alone(with_probe_losses, values, *arguments)
    assert "step 4 is not saved" in out and "from 2.000 to 2.900" in err
    assert (status, index_of(run)["step"]) == (2, 6)


@on("cpu")
def test_a_log_as_an_editor_saves_it_loses_no_step(ranks, run, tmp_path):
    log = tmp_path / "log"
    clean = log.read_text()
    log.write_text("\ufeff" + clean.replace("\n", "\n \n", 1).rstrip(), "utf-8", newline="\r\n")
    output(ranks, 2, "--resume", run, "--steps", 4, "--log", log)
    assert log.read_text().startswith(clean) and list(losses(log)) == [1, 2, 3, 4]
    log.write_text(clean.replace("\n", "\noops\n", 1))
    assert_refused(ranks, tmp_path, "line 2 of", "--resume", run, "--log", log)


def stopped_at(env, victim, *arguments):
    with mock.patch(victim, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        example(env, *arguments)


@on("cpu")
@pytest.mark.parametrize("victim", ["os.fsync", "os.replace"])
def test_the_log_is_whole_until_it_is_replaced(ranks, run, tmp_path, victim):
    log = tmp_path / "log"
    log.write_text(before := log.read_text() + '{"step": 4, "loss": 1}\n')
    ranks.run_alone(stopped_at, victim, "--resume", run, "--steps", 4, "--log", log)
    assert log.read_text() == before


@on("cpu")
def test_damage_is_named_and_a_whole_number_is_an_integer(ranks, run, tmp_path):
    edit_settings(run, expert_size=16.0, seq_len=16.0)
    output(ranks, 2, "--resume", run, "--steps", 3)
    for name, words in [("__1_0.distcp", "it holds 0 of its"), (".metadata", "it is missing or")]:
        (run / "pretrain-a" / name).write_bytes(b"")
        assert_refused(ranks, tmp_path, f"{name}': {words}", "--resume", run)
    edit_settings(run, expert_size=16.5)
    assert_refused(ranks, tmp_path, "its expert_size '16.5' is not an integer", "--resume", run)


def megatron_example(name):
    """Its functions, with stand-ins for what it imports from Megatron."""
    path = ROOT / "examples/megatron" / name
    imports = [n.module for n in ast.walk(ast.parse(path.read_text())) if hasattr(n, "module")]
    stand_ins = {module: mock.Mock() for module in imports if "megatron" in module}
    with mock.patch.dict(sys.modules, stand_ins):
        return runpy.run_path(str(path))


def test_megatron_saves_only_over_the_run_that_it_continues(tmp_path):
    program, folder = megatron_example("pretrain.py"), str(tmp_path)

    def configure(load, finetune=False):
        args = SimpleNamespace(save=folder, load=load, finetune=finetune)
        program["parse_and_validate_args"].return_value = args
        program["configure"]()

    configure(None)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1000")
    configure(f"{folder}/")
    for arguments in [None], [f"{folder}/other"], [folder, True]:
        with pytest.raises(SystemExit, match="holds a checkpoint"):
            configure(*arguments)


@pytest.mark.parametrize(("there", "inputs"), [("set.idx", []), ("set.bin", ["set.bin"])])
def test_preparing_data_replaces_none(tmp_path, monkeypatch, capsys, there, inputs):
    (tmp_path / there).write_text("kept")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["prepare_data.py", "set", *inputs])
    with pytest.raises(SystemExit):
        megatron_example("prepare_data.py")["main"]()
    assert "holds data already" in capsys.readouterr().err
