"""Kill a command at random updates, and check that its run equals an uninterrupted one bit for bit.

    python benchmarks/kills.py [vectors images table distillation] [--kills 50]

The killed run saves after every update, and the kills are spread over all its stages. Every other kill waits
until a file is being written. Each attempt is forked from a server that has imported the libraries.
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from isofm.cli import main as run_command

UPDATES_PER_KILL = 4
MARGIN_UPDATES = 20  # at the end, since a kill takes effect some updates late
CASES = ("vectors", "images", "table", "distillation")
PRELOADED = [
    "isofm.training.api",
    "isofm.data.spreadsheets",
    "timm",
    "peft",
    "diffusers.pipelines.ddpm.pipeline_ddpm",
]


def prepare_command(case: str, directory: Path) -> list[str]:
    """Write the case's input to `directory`, and return its command without a budget or an output."""
    rng = np.random.default_rng(0)
    if case == "table":
        rows = (
            f"{rng.choice(['red', 'green', ''])},{rng.lognormal():.2f},2020-01-{rng.integers(1, 29):02},"
            f"{rng.choice([0, rng.integers(500)])},{rng.random() < 0.3}\n"
            for _ in range(2000)
        )
        (directory / "data.csv").write_text("color,price,day,count,is_sold\n" + "".join(rows))
        return ["train", str(directory / "data.csv"), "--net", "mlp-tiny"]
    if case == "images":
        np.savez(directory / "data.npz", images=rng.integers(256, size=(32, 8, 8, 3), dtype=np.uint8))
        return ["train", str(directory / "data.npz"), "--net", "unet-tiny", "--post-training-loss", "frechet"]
    if case == "distillation":
        import diffusers

        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
        unet = diffusers.UNet2DModel(8, 1, 1, block_out_channels=[8], norm_num_groups=4, **blocks)
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(directory / "teacher")
        return ["distill", str(directory / "teacher"), "--post-training-loss", "dmd"]
    return ["train", "moons", "--net", "mlp-tiny"]


def read_saved_update(out: Path) -> int:
    return max((int(path.stem.removeprefix("state-")) for path in out.glob("state-*")), default=0)


def start_command(command: list[str], out: Path, checkpoint_seconds: float) -> multiprocessing.Process:
    flags = ["--out", str(out), "--checkpoint-seconds", str(checkpoint_seconds)]
    process = multiprocessing.Process(target=run_command, args=([*command, *flags],))
    process.start()
    return process


def start_and_kill(command: list[str], out: Path, after: int, while_saving: bool) -> bool:
    """Start the command, and kill it soon after update `after`. Returns whether it left a partial file."""

    def is_writing() -> bool:
        return any(out.glob(".partial-*"))

    after, process = max(after, read_saved_update(out) + 1), start_command(command, out, 1e-9)
    while process.is_alive() and read_saved_update(out) < after:
        time.sleep(0.005)
    time.sleep(random.uniform(0, 0.01))
    while while_saving and process.is_alive() and not is_writing():
        time.sleep(0.0005)
    if not process.is_alive():
        sys.exit("The command ended before it could be killed.")
    process.kill()
    process.join()
    return is_writing()


def read_outcome(out: Path) -> dict[str, object]:
    state = safetensors.numpy.load_file(max(out.glob("state-*")))
    return {
        "model file": (out / "model.safetensors").read_bytes(),
        "weights, optimizer and EMA": {name: values.tobytes() for name, values in state.items()},
        "logged updates": [
            json.loads(line)["update"] for line in (out / "metrics.jsonl").read_text().splitlines()
        ],
    }


def check_case(case: str, kill_count: int, directory: Path) -> bool:
    span = UPDATES_PER_KILL * kill_count
    command = prepare_command(case, directory)
    command += f"--batch-size 8 --device cpu --updates {span + MARGIN_UPDATES}".split()
    uninterrupted, killed = directory / "uninterrupted", directory / "killed"
    partial_write_count = sum(
        start_and_kill(command, killed, after, index % 2 == 0)
        for index, after in enumerate(sorted(random.sample(range(span), kill_count)))
    )
    for out in (uninterrupted, killed):
        start_command(command, out, 60).join()
    expected, actual = read_outcome(uninterrupted), read_outcome(killed)
    different = [name for name in expected if actual[name] != expected[name]]
    result = f"DIFFERENT {', '.join(different)}" if different else "identical"
    print(f"{case}: {kill_count} kills, {partial_write_count} while a file was being written: {result}")
    return not different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    results = []
    for case in args.cases or CASES:
        with tempfile.TemporaryDirectory() as directory:
            results.append(check_case(case, args.kills, Path(directory)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
