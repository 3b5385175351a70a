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

import pytest
import torch

from tests.megatron.test_examples import EXAMPLES
from tests.megatron.world import has_engine, megatron_version

ON_GPU = torch.cuda.is_available()
STEPS, SAVED_STEP, RESUMED_STEPS = (100, 50, 5) if ON_GPU else (4, 2, 1)
SECONDS = 240
# Several jobs share the GPU.
OPTIONS = ["--moe-ep-layers-num-sms", 4, "--moe-ep-layers-timeout", 90, "--log-interval", 1]
ON_CPU = ["--distributed-backend", "gloo", "--micro-batch-size", 1, "--seq-length", 32]
ON_CPU += ["--use-cpu-initialization", "--lr-warmup-iters", 1, "--eval-iters", 1]
ON_CPU += ["--transformer-impl", "local", "--no-persist-layer-norm", "--no-rope-fusion"]
ON_CPU += ["--no-masked-softmax-fusion", "--no-gradient-accumulation-fusion"]
# Without the engine, Megatron cannot load the state of its distributed optimizer.
RESUME = [] if ON_GPU and has_engine() else ["--no-load-optim", "--no-load-rng"]

pytestmark = [pytest.mark.gpu] * ON_GPU


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if megatron_version() < (0, 21):
        pytest.skip("this wheel has no megatron.training")
    folder = tmp_path_factory.mktemp("training")
    if "DATA" not in os.environ:
        subprocess.run([sys.executable, EXAMPLES / "prepare_data.py", folder / "text"], check=True)
    return folder


class Run:
    def __init__(self, folder, name, script, flag, *arguments):
        environ = os.environ | {
            "PYTHON": sys.executable,
            "DATA": os.environ.get("DATA", str(folder / "text")),
            "EP_LAYERS": str(int(flag)),
            "TORCHDYNAMO_DISABLE": "1",
        }
        arguments = [*OPTIONS, "--data-cache-path", folder / f"{name}-cache", *arguments]
        if not ON_GPU:
            launch = "-m ep_layers.tools launch --ranks 2 -m tests.megatron.stand_ins"
            environ |= {"RANKS": "2", "LAUNCHER": f"{sys.executable} {launch}"}
            arguments += ON_CPU
        self.name, self.flag, self._log = name, flag, folder / f"{name}.log"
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
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGTERM)
        self.text = self._log.read_text(errors="replace")
        found = re.findall(r"iteration +(\d+)/.*?lm loss: (\S+).*?grad norm: (\S+)", self.text)
        self.loss = {int(step): float(loss) for step, loss, _ in found}
        self.norm = {int(step): float(norm) for step, _, norm in found}

    def check(self):
        first_error = re.search(r"(?m)^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b.*", self.text)
        excerpt = self.text[: first_error.end() if first_error else None][-5000:]
        assert self._process.returncode == 0, f"{self.name} failed:\n{excerpt}"
        lines = re.findall(r"ep_layers: MoE tokens move by the (\w+) transport", self.text)
        assert lines == (["peer" if ON_GPU else "collective"] if self.flag else [])


def together(*runs):
    deadline = time.monotonic() + SECONDS
    for run in runs:
        run.finish(deadline)
    for run in runs:
        run.check()
    return runs


def tiny(folder, name, flag, *arguments):
    # The unfused attention is deterministic.
    steps = ["--train-iters", STEPS, "--attention-backend", "unfused"]
    return Run(folder, name, "tiny.sh", flag, *steps, *arguments)


@pytest.fixture(scope="module")
def on_and_off(folder):
    return together(
        *(
            tiny(folder, name, flag, "--save", folder / name, "--save-interval", SAVED_STEP)
            for name, flag in [("on", True), ("off", False)]
        )
    )


def test_tiny_trains_alike_with_the_flag_on_and_off(on_and_off):
    on, off = on_and_off
    for run in on_and_off:
        print(f"{run.name}: norm {run.norm[1]} at step 1, loss {run.loss[1]} to {run.loss[STEPS]}")
    assert on.norm[1] == pytest.approx(off.norm[1], rel=1e-3)
    assert on.loss[STEPS] == pytest.approx(off.loss[STEPS], rel=0.01)
    assert on.loss[STEPS] < (0.6 if ON_GPU else 1) * on.loss[1]


def test_tiny_resumes_with_the_flag_the_other_way(folder, on_and_off):
    last = SAVED_STEP + RESUMED_STEPS
    arguments = ["--ckpt-step", SAVED_STEP, "--exit-interval", last, *RESUME]
    resumed = together(
        *(
            tiny(folder, f"from-{run.name}", not run.flag, "--load", folder / run.name, *arguments)
            for run in on_and_off
        )
    )
    for first, second in zip(on_and_off, resumed, strict=True):
        expected = {step: first.loss[step] for step in range(SAVED_STEP + 1, last + 1)}
        print(f"{second.name}: {second.loss}, where the first run had {expected}")
        assert second.loss == pytest.approx(expected, rel=2e-3)


@pytest.mark.gpu
def test_reduced_deepseek_trains_with_its_features_together(folder):
    if not has_engine():
        pytest.skip("needs Transformer Engine")
    script, steps = "deepseek_v3_reduced.sh", 10
    on, off = together(
        Run(folder, "deepseek-on", script, True, "--train-iters", steps),
        Run(folder, "deepseek-off", script, False, "--train-iters", steps),
    )
    print(f"on: {on.loss} {on.norm}\noff: {off.loss} {off.norm}")
    assert on.norm[1] == pytest.approx(off.norm[1], rel=0.02)
    assert on.loss == pytest.approx(off.loss, rel=0.03)
    assert on.loss[steps] < 0.9 * on.loss[1]
