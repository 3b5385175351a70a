"""What the examples share: their arguments, devices and groups, and how ranks fail together."""

import argparse
import os
import shutil
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import ep_layers as ep
from ep_layers.integrations.slurm import torchrun_variables


class RunError(Exception):
    """The run cannot go on. The message is one line for the user."""


def new_parser(description):
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def number(kind, least):
    def parse(text):
        with suppress(ValueError):
            if least <= (value := kind(text)) < 2**31:
                return value
        what = "an integer" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {least} to {2**31 - 1}")

    return parse


def path(text):
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def flush(path):
    """Wait until this file, or this folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_writable_folder(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise RunError(f"{str(folder)!r} is not writable")


def replace_file(path, text):
    """A kill at any moment leaves either what the file held or all of this text."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8")
    if path.exists():
        shutil.copymode(path, draft)
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def printable(text):
    """Control codes in these bytes must not reach the terminal."""
    characters = text.decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in characters)


@dataclass(frozen=True)
class Job:
    """`group` holds every rank, and is None for a single process."""

    device: torch.device
    group: dist.ProcessGroup | None = None

    @property
    def rank(self):
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self):
        return 1 if self.group is None else self.group.size()

    def say(self, text):
        if self.rank == 0:
            print(text, flush=True)

    def sum(self, tensor):
        return self.sum_over(self.group, tensor)

    @staticmethod
    def sum_over(group, tensor):
        if group is not None:
            dist.all_reduce(tensor, group=group)
        return tensor

    def expert_groups(self, ep_size):
        """The ranks that share the experts out with this one, and those that hold the same."""
        if ep_size == self.size:
            return self.group, None
        mesh = dist.init_device_mesh(self.device.type, (self.size // ep_size, ep_size))
        return mesh.get_group(1), mesh.get_group(0)

    @contextmanager
    def together(self):
        """All ranks leave this block together; if one meets a RunError or an OSError, all raise."""
        messages = [None] * self.size
        try:
            yield
            message = None
        except RunError as error:
            message = str(error)
        except OSError as error:
            message = f"cannot use {error.filename!r}: {error.strerror}"
        if self.group is not None:
            dist.all_gather_object(messages, message, self.group)
        if message := next(filter(None, messages), message):
            raise RunError(message)

    def exit_status(self, run, args):
        """Calls `run(job, args)`. These errors reach every rank, so one of them reports."""
        try:
            return run(self, args) or 0
        except (RunError, ep.InvalidInput) as error:
            with self.together():  # a launcher ends all ranks once one has exited
                if self.rank == 0:
                    print(f"{Path(sys.argv[0]).name}: {error}", file=sys.stderr, flush=True)
            return 2


@contextmanager
def start():
    """Join the ranks that torchrun, srun or `ep-layers launch` started, or else run alone."""
    os.environ.update(torchrun_variables(os.environ, torch.cuda.device_count()))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise SystemExit("there are more ranks than GPUs; `ep-layers launch` lets them share")
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Job(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Job(device, dist.group.WORLD)
    dist.destroy_process_group()


def main(run, args):
    """Exits with the status that `run(job, args)` returns."""
    sys.stdout.reconfigure(errors="backslashreplace")
    with start() as job:
        status = job.exit_status(run, args)
    sys.exit(status)
