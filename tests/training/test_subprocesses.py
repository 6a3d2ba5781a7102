import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from isofm.model.generator import load
from isofm.training.api import train
from isofm.training.step import TrainStep
from isofm.utils.tensorfile import read_tensors

# Subsets of rows are chosen within a process, so one and two processes agree only without them.
SETTINGS = {
    "net": "mlp-tiny",
    "updates": 8,
    "batch_size": 16,
    "coupling": "independent",
    "share": 1,
    "learned_guidance": 1,
    "device": "cpu",
}
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def read_first_metrics(out):
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[0])


def test_two_processes_train_the_same_model_as_one(tmp_path, monkeypatch):
    expected = train("moons", tmp_path / "one", **SETTINGS)
    run_step = TrainStep.__call__
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            TrainStep, "__call__", lambda *args: signal.raise_signal(signal.SIGINT) or run_step(*args)
        )
        train("moons", tmp_path / "one-then-two", **SETTINGS)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [Path(__file__).with_name("distributed_worker.py"), tmp_path, json.dumps(SETTINGS)]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", *script],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode and "The second process failed." in result.stderr, result.stderr

    assert (tmp_path / "two-then-one" / "state-000000007.safetensors").exists()
    train("moons", tmp_path / "two-then-one", **SETTINGS)
    for name in ("two", "one-then-two", "two-then-one"):
        for steps in (1, 16):  # the student and the flow
            generators = load(tmp_path / name, device="cpu"), expected
            np.testing.assert_allclose(
                *(each.sample(16, steps=steps, seed=0) for each in generators), atol=1e-4
            )
    assert read_first_metrics(tmp_path / "two")["loss"] == pytest.approx(
        read_first_metrics(tmp_path / "one")["loss"], 1e-4
    )
    assert (tmp_path / "timed" / "model.safetensors").exists()
    assert (tmp_path / "frechet-0").read_bytes() == (tmp_path / "frechet-1").read_bytes()
    assert (
        read_tensors(tmp_path / "frechet/state-000000004.safetensors").tensors["student.optimizer.step"] == 2
    )


def test_a_killed_command_resumes_bit_for_bit(tmp_path):
    settings = SETTINGS | {"updates": 60}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "isofm", "train", "moons", f"--out={tmp_path / 'killed'}", *flags]
    for update in (5, 40):
        with subprocess.Popen([*command, "--checkpoint-seconds=1e-9"], env=ENVIRONMENT) as process:
            while not any(int(path.stem[6:]) >= update for path in tmp_path.glob("killed/state-*")):
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
        assert process.returncode
    models = set()
    for name in ("killed", "uninterrupted"):
        train("moons", tmp_path / name, checkpoint_seconds=60, **settings)
        models.add((tmp_path / name / "model.safetensors").read_bytes())
    assert len(models) == 1
    assert [json.loads(line)["update"] for line in (tmp_path / "killed/metrics.jsonl").open()] == [
        25,
        30,
        50,
        60,
    ]
