"""The example scripts in Megatron's own training loop, with the flag on and off.

With no GPU the tiny script runs for a few steps on two ranks, behind the CPU stand-ins.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

from ep_layers.tools.launch.gpu_sharing import mps_server
from tests.integrations.megatron.world import EXAMPLES, has_engine
from tests.programs import ROOT

ON_GPU = torch.cuda.is_available()
STEPS, SAVED_STEP, RESUMED_STEPS = (100, 50, 5) if ON_GPU else (4, 2, 1)
SECONDS = 240
TRACKER = "latest_checkpointed_iteration.txt"
# Several jobs share the GPU.
OPTIONS = ["--moe-ep-layers-num-sms", 4, "--moe-ep-layers-timeout", 90, "--log-interval", 1]
ON_CPU = ["--distributed-backend", "gloo", "--micro-batch-size", 1, "--seq-length", 32]
ON_CPU += ["--use-cpu-initialization", "--lr-warmup-iters", 1, "--eval-iters", 1]
ON_CPU += ["--transformer-impl", "local", "--no-persist-layer-norm", "--no-rope-fusion"]
ON_CPU += ["--no-masked-softmax-fusion", "--no-gradient-accumulation-fusion"]
# Without the engine, Megatron cannot load the state of its distributed optimizer.
RESUME = [] if ON_GPU and has_engine() else ["--no-load-optim", "--no-load-rng"]

pytestmark = [pytest.mark.gpu] * ON_GPU


@pytest.fixture(scope="module", autouse=True)
def _one_mps_server():
    """Runs on servers of their own would take turns on the GPU, even while their kernels wait."""
    server = mps_server() if ON_GPU else contextlib.nullcontext({})
    with server as variables, mock.patch.dict(os.environ, variables):
        yield


@pytest.fixture(scope="module")
def folder(training_loop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    if "DATA" not in os.environ:
        subprocess.run([sys.executable, EXAMPLES / "prepare_data.py", folder / "text"], check=True)
    return folder


class Run:
    def __init__(self, folder, name, script, flag, *arguments, fp8=False):
        environ = os.environ | {
            "FP8": str(int(fp8)),
            "PYTHON": sys.executable,
            "DATA": os.environ.get("DATA", str(folder / "text")),
            "EP_LAYERS": str(int(flag)),
            "TORCHDYNAMO_DISABLE": "1",
        }
        arguments = [*OPTIONS, "--data-cache-path", folder / f"{name}-cache", *arguments]
        environ["RANKS"] = "4" if ON_GPU else "2"
        if not ON_GPU:
            environ |= {"LAUNCHER": f"{sys.executable} -m tests.integrations.megatron.stand_ins"}
            arguments += ON_CPU
        self._fused = flag and not fp8
        self.name, self.flag, self._log = name, flag, folder / f"{name}.log"
        self._transport = "peer" if ON_GPU else "collective"
        if "--moe-ep-layers-ranks-per-node" in arguments:
            self._transport = "forwarding"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                ["bash", EXAMPLES / script, *map(str, arguments)],
                env=environ,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, deadline):
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(deadline - time.monotonic(), 0))
        finally:
            self.stop()
        self.text = self._log.read_text(errors="replace")
        found = re.findall(r"iteration +(\d+)/.*?lm loss: (\S+).*?grad norm: (\S+)", self.text)
        self.loss = {int(step): float(loss) for step, loss, _ in found}
        self.norm = {int(step): float(norm) for step, _, norm in found}

    def stop(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGTERM)

    def check(self):
        first_error = re.search(r"(?m)^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b.*", self.text)
        excerpt = self.text[: first_error.end() if first_error else None][-5000:]
        assert self._process.returncode == 0, f"{self.name} failed:\n{excerpt}"
        lines = re.findall(r"ep_layers: MoE tokens move by the (\w+) transport", self.text)
        assert lines == ([self._transport] if self.flag else [])
        assert ("ep_layers runs the experts too" in self.text) == self._fused


def together(*runs):
    deadline = time.monotonic() + SECONDS
    try:
        for run in runs:
            run.finish(deadline)
    finally:
        for run in runs:
            run.stop()
    for run in runs:
        run.check()
    return runs


def tiny(folder, name, flag, *arguments):
    # The unfused attention is deterministic.
    steps = ["--train-iters", STEPS, "--attention-backend", "unfused"]
    return Run(folder, name, "tiny.sh", flag, *steps, *arguments)


@pytest.fixture(scope="module")
def on_and_off(folder):
    save = "--save-interval", SAVED_STEP, "--save"
    on = tiny(folder, "on", True, *save, folder / "on")
    return together(on, tiny(folder, "off", False, *save, folder / "off"))


def test_tiny_trains_alike_with_the_flag_on_and_off(on_and_off):
    on, off = on_and_off
    for run in on_and_off:
        print(f"{run.name}: norm {run.norm[1]} at step 1, loss {run.loss[1]} to {run.loss[STEPS]}")
    assert on.norm[1] == pytest.approx(off.norm[1], rel=5e-3)
    assert on.loss[STEPS] == pytest.approx(off.loss[STEPS], rel=0.02)
    assert on.loss[STEPS] < (0.6 if ON_GPU else 1) * on.loss[1]


def test_tiny_resumes_with_the_flag_the_other_way(folder, on_and_off):
    last, resumed = SAVED_STEP + RESUMED_STEPS, []
    for run in on_and_off:
        (folder / run.name / TRACKER).write_text(str(SAVED_STEP))
        (folder / run.name / "latest_train_state.pt").unlink()  # which names the last step too
        load = "--load", folder / run.name, "--exit-interval", last, *RESUME
        resumed.append(tiny(folder, f"from-{run.name}", not run.flag, *load))
    for first, second in zip(on_and_off, together(*resumed), strict=True):
        expected = {step: first.loss[step] for step in range(SAVED_STEP + 1, last + 1)}
        print(f"{second.name}: {second.loss}, where the first run had {expected}")
        assert second.loss == pytest.approx(expected, rel=5e-3)


@pytest.mark.gpu
def test_tiny_trains_alike_in_cuda_graphs_with_redundant_experts(folder):
    """With the flags that the guide shows."""
    if not has_engine():
        pytest.skip("needs Transformer Engine")
    guide = (ROOT / "docs/guides/megatron.md").read_text().replace("\\\n", "")
    flags = re.search(r"tiny\.sh (--cuda-graph-impl .*)", guide)[1].split()
    steps = ["--train-iters", 20]
    on, off = together(
        tiny(folder, "graphs-on", True, *steps, *flags), tiny(folder, "graphs-off", False, *steps)
    )
    print(f"norms {on.norm[1]} and {off.norm[1]}; last losses {on.loss[20]} and {off.loss[20]}")
    assert "2 redundant experts on each rank" in on.text
    assert on.loss == pytest.approx(off.loss, rel=0.01)


@pytest.mark.gpu
def test_tiny_trains_alike_across_two_nodes(folder):
    steps = ["--train-iters", 30]
    on, off = together(
        tiny(folder, "nodes-on", True, *steps, "--moe-ep-layers-ranks-per-node", 2),
        tiny(folder, "nodes-off", False, *steps),
    )
    print(f"norms {on.norm[1]} and {off.norm[1]}; last losses {on.loss[30]} and {off.loss[30]}")
    assert on.norm[1] == pytest.approx(off.norm[1], rel=5e-3)
    # Differences in rounding grow from step to step, once they change routes.
    for step, loss in on.loss.items():
        assert loss == pytest.approx(off.loss[step], rel=2e-3 if step <= 10 else 0.04)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["fused", "fp8"])
def test_reduced_deepseek_trains_with_its_features_together(folder, fp8):
    if not has_engine():
        pytest.skip("needs Transformer Engine")
    script, steps = "deepseek_v3_reduced.sh", 6
    on, off = together(
        Run(folder, f"deepseek-on-{fp8}", script, True, "--train-iters", steps, fp8=fp8),
        Run(folder, f"deepseek-off-{fp8}", script, False, "--train-iters", steps, fp8=fp8),
    )
    print(f"on: {on.loss} {on.norm}\noff: {off.loss} {off.norm}")
    assert on.norm[1] == pytest.approx(off.norm[1], rel=0.02)
    assert on.loss == pytest.approx(off.loss, rel=0.03)
    assert on.loss[steps] < 0.9 * on.loss[1]
