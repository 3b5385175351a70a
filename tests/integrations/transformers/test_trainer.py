"""The stock Trainer and SFTTrainer, against transformers' `all_to_all` and against one process."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ep_layers as ep
from ep_layers.integrations.transformers import enable, from_pretrained
from tests.integrations.transformers import adapters, models, plugged

SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,  # or rounding in a gradient of zero becomes a whole step
    "max_grad_norm": 0.1,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "save_steps": 2,
    "disable_tqdm": True,
}


@pytest.fixture
def folder(tmp_path):
    model = models.build("qwen3_moe", router_aux_loss_coef=0.0, num_hidden_layers=1)
    model.save_pretrained(tmp_path / "base")
    return tmp_path


def trainer_for(model, output, kind="Trainer", lora=None, **settings):
    import datasets
    import transformers

    data = datasets.Dataset.from_list(plugged.rows())
    options = {"train_dataset": data, "eval_dataset": data.select(range(2))}
    if kind == "Trainer":
        model = adapters.adapt(model, lora) if lora else model
        arguments = transformers.TrainingArguments(output, **SETTINGS | settings)
        # accelerate takes tensor parallelism only on GPUs.
        with mock.patch("accelerate.ParallelismConfig._validate_accelerator"):
            return transformers.Trainer(model, arguments, **options)
    import trl

    torch.manual_seed(0)
    options |= {
        "processing_class": models.tokenizer(),
        "peft_config": lora and adapters.config(lora),
    }
    return trl.SFTTrainer(model, trl.SFTConfig(output, **SETTINGS | settings), **options)


def fit(trainer, resume=None):
    """The losses and gradient norms of the steps, and the loss on the evaluation's data."""
    trainer.train(resume and str(resume))
    trainer.save_model()
    steps = [step for step in trainer.state.log_history if "grad_norm" in step]
    assert min(step["grad_norm"] for step in steps) > SETTINGS["max_grad_norm"]
    return [s[key] for s in steps for key in ("loss", "grad_norm")] + [
        trainer.evaluate()["eval_loss"]
    ]


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def assert_same_files(first, second, atol=2e-5):
    __tracebackhide__ = True
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=atol)


def train_and_resume(env, folder, kind, lora, sizes):
    plugged.as_under_torchrun(env)

    def trainer(name, implementation="ep_layers", **settings):
        model = plugged.load(folder / "base", implementation, **sizes)
        return trainer_for(model, folder / name, kind, lora, **settings)

    logs = fit(trainer("ours"))
    resumed = fit(trainer("resumed"), folder / "ours/checkpoint-2")
    assert resumed == pytest.approx(logs, rel=1e-6)
    if lora is None:
        theirs = fit(trainer("theirs", "all_to_all", save_strategy="no"))
        assert logs == pytest.approx(theirs, rel=1e-4)
    return logs


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Trainer", {}), ("SFTTrainer", {}), ("Trainer", {"tp_size": 2})],
    ids=["Trainer", "SFTTrainer", "tensor parallelism"],
)
def test_full_fine_tuning_matches_all_to_all_and_resumes(world, folder, kind, sizes):
    world.run(train_and_resume, 2, folder, kind, None, sizes)
    assert_same_files(folder / "ours", folder / "theirs")
    assert_same_files(folder / "ours", folder / "resumed", atol=0)
    tuned, report = AutoModelForCausalLM.from_pretrained(folder / "ours", output_loading_info=True)
    assert not any(report.values())
    before = AutoModelForCausalLM.from_pretrained(folder / "base").parameters()
    assert not any(map(torch.equal, tuned.parameters(), before))


def test_lora_matches_one_process_and_resumes(world, folder):
    kind, lora = "SFTTrainer", "all-linear"
    logs, _ = world.run(train_and_resume, 2, folder, kind, lora, {})
    plain = AutoModelForCausalLM.from_pretrained(folder / "base")
    alone = trainer_for(plain, folder / "alone", kind, lora, per_device_train_batch_size=2)
    assert logs == pytest.approx(fit(alone), rel=1e-4)
    assert_same_files(folder / "ours", folder / "alone")
    assert_same_files(folder / "ours", folder / "resumed", atol=0)
    assert any(".experts." in name for name in weights(folder / "ours"))


def back_to_the_best(env, folder):
    plugged.as_under_torchrun(env)
    settings = {"load_best_model_at_end": True, "greater_is_better": True, "save_steps": 1}
    settings |= {"eval_strategy": "steps", "metric_for_best_model": "loss"}
    fit(trainer_for(plugged.load(folder / "base"), folder / "ours", **settings))

    for resume in None, folder / "idle/checkpoint-2":  # attention gets no gradient
        model = plugged.load(folder / "base")
        model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
        fit(trainer_for(model, folder / ("resumed" if resume else "idle")), resume)

    env.barrier()
    if env.rank == 0:
        shutil.rmtree(folder / "ours/checkpoint-2/optimizer")
        (folder / "ours/checkpoint-2/optimizer.pt").touch()
    env.barrier()
    with pytest.raises(ep.InvalidInput, match="without a DistributedConfig"):
        fit(trainer_for(plugged.load(folder / "base"), folder / "x"), folder / "ours/checkpoint-2")


def test_the_best_model_is_loaded_and_weights_with_no_gradient_resume(world, folder):
    world.run(back_to_the_best, 2, folder)
    assert_same_files(folder / "idle", folder / "resumed", atol=0)
    assert_same_files(folder / "ours", folder / "ours/checkpoint-1", atol=0)


def test_one_process_resumes_its_experts(folder):
    def trainer(name, implementation):
        path = folder / "base"
        model = AutoModelForCausalLM.from_pretrained(path, experts_implementation=implementation)
        return trainer_for(model, folder / name)

    logs = fit(trainer("ours", "ep_layers"))
    assert logs == pytest.approx(fit(trainer("theirs", "eager")), rel=1e-4)
    assert_same_files(folder / "ours", folder / "theirs")
    own = trainer_for(from_pretrained(folder / "base", ep_group=None), folder / "own")
    for resumed in trainer("resumed", "ep_layers"), own:
        fit(resumed, folder / "ours/checkpoint-2")
        assert_same_files(folder / "ours", Path(resumed.args.output_dir), atol=0)


def with_enable(env, folder):
    plugged.as_under_torchrun(env)

    def train(group, name, **targets):
        model = enable(models.build("qwen3_moe"), group)
        model = adapters.adapt(model, "down", **targets) if targets else model
        fit(trainer_for(ep.prepare_ddp(model), folder / name))

    line = r'DistributedConfig\(fsdp_size=2, ep_size=2, ep_implementation="ep_layers"\)'
    for targets in {}, {"target_parameters": ["experts.down_proj"]}:
        with pytest.raises(ep.InvalidInput, match=line):
            train(torch.distributed.group.WORLD, "refused", **targets)
    for group, name in (torch.distributed.group.WORLD, "split"), (None, "whole"):
        train(group, name, target_parameters=None)


def test_a_model_from_enable_trains_dense_adapters_and_is_otherwise_refused(world, folder):
    world.run(with_enable, 2, folder)
    assert_same_files(folder / "split", folder / "whole")
