"""examples/pretrain.py: in the harness's ranks, where it starts quickly, and once as a command."""

import collections
import contextlib
import functools
import gc
import itertools
import json
import math
import os
import re
import signal
from unittest import mock

import pytest
import torch

from ep_layers.modules.experts.chunk_weights import ChunkWeights
from ep_layers.modules.router.load_stats import LoadStats
from ep_layers.modules.torch_compile import nested_autograd
from tests.backends import on, skip_unless_gpu_has
from tests.examples.programs import TEXT, TINY, example, losses, output
from tests.modules.lending.skewed import eager_to_lend
from tests.programs import ROOT
from tests.tools.commands import EP_LAYERS, python


def held_out(out):
    """The model's loss and the bigram model's."""
    return map(float, re.search(r"held-out loss: (\S+) .*bigram model: (\S+)\)", out).groups())


def assert_alike(first, second):
    """Two curves of 200 steps. They round differently, which now and then changes a route."""
    gaps = (first - second).view(10, 20)
    print(f"largest gap in each 20 steps: {gaps.abs().amax(1)}\nmean gaps: {gaps.mean(1)}")
    assert gaps[0].abs().max() < 0.02
    assert gaps.mean(1).abs().max() < 0.05


@pytest.fixture
def small(tmp_path):
    (tmp_path / "text").write_bytes(TEXT)
    return [*TINY, "--data", tmp_path / "text"]


@on("nccl")
def test_the_peer_kernels_follow_the_collective_transport(ranks, tmp_path):
    curves = []
    for transport in "collective", "peer":
        log = tmp_path / transport
        out = output(ranks.within(150), 4, "--steps", 200, "--transport", transport, "--log", log)
        print(out)
        assert f"transport: {transport}\n" in out
        ours, bigram = held_out(out)
        assert ours < bigram - 0.1
        curves.append(torch.tensor([losses(log)[step] for step in range(1, 201)]))
    assert_alike(*curves)


def without(env, forbidden, *arguments):
    """Runs the example with these functions taken away, so that it cannot fall back on them."""
    with contextlib.ExitStack() as stack:
        for name in forbidden:
            stack.enter_context(mock.patch(f"ep_layers.modules.{name}", side_effect=AssertionError))
        return example(env, *arguments)


@on("peer")
def test_the_fused_kernels_follow_plain_pytorch(ranks, tmp_path):
    skip_unless_gpu_has("fused experts")
    curves = []
    for fused, forbidden in [
        ("off", ["router.fused.route", "experts.fused.Segments.up"]),
        ("on", ["router.router.Router._unfused", "experts.eager.EagerSegments.up"]),
    ]:
        arguments = ["--steps", 200, "--fused", fused, "--log", tmp_path / fused]
        ((status, out, err),) = ranks.within(150).run(without, 1, forbidden, *arguments)
        print(out)
        assert status == 0, err
        ours, bigram = held_out(out)
        assert ours < bigram - 0.1
        curves.append(torch.tensor(list(losses(tmp_path / fused).values())))
    assert_alike(*curves)


@on("peer")
def test_fp8_experts_learn_as_bfloat16_ones_do(ranks):
    skip_unless_gpu_has("block-scaled FP8 GEMM")
    found = []
    for forbidden, *options in [
        (["experts.fp8_gemms.Fp8Gemms.up"],),
        (["experts.fused.Segments.up"], "--expert-precision", "fp8_block128"),
    ]:
        arguments = "--steps", 200, "--fused", "on", *options
        ((status, out, err),) = ranks.within(150).run(without, 1, forbidden, *arguments)
        assert status == 0, err
        found.append(next(held_out(out)))
    print(f"held-out losses in bfloat16 and FP8: {found}")
    assert abs(found[0] - found[1]) < 0.02


@on("cpu")
def test_fp8_experts_are_an_option(ranks, small):
    arguments = *small, "--steps", 2, "--expert-precision", "fp8_block128"
    ((status, _, err),) = ranks.run(example, 1, *arguments)
    assert status == 2 and "multiples of 128" in err
    sizes = "--hidden-size", 128, "--expert-size", 128, "--layers", 1, "--experts", 2
    forbidden = ["experts.eager.EagerSegments.up"]
    ((status, out, err),) = ranks.run(without, 1, forbidden, *arguments, *sizes)
    assert status == 0 and "held-out loss" in out, err


def counted(env, backend, *arguments):
    """The example's results, and how often it used chunks, the compiled layer and a graph."""
    counts = collections.Counter()
    gc.collect()  # what earlier runs left behind must not be freed during a capture

    def counting(owner, name):
        original = getattr(owner, name)

        def call(*args):
            counts[name] += 1
            return original(*args)

        return mock.patch.object(owner, name, call)

    with (
        mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=backend)),
        counting(ChunkWeights, "begin_chunk"),
        counting(nested_autograd, "gradients"),
        counting(torch.cuda.CUDAGraph, "replay"),
    ):
        results = example(env, *arguments)
    return *results, [counts[name] > 0 for name in ("begin_chunk", "gradients", "replay")]


