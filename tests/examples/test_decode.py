"""examples/decode.py, on a tiny checkpoint that examples/pretrain.py trains on the CPU."""

import json
import shutil
from unittest import mock

import pytest
import torch

import ep_layers as ep
from tests.backends import on
from tests.programs import ROOT, import_example, run_example
from tests.tools.commands import python

TEXT = b"the quick brown fox jumps over a lazy dog. " * 60
LENGTH = 24
PROMPTS = ["the q", "ox jumps o", "lazy"]
ARGUMENTS = [*(f"--prompt={prompt}" for prompt in PROMPTS), "--bytes=30"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    job, pretrain = import_example("job"), import_example("pretrain")
    folder = tmp_path_factory.mktemp("decode")
    (folder / "text").write_bytes(TEXT)
    sizes = f"--hidden-size 64 --expert-size 16 --experts 4 --batch-size 8 --seq-len {LENGTH}"
    paths = ["--data", str(folder / "text"), "--save", str(folder / "run")]
    args = pretrain.parse_arguments([*sizes.split(), "--steps=80", "--lr=1e-2", *paths])
    with mock.patch.object(pretrain, "SAMPLE_BYTES", 1):
        pretrain.run(job.Job(torch.device("cpu")), args)
    return folder / "run"


def example(env, *arguments):
    """The exit status, stdout, stderr, the mode of each layer's calls, and the graph replays."""
    modes, forward, replay = [], ep.EPMoELayer.forward, torch.cuda.CUDAGraph.replay

    def watched(layer, *args, **kwargs):
        modes.append(layer.dispatcher.mode)
        return forward(layer, *args, **kwargs)

    with (
        mock.patch.object(ep.EPMoELayer, "forward", watched),
        mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as spy,
    ):
        outcome = run_example(env, "decode", *arguments, "--transport", env.transport)
    return *outcome, modes, spy.call_count


def decoded(ranks, num_ranks, *arguments):
    (status, out, err, modes, replays), *others = ranks.run(example, num_ranks, *arguments)
    assert status == 0, out + err
    assert others == [(0, "", "", modes, replays)] * (num_ranks - 1)
    print(out)
    heading, *texts = out.removesuffix("\n").split("\n---\n")
    return heading, texts, modes, replays


def learnt():
    return [TEXT.decode()[TEXT.index(p.encode()) :][: len(p) + 30] for p in PROMPTS]


def test_low_latency_steps_write_what_normal_ones_do_in_fp32(ranks, checkpoint):
    arguments = [checkpoint, *ARGUMENTS, "--dtype=fp32"]
    heading, texts, modes, _ = decoded(ranks, 4, *arguments, "--no-graph")  # one has no prompt
    _, normal_texts, normal_modes, _ = decoded(ranks, 4, *arguments, "--mode=normal")
    assert texts == normal_texts == learnt()
    assert modes == ["normal"] * 2 + ["low_latency"] * 2 * 29
    assert set(normal_modes) == {"normal"}
    assert "CUDA graph: no, since" in heading


@on("peer")
@pytest.mark.parametrize(
    "extra",
    [[], ["--quantization=fp8_block128"], ["--dtype=fp32"]],
    ids=["plain", "fp8", "fp32"],
)
def test_on_a_gpu_a_low_latency_step_is_one_graph(ranks, checkpoint, extra):
    heading, texts, modes, replays = decoded(ranks, 2, checkpoint, *ARGUMENTS, *extra)
    assert "transport: peer\nCUDA graph: yes" in heading
    assert (modes, replays) == (["normal"] * 2 + ["low_latency"] * 4, 28)
    _, eager_texts, _, replays = decoded(ranks, 2, checkpoint, *ARGUMENTS, *extra, "--no-graph")
    assert texts == eager_texts == learnt()
    assert replays == 0


@torch.no_grad()
def test_the_cache_gives_the_logits_of_the_whole_model(checkpoint):
    decode, job = import_example("decode"), import_example("job")
    model, length = decode.load(job.Job(torch.device("cpu")), checkpoint, "auto")
    inputs = torch.randint(97, 123, (2, length), generator=torch.Generator().manual_seed(0))
    real = torch.ones_like(inputs, dtype=torch.bool)
    real[1, :3] = False
    context = decode.Context(model, 2, length)
    parts = zip(*(t.tensor_split(list(range(5, length)), 1) for t in (inputs, real)), strict=True)
    logits = torch.stack([context.extend(*part) for part in parts], dim=1)
    torch.testing.assert_close(logits[0], model(inputs[:1])[0, 4:], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(logits[1], model(inputs[1:, 3:])[0, 1:], rtol=1e-4, atol=1e-4)


def truncate(folder):
    for part in folder.glob("*/*.distcp"):
        part.write_bytes(part.read_bytes()[:100])


def drop_settings(folder):
    index = json.loads((folder / "pretrain.json").read_text())
    (folder / "pretrain.json").write_text(json.dumps(index | {"settings": {}}))


@on("cpu")
@pytest.mark.parametrize(
    ("num_ranks", "harm", "extra", "words"),
    [
        (2, shutil.rmtree, [], "holds no checkpoint"),
        (2, truncate, [], "cannot load"),
        (2, drop_settings, [], "is damaged"),
        (2, str, ["--prompt="], "--prompt is empty"),
        (3, str, [], "3 ranks"),
    ],
    ids=["missing", "truncated", "no_settings", "empty_prompt", "indivisible"],
)
def test_it_refuses_in_one_line(ranks, checkpoint, tmp_path, num_ranks, harm, extra, words):
    harm(folder := shutil.copytree(checkpoint, tmp_path / "run"))
    statuses, _, errors, *_ = zip(*ranks.run(example, num_ranks, folder, *extra), strict=True)
    assert set(statuses) == {2}
    assert words in errors[0]
    assert "".join(errors).count("\n") == 1


def test_as_a_command_with_a_long_prompt_that_holds_a_control_code(checkpoint):
    prompt = "\x1b[2J" + TEXT[:53].decode()
    arguments = checkpoint, "--prompt", prompt, "--bytes=9"
    out, _ = python(ROOT / "examples/decode.py", *arguments, CUDA_VISIBLE_DEVICES="")
    assert out.endswith(f"---\n\\x1b[2J{TEXT[:62].decode()}\n")
