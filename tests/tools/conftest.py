import os
import socket

import pytest

FAKE_MPS_CONTROL = """#!/bin/sh
if [ "$1" = -d ]; then
    [ -n "$FAKE_MPS_ERROR" ] && { echo "$FAKE_MPS_ERROR"; exit 1; }
    : > "$CUDA_MPS_PIPE_DIRECTORY/control"
    echo "start $CUDA_MPS_PIPE_DIRECTORY" >> "$0.log"
else
    read -r verb options
    echo "$verb $CUDA_MPS_PIPE_DIRECTORY" >> "$0.log"
fi
"""


@pytest.fixture
def mps_log(tmp_path, monkeypatch):
    """Puts a stand-in for MPS on the PATH. Calling this lists what it was told to do."""
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(FAKE_MPS_CONTROL)
    control.chmod(0o755)
    log = control.with_suffix(".log")
    log.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda: log.read_text().splitlines()


@pytest.fixture
def slurm_step(monkeypatch):
    """Calling this makes the environment that of one task of a step, on CPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("SLURM_STEP_NODELIST", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def enter(rank, size):
        for name, value in [("PROCID", rank), ("LOCALID", rank), ("STEP_NUM_TASKS", size)]:
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter
