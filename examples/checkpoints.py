"""The example's checkpoints, which load at any number of ranks.

A checkpoint folder holds `pretrain.json`, which names one of two torch.distributed.checkpoint
folders beside it. A save fills the other one and then replaces that file in one step, so a kill
at any moment leaves a whole checkpoint.
"""

import json
import os
import shutil
import warnings
from contextlib import contextmanager, suppress

import torch.distributed.checkpoint as dcp
from job import Refusal
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

VERSION = 1
INDEX = "pretrain.json"
SLOTS = ("pretrain-a", "pretrain-b")


def read_index(folder):
    """What the last save recorded: its `step`, `settings`, `data_checksum` and `slot`."""
    path = folder / INDEX
    if not path.is_file():
        raise Refusal(f"{str(folder)!r} holds no checkpoint; name a folder that --save wrote")
    with suppress(ValueError, KeyError, TypeError):
        index = json.loads(path.read_bytes())
        if index["version"] != VERSION:
            raise Refusal(
                f"{str(path)!r} has format version {index['version']!r}, but this program reads "
                f"version {VERSION}"
            )
        kinds = {"step": int, "settings": dict, "data_checksum": int}
        if index["slot"] in SLOTS and all(type(index[key]) is kinds[key] for key in kinds):
            return index
    raise Refusal(f"{str(path)!r} is damaged")


def prepare(folder):
    """Find out before training whether saving can work."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise Refusal(f"{str(folder)!r} is not writable")
    if (folder / INDEX).exists():
        read_index(folder)


def save(job, folder, model, optimizer, **facts):
    with job.together():
        in_use = read_index(folder)["slot"] if (folder / INDEX).exists() else SLOTS[1]
        slot = SLOTS[1 - SLOTS.index(in_use)]
        if job.rank == 0 and (folder / slot).exists():
            shutil.rmtree(folder / slot)
    with _reporting(f"cannot save to {str(folder)!r}"):
        dcp.save(_state(model, optimizer), checkpoint_id=folder / slot, **_ranks(job))
    with job.together():
        if job.rank == 0:
            draft = folder / f"{INDEX}.new"
            draft.write_text(json.dumps({"version": VERSION, "slot": slot, **facts}, indent=2))
            _flush(folder / slot, draft)
            draft.replace(folder / INDEX)
            _flush(folder)
            shutil.rmtree(folder / in_use, ignore_errors=True)


def load(job, folder, index, model, optimizer):
    with job.together():
        if not (folder / index["slot"] / ".metadata").is_file():
            raise Refusal(f"cannot load {str(folder)!r}: its {index['slot']} is missing or partial")
    state = _state(model, optimizer)
    with _reporting(f"cannot load {str(folder)!r}"):
        dcp.load(state, checkpoint_id=folder / index["slot"], **_ranks(job))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def _state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def _ranks(job):
    return {"process_group": job.group, "no_dist": job.group is None}


@contextmanager
def _reporting(what):
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:  # every rank gets it
        cause = next(iter(error.failures.values()))[0]
        raise Refusal(f"{what}: {' '.join(str(cause).split()) or repr(cause)}") from None


def _flush(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
