"""Lets the stock `Trainer` save and resume a model that ep_layers runs.

By itself it refuses to save the optimizer of a model with a `DistributedConfig`. It also resumes
with `load_state_dict`, which skips every weight that is published under another name, as most
families' experts are.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from transformers import PreTrainedModel
from transformers.distributed.checkpoint import (
    load_optimizer_distributed,
    save_optimizer_distributed,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ep_layers.errors import InvalidInput
from ep_layers.integrations.transformers.checkpoint import Checkpoint
from ep_layers.integrations.transformers.collectives import groups_of, together
from ep_layers.integrations.transformers.experts import is_ours
from ep_layers.integrations.transformers.patching import wrap

_OPTIMIZER, _SCHEDULER = "optimizer", "scheduler.pt"


@functools.cache
def install() -> None:
    """Only once a model needs it, since importing `Trainer` takes seconds."""
    from transformers import Trainer

    wrap(Trainer, "__init__", _init)
    wrap(Trainer, "_save_optimizer_and_scheduler", _save_optimizer)
    wrap(Trainer, "_load_optimizer_and_scheduler", _load_optimizer)
    wrap(Trainer, "_load_from_checkpoint", _resume)
    wrap(Trainer, "_load_best_model", _load_best)


def is_plugged_in(model: Any) -> bool:
    """Whether transformers has sharded the model, and ep_layers runs its experts."""
    sharded = getattr(model, "is_distributed_loading_by_transformers", False)
    return sharded and any(map(is_ours, model.modules()))


def reshard(model: nn.Module) -> None:
    """After a pass with no backward, FSDP2 still shows copies of some parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _init(
    stock: Callable[..., None],
    trainer: Any,
    model: Any = None,
    args: Any = None,
    *others: Any,
    **options: Any,
) -> None:
    if args is None or args.save_only_model or not is_plugged_in(model):
        return stock(trainer, model, args, *others, **options)
    args.save_only_model = True
    try:
        stock(trainer, model, args, *others, **options)
    finally:
        args.save_only_model = False


def _save_optimizer(stock: Callable[..., None], trainer: Any, output_dir: str) -> None:
    if not is_plugged_in(trainer.model):
        return stock(trainer, output_dir)
    reshard(trainer.model)
    place = os.path.join(output_dir, _OPTIMIZER)
    save_optimizer_distributed(trainer.model, trainer.optimizer.optimizer, place)
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), os.path.join(output_dir, _SCHEDULER))


def _load_optimizer(stock: Callable[..., None], trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not is_plugged_in(trainer.model):
        return stock(trainer, checkpoint)
    if os.path.isdir(place := os.path.join(checkpoint, _OPTIMIZER)):
        _expect_saved_state(trainer.model, optimizer := trainer.optimizer.optimizer, place)
        load_optimizer_distributed(trainer.model, optimizer, place)
        state = torch.load(os.path.join(checkpoint, _SCHEDULER), weights_only=True)
        trainer.lr_scheduler.load_state_dict(state)
    elif os.path.isfile(f"{place}.pt"):
        raise InvalidInput(
            f"{checkpoint!r} has the optimizer of a run without a DistributedConfig, which a split "
            "model cannot resume; load that folder with from_pretrained, and start a new run"
        )


def _expect_saved_state(model: nn.Module, optimizer: Optimizer, place: str) -> None:
    """A weight that has had no gradient, as a vision tower's on text, has no state to load."""
    saved = FileSystemReader(place).read_metadata().state_dict_metadata
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    blank = get_optimizer_state_dict(model, optimizer, options=options)
    absent = {id(value) for key, value in blank.items() if f"optimizer.{key}" not in saved}
    for state in optimizer.state.values():
        if any(id(value) in absent for value in state.values()):
            state.clear()


def _resume(
    stock: Callable[..., None], trainer: Any, resume_from_checkpoint: str, model: Any = None
) -> None:
    if not _read_weights(trainer, resume_from_checkpoint):
        stock(trainer, resume_from_checkpoint, model)


def _load_best(stock: Callable[..., None], trainer: Any) -> None:
    if not _read_weights(trainer, trainer.state.best_model_checkpoint):
        stock(trainer)


@torch.no_grad()
def _read_weights(trainer: Any, folder: str) -> bool:
    """In place, for the optimizer and FSDP2. Returns False for what `Trainer` has to load."""
    model = trainer.model
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return False
    if not any(map(is_ours, model.modules())):
        return False
    reshard(model)
    entries = [os.path.join(folder, name) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)]
    if not (isinstance(model, PreTrainedModel) and any(map(os.path.isfile, entries))):
        return False
    before = model.state_dict(keep_vars=True)
    try:
        with together(groups_of(model)), Checkpoint(folder, {}) as checkpoint:
            checkpoint.read_into(model, torch.device("cpu"))
        for name, new in model.state_dict(keep_vars=True).items():
            if new is not before[name]:
                before[name].copy_(new)
    finally:
        for name, old in before.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, old)
    return True
