"""The examples that fine-tune and that measure, in the harness's ranks."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.backends import on
from tests.integrations.transformers import models, plugged
from tests.programs import ROOT, import_example, run_example


def finetune(env, *arguments):
    """Its exit status, stdout and stderr."""
    plugged.as_under_torchrun(env)
    return run_example(env, "finetune", *arguments)


def finetune_alone(*arguments):
    return run_example(
        SimpleNamespace(device=torch.device("cpu"), group=None), "finetune", *arguments
    )


@pytest.fixture
def arguments(tmp_path):
    models.tokenizer().save_pretrained(tmp_path / "base")
    # Without its balance loss, which is over a rank's tokens, the split changes nothing.
    models.build("mixtral", router_aux_loss_coef=0.0, num_hidden_layers=1).save_pretrained(
        tmp_path / "base"
    )
    (tmp_path / "text").write_text(f"{models.WORDS}\n" * 6)
    sizes = ["--steps", 16, "--batch-size", 4, "--seq-len", 7, "--lr", 0.01]
    return [tmp_path / "base", "--data", tmp_path / "text", "--output", tmp_path / "tuned", *sizes]


def losses(out):
    return [float(loss) for loss in re.findall(r"([\d.]+) at (?:first|last)", out)]


def assert_taught(folder, lora):
    tokenizer = AutoTokenizer.from_pretrained(folder / "tuned")
    prompt = tokenizer("one two", return_tensors="pt").input_ids

    def knows(model):
        return tokenizer.decode(model.generate(inputs=prompt, max_new_tokens=5)[0]) == models.WORDS

    assert not knows(base := AutoModelForCausalLM.from_pretrained(folder / "base"))
    if lora:
        assert knows(tuned := peft.PeftModel.from_pretrained(base, folder / "tuned"))
        assert tuned.model.model.layers[0].mlp.experts.lora_B["default"].weight.any()
    else:
        assert knows(AutoModelForCausalLM.from_pretrained(folder / "tuned"))


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["all weights", "LoRA"])
def test_fine_tuning_teaches_the_text_as_plain_transformers_does(world, arguments, lora, tmp_path):
    status, plain, err = finetune_alone(
        *arguments, *lora, "--plain", "--output", tmp_path / "plain"
    )
    assert status == 0, err
    (status, out, err), other = world.run(finetune, 2, *arguments, *lora)
    assert (status, other[:2]) == (0, (0, "")), err
    assert len(losses(out)) == 2 and losses(out) == pytest.approx(losses(plain), abs=2e-3)
    assert_taught(tmp_path, lora)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["all weights", "LoRA"])
def test_fine_tuning_on_two_gpu_ranks(arguments, lora, tmp_path):
    launch = [sys.executable, "-m", "ep_layers.tools", "launch", "--ranks", 2]
    command = [*launch, ROOT / "examples/finetune.py", *arguments, *lora]
    environ = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "NO"}
    subprocess.run(list(map(str, command)), check=True, timeout=180, env=environ)
    assert_taught(tmp_path, lora)


def test_fine_tuning_refuses_in_one_line(world, arguments, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/pytorch_model.bin").touch()
    (tmp_path / "binary").write_bytes(b"\xff")
    for message, extra in [
        ("must divide the 2 ranks", ["--ep-size", 3]),
        ("2 ranks must divide", ["--batch-size", 3]),
        ("gives 42 tokens", ["--seq-len", 43]),
        ("not UTF-8", ["--data", tmp_path / "binary"]),
        ("No such file", ["--data", tmp_path / "absent"]),
        ("File exists", ["--output", tmp_path / "text"]),
        ("holds a model's 'config.json'", ["--output", tmp_path / "base"]),
        ("holds a model's 'pytorch_model.bin'", ["--output", tmp_path / "other"]),
        ("--plain cannot", ["--plain", "--lora"]),
    ]:
        (status, _, err), other = world.run(finetune, 2, *arguments, *extra)
        assert (status, other) == (2, (2, "", "")) and message in err and err.count("\n") == 1


def test_fine_tuning_saves_no_diverged_last_step_and_nothing_twice(arguments, tmp_path):
    arguments += ["--steps", 1]
    status, _, err = finetune_alone(*arguments, "--lr", 2e9)
    assert status == 2 and "the loss is nan after step 1" in err, err
    assert not list((tmp_path / "tuned").iterdir())
    assert finetune_alone(*arguments, "--lora")[0] == 0
    before = {file: file.read_bytes() for file in (tmp_path / "tuned").iterdir()}
    assert finetune_alone(*arguments, "--lr", 1)[0] == 2
    assert {file: file.read_bytes() for file in (tmp_path / "tuned").iterdir()} == before


def test_a_text_as_an_editor_saves_it_gives_the_same_tokens(arguments, tmp_path):
    program = import_example("finetune")
    (tmp_path / "text").write_text(f"{models.WORDS}\n" * 5, encoding="utf-8-sig", newline="\r\n")
    _, sequences = program.read_sequences(program.parse_arguments(list(map(str, arguments))))
    assert sequences.tolist() == [[1, 2, 3, 4, 5, 6, 7]] * 5


def test_the_step_benchmark_runs_both_contenders_on_the_same_model(capsys):
    program = import_example("transformers_step", "benchmarks")
    widths = models.COMMON | {"num_experts": 4, "moe_intermediate_size": 16}
    del widths["num_hidden_layers"]
    with mock.patch.multiple(program, TURNS=1, STEPS=1, LAYERS=1):
        program.compare(widths, program.parse_arguments(["--seq-len", "8"]), torch.device("cpu"))
    found = re.findall(
        r"(blocks|step) +(\w+) .* ms .* result (\S+)$", capsys.readouterr().out, re.M
    )
    assert [name for _, name, _ in found] == ["ep_layers", "grouped_mm"] * 4
    results = [float(result) for *_, result in found]
    assert results[::2] == pytest.approx(results[1::2], rel=0.02)


def count_bytes(env):
    program = import_example("transformers_ranks", "benchmarks")
    widths = {"hidden_size": 32, "num_experts": 8, "num_experts_per_tok": 8}
    return program.compare(widths, 16, torch.device("cpu"))


def test_the_ranks_benchmark_counts_a_row_for_each_route_or_for_each_token(world):
    (found, _), row = world.run(count_bytes, 2), 32 * 2
    assert found["all_to_all"][0] == 4 * 16 * 4 * row
    assert 4 * 16 * row <= found["ep_layers"][0] < 2 * 4 * 16 * row


def peak(env, small, large):
    measure = import_example("transformers_loading", "benchmarks").measure
    measure(small, env.group)  # what a first load imports would outweigh a model of this size
    return measure(large, env.group)


@on("cpu")
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="cannot reset the peak")
@pytest.mark.parametrize("per_expert", [True, False])
def test_loading_takes_little_more_memory_than_the_ranks_weights(ranks, per_expert, tmp_path):
    models.build("olmoe").save_pretrained(tmp_path / "small")
    config = models.build("olmoe").config
    config.update({"hidden_size": 256, "intermediate_size": 512, "num_experts": 32})
    config.num_hidden_layers = 8  # transformers copies a layer's experts to stack and to join them
    with torch.device("meta"):
        large = AutoModelForCausalLM.from_config(config)
    large.to_empty(device="cpu").save_pretrained(tmp_path / "big", save_original_format=per_expert)
    whole = sum(parameter.nbytes for parameter in large.parameters())
    for own, most, _ in ranks.run(peak, 4, tmp_path / "small", tmp_path / "big"):
        assert own < 0.3 * whole and most < 1.65 * own
    (tmp_path / "big" / "model.safetensors").unlink()