def curve_with(ranks, num_ranks, log, switches, *arguments):
    """`switches` says whether chunks, compile and graphs are on."""
    flags = list(itertools.compress(["--chunks=3", "--compile", "--graphs"], switches))
    backend = "aot_eager" if ranks.backend == "cpu" else "inductor"
    log.unlink(missing_ok=True)
    results = ranks.within(200).run(counted, num_ranks, backend, *arguments, *flags, "--log", log)
    status, out, err, used = results[0]
    assert (status, used) == (0, list(switches)), out + err
    curve = torch.tensor(list(losses(log).values()))
    shown = " ".join(f"{loss:.3f}" for loss in curve[19::20])
    print(f"{' '.join(flags) or 'plain'}: {shown}, held out {next(held_out(out)):.4f}")
    return curve


@on("nccl")
@pytest.mark.parametrize(
    ("num_ranks", "variants"),
    [(1, [(1, 0, 0), (0, 0, 1), (0, 1, 0)]), (2, [(1, 0, 1), (1, 1, 1)])],
    ids=["each", "together"],
)
def test_chunks_compile_and_graphs_follow_the_plain_run(ranks, tmp_path, num_ranks, variants):
    arguments = "--steps", 200, "--transport", "peer"
    plain = curve_with(ranks, num_ranks, tmp_path / "log", (0, 0, 0), *arguments)
    for switches in variants:
        saving = "--save", tmp_path / str(switches)  # which runs eager passes between the steps
        curve = curve_with(ranks, num_ranks, tmp_path / "log", switches, *arguments, *saving)
        assert_alike(plain, curve)


@on("cpu")
def test_chunks_and_compile_keep_the_losses_in_float32(ranks, small, tmp_path):
    arguments = *small, "--steps", 6, "--layers", 1, "--lr", 0.05, "--save-every", 3
    plain, *others = (
        curve_with(ranks, 2, tmp_path / "log", on, *arguments, "--save", tmp_path / str(on))
        for on in [(0, 0, 0), (1, 0, 0), (1, 1, 0)]
    )
    torch.testing.assert_close(others, [plain] * 2, rtol=0, atol=1e-4)


@on("cpu nccl")
def test_redundant_experts_keep_the_losses(ranks, small, tmp_path):
    on_gpu = ranks.backend != "cpu"
    arguments = *small, "--steps", 6, "--aux-loss-coeff", 0, *["--transport=peer"] * on_gpu
    plain = curve_with(ranks, 2, tmp_path / "log", (0, 0, 0), *arguments)
    flags = "--redundant-experts", 4, *["--graphs"] * on_gpu, "--log", tmp_path / "lent"
    assert any(ranks.within(200).run(borrowed_rows, 2, *arguments, *flags))
    lent = torch.tensor(list(losses(tmp_path / "lent").values()))
    torch.testing.assert_close(lent, plain, rtol=0, atol=0.03 if on_gpu else 1e-4)


def borrowed_rows(env, *arguments):
    """How many rows the example's slots ran on this rank, in its calls outside a graph."""
    counts, count_rows = [], LoadStats.count_rows

    def counting(stats, loads):
        if env.device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
            counts.extend(int(load[-4:].sum()) for load in loads if len(load) > 4)
        count_rows(stats, loads)

    gc.collect()
    with eager_to_lend(), mock.patch.object(LoadStats, "count_rows", counting):
        status, out, err = example(env, *arguments)
    assert status == 0, out + err
    return sum(counts)


@on("cpu")
def test_it_beats_the_bigram_model(ranks):
    sizes = ["--hidden-size", 64, "--expert-size", 32, "--layers", 1, "--seq-len", 16]
    out = output(ranks, 2, *sizes, "--steps", 200, "--lr", 1e-2)
    ours, bigram = held_out(out)
    assert "transport: collective\n" in out
    assert ours < bigram - 0.1 < math.log(256) / 2


@on("cpu nccl")
def test_a_resumed_run_repeats_the_bits(ranks, small, tmp_path):
    straight, broken, folder = tmp_path / "straight", tmp_path / "broken", tmp_path / "a b'é"
    run = [*small, "--ep-size", 2]
    first = output(ranks, 4, *run, "--steps", 6, "--log", straight)
    output(ranks, 4, *run, "--steps", 3, "--log", broken, "--save", folder, "--save-every", 1)
    with broken.open("a") as log:
        log.write('{"step": 4, "loss": 0}\n{"ste')  # what a kill leaves
    second = output(ranks, 4, *run, "--steps", 6, "--log", broken, "--resume", folder)
    assert list(losses(straight)) == [1, 2, 3, 4, 5, 6]
    assert broken.read_text() == straight.read_text()
    assert second == "resuming from step 3\n" + first

    output(ranks, 4, *small[-2:], "--steps", 6, "--log", broken, "--resume", folder)
    assert losses(broken) == pytest.approx(losses(straight), abs=1e-2)


