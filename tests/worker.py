"""One process of a pool in tests/ranks.py, and the `env` that test bodies get."""

import ast
import contextlib
import ctypes
import dataclasses
import datetime
import faulthandler
import gc
import importlib.machinery
import io
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from _pytest.assertion.rewrite import rewrite_asserts

GROUP_TIMEOUT = datetime.timedelta(seconds=120)


@dataclasses.dataclass
class Job:
    number: int
    generation: int
    backend: str
    num_ranks: int
    ranks_per_node: int | None
    grouped: bool
    body: object
    args: tuple
    kwargs: dict


@dataclasses.dataclass
class Outcome:
    value: object = None
    error: str | None = None
    exit_code: int | None = None
    usable: bool = True

    @property
    def failed(self):
        return self.error is not None or self.exit_code is not None


def encode(message):
    buffer = io.BytesIO()
    torch.save(message, buffer)
    return buffer.getvalue()


def _decode(data):
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def receive(pipe):
    return _decode(pipe.recv_bytes())


_groups = {}


class Env:
    """A rank's view of one run. The run's ranks are the first `num_ranks` of the world.

    The default process group is the whole pool, most of which may be idle: always name a group.
    Groups are NCCL on the `nccl` backend and gloo otherwise, and last from one test to the next.
    """

    def __init__(self, job, device):
        self.rank = dist.get_rank()
        self.num_ranks = job.num_ranks
        self.backend = job.backend
        self.device = device
        self.transport = "peer" if job.backend == "peer" else "collective"
        self.ranks_per_node = job.ranks_per_node
        if job.ranks_per_node:
            self.transport = "forwarding"
        self.uses_kernels = device.type == "cuda" and self.transport != "collective"
        self._kind = "nccl" if job.backend == "nccl" else "gloo"
        self._key = (job.generation, job.backend, job.num_ranks)
        self._everyone = [range(job.num_ranks)]
        self._control = self._cached("control", self._everyone, "gloo")
        self.group = self._cached("main", self._everyone, self._kind) if job.grouped else None

    def _create(self, rank_lists, kind):
        mine = None
        for members in rank_lists:
            group = dist.new_group(list(members), timeout=GROUP_TIMEOUT, backend=kind)
            if self.rank in members:
                mine = group
        return mine

    def _cached(self, purpose, rank_lists, kind):
        key = (self._key, purpose, tuple(map(tuple, rank_lists)))
        if key not in _groups:
            _groups[key] = self._create(rank_lists, kind)
        return _groups[key]

    def subgroups(self, rank_lists):
        """This rank's group among disjoint `rank_lists`, or None. All the run's ranks call it."""
        return self._cached("sub", rank_lists, self._kind)

    def nccl_group(self):
        """The run's ranks as an NCCL group, whatever the backend."""
        return self._cached("nccl", self._everyone, "nccl")

    def fresh_group(self, kind=None):
        """A new group of the run's ranks, for a test that breaks it or needs it unused."""
        return self._create(self._everyone, kind or self._kind)

    def barrier(self):
        """Joins the hosts, without waiting for the device."""
        dist.barrier(self._control)

    def gather(self, value):
        """Every rank's `value`, with tensors on the CPU."""
        encoded = [None] * self.num_ranks
        dist.all_gather_object(encoded, encode(value), self._control)
        return [_decode(data) for data in encoded]

    def synchronize(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class _ExplainAsserts:
    """Makes `assert` in test modules show its operands, as it does in pytest's own process."""

    class Loader(importlib.machinery.SourceFileLoader):
        def get_code(self, fullname):
            source = self.get_data(self.path)
            tree = ast.parse(source)
            rewrite_asserts(tree, source, self.path)
            return compile(tree, self.path, "exec", dont_inherit=True)

    def find_spec(self, name, path, target=None):
        if not name.startswith(("tests.", "test_")):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.has_location:
            spec.loader = self.Loader(name, spec.origin)
        return spec


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _quieten_idle_gloo_threads(seen):
    """Each gloo group wakes a thread 100 times a second, and a pool gathers hundreds of groups.

    Timer slack merges those wake-ups and delays no message. Setting it takes root, as CI has.
    """
    threads = set(os.listdir("/proc/self/task"))
    for thread in threads - seen:
        with contextlib.suppress(OSError):
            if Path("/proc", thread, "comm").read_text() == "gloo_tcp_loop\n":
                Path("/proc", thread, "timerslack_ns").write_text(str(10**8))
    return threads


def _small_chunks():
    """Makes the forwarding transport cut even a few short rows into chunks."""
    return mock.patch("ep_layers.transport.forwarding.chunks.wanted_chunks", lambda *_: 2)


def _perform(data, device):
    try:
        job = _decode(data)
        # PyTorch names a group by how many this process has made, and idle ranks make none.
        dist.distributed_c10d._world.group_count = 10_000 * job.number
        torch.manual_seed(0)
        env = Env(job, device)
        with _small_chunks() if job.ranks_per_node else contextlib.nullcontext():
            value = job.body(env, *job.args, **job.kwargs)
        env.synchronize()
        return encode(Outcome(value))
    except SystemExit:
        raise
    except BaseException as error:  # pytest's own outcomes are not Exceptions
        # Without addresses, ranks that fail alike share one report.
        text = re.sub(r" at 0x[0-9a-f]+", "", traceback.format_exc())
        broken = isinstance(error, torch.AcceleratorError) or "CUDA error" in text
        return encode(Outcome(error=text, usable=not broken))


def finish_importing():
    gc.freeze()  # or each full collection walks all of PyTorch, and copies a forked rank's pages
    gc.set_threshold(700)  # which startup/sitecustomize.py raised


def serve(pipe, rank, size, port, device_type, environ, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR1, output)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.meta_path.insert(0, _ExplainAsserts())
    os.environ.update(environ)
    torch.set_num_threads(1)
    finish_importing()
    crowded = os.cpu_count() < size
    if crowded:
        # Gloo's reader spins on a lock, so it must not take the core from the lock's holder.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    store = dist.TCPStore("127.0.0.1", port, timeout=GROUP_TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=GROUP_TIMEOUT)

    reply, threads = encode(Outcome()), set()
    while True:
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            pipe.send_bytes(reply)
            data = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return
        reply = _perform(data, device)
        if crowded:
            threads = _quieten_idle_gloo_threads(threads)


def serve_and_finalize(*arguments):
    """Ends a forked rank as an interpreter ends, where multiprocessing would call `os._exit`."""
    status = 0
    try:
        serve(*arguments)
    except SystemExit as request:
        status = request.code or 0
    ctypes.pythonapi.Py_Exit(status)