def killed_in_save(env, victim, *arguments):
    with mock.patch(victim, side_effect=lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        example(env, *arguments)


@on("cpu")
@pytest.mark.parametrize("victim", ["os.fsync", "pathlib.Path.replace"])
def test_a_kill_during_a_save_leaves_the_last_checkpoint(ranks, small, tmp_path, victim):
    run = [*small, "--save", tmp_path / "run"]
    output(ranks, 1, *run, "--steps", 2)
    run += ["--resume", tmp_path / "run", "--steps", 4]
    with ranks.throwaway(1) as doomed:
        (outcome,) = doomed.run_to_exit(killed_in_save, 1, victim, *run)
    assert outcome.exit_code == -signal.SIGKILL
    assert output(ranks, 2, *run).startswith("resuming from step 2\n")
    assert output(ranks, 1, *run).startswith("resuming from step 4\n")


@on("cpu")
def test_a_folder_is_its_files_in_order(ranks, small, tmp_path):
    binary = bytes(range(256)) * 4
    files = {"-a [*]\n.txt": binary, "b/é.bin": TEXT, "c": b"", ".git/x": b"hidden"}
    for name, content in files.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(content)
    (tmp_path / "folder/loop").symlink_to(tmp_path / "folder")
    (tmp_path / "text").write_bytes(binary + TEXT)
    run = [*TINY, "--steps", 2, "--log", tmp_path / "folder/log"]
    outputs = []
    for name in "folder", "text":
        (tmp_path / "folder/log").write_text("\n")
        outputs.append(output(ranks, 3, *run, "--data", tmp_path / name).partition(" bytes ")[2])
    assert outputs[0] == outputs[1]
    assert all(c.isprintable() or c in "\n\t" for c in outputs[0])


@on("cpu")
def test_mistakes_get_one_line(ranks, small, tmp_path):
    output(ranks, 2, *small, "--steps", 2, "--save", tmp_path / "run")
    index = json.loads((tmp_path / "run/pretrain.json").read_text())
    for name, text in {
        "newer": json.dumps(index | {"version": 3}),
        "damaged": "{",
        "hollow": json.dumps(index),
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "pretrain.json").write_text(text)
    (tmp_path / "empty").mkdir()
    (tmp_path / "tiny").write_text("abc")
    os.mkfifo(tmp_path / "pipe")
    for flag, value, words in [
        ("--data", tmp_path / "no\nsuch", "No such file"),
        ("--data", tmp_path / "empty", "holds 0 bytes"),
        ("--data", tmp_path / "tiny", "holds 3 bytes, but at least 1024"),
        ("--data", tmp_path / "pipe", "not a regular file"),
        ("--log", tmp_path / "text", "must go elsewhere"),
        ("--log", tmp_path / "empty", "Is a directory"),
        ("--save", tmp_path / "tiny", "File exists"),
        ("--resume", tmp_path / "empty", "holds no checkpoint"),
        ("--resume", tmp_path / "newer", "format version 3"),
        ("--resume", tmp_path / "damaged", "is damaged"),
        ("--resume", tmp_path / "hollow", "cannot load"),
        ("--layers", 3, "the checkpoint's is 2"),
        ("--steps", 1, "at step 2, past --steps 1"),
        ("--ep-size", 3, "must divide the 2 ranks"),
        ("--transport", "peer", "transport='peer' cannot be used"),
        ("--fused", "on", "fused is True, but"),
        ("--graphs", "--compile", "--graphs needs a GPU"),
    ]:
        results = ranks.run(example, 2, *small, "--resume", tmp_path / "run", flag, value)
        (status, _, err), other = results
        assert (status, other) == (2, (2, "", "")), flag
        assert words in err and err.count("\n") == 1, err
    assert (tmp_path / "text").read_bytes() == TEXT


def test_as_a_command(small, tmp_path):
    """tests/test_install.py also runs it with no launcher."""
    arguments = [*small, "--ep-size", 1, "--steps", 2, "--save", tmp_path / "run"]
    launch = *EP_LAYERS, "launch", "--ranks", 2, ROOT / "examples/pretrain.py"
    out, err = python(*launch, *arguments, CUDA_VISIBLE_DEVICES="")
    assert "ranks: 2 on cpu, 8 experts over 1" in out and "sample:" in out
    assert re.search(r"loss .* tokens/s, balance", err)
    assert "Warning" not in err
