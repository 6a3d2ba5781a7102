"""Speed beside torchcfm, flow_matching and a plain loop, with ratios taken within each round.

    python benchmarks/speed.py [SECTION ...]
    python benchmarks/speed.py --device cuda

A cell is the median over the rounds, then their range. The data is random, since speed does not depend on
it, except in pairing: give that real images with --data.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import peers
import torch
from plain_loop import create_plain_loop
from timing import ISOFM, Timer, format_range, print_table, run_command

import isofm
from isofm.data import Dataset, read
from isofm.model.run_directory import RunDirectory
from isofm.nets import Architecture, Network, build
from isofm.processors import create_processor
from isofm.training.plan import TrainingPlan
from isofm.training.run import TrainingRun
from isofm.training.step import TrainStep
from isofm.utils.distributed import ProcessGroup

# network: the shape of an example, and the batch size
CASES = {"unet-s": ((28, 28, 1), 64), "dit-s/2": ((32, 32, 3), 32), "mlp-m": ((10,), 256)}
PAPER_IMAGES = 2500 * 50_000


def generate_data(shape: tuple[int, ...], count: int = 8192) -> Dataset:
    values = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
    examples = {"images": values} if len(shape) == 3 else {"data": values.astype(np.float32)}
    return read(examples | {"labels": np.arange(count) % 10})


def build_network(name: str, data: Dataset) -> Network:
    return build(
        Architecture.named(name, create_processor(data.schema).model_shape, len(data.schema.classes))
    )


def create_step(data: Dataset, net: str, **settings: object) -> TrainStep:
    plan = TrainingPlan(data, None, None, net, {"device": "cpu", "post_training_loss": "endpoint"} | settings)
    with tempfile.TemporaryDirectory() as directory:  # empty, so there is no checkpoint to restore
        run = TrainingRun(plan, RunDirectory(Path(directory)), ProcessGroup())
    return run.pretraining.create_step(run.data, run.group)


def create_update(data: Dataset, net: str, **settings: object) -> Callable[[], object]:
    """Returns a function that makes one update, drawing its batch included."""
    step, indices = create_step(data, net, **settings), itertools.count()
    return lambda: step(next(indices), 0.5)


def create_builders(args: argparse.Namespace, build: Callable, *case: object, **settings: object) -> dict:
    modes = {"isofm, not compiled": False} | ({} if args.compile == "none" else {"isofm, compiled": True})
    return {name: partial(build, *case, compile=compiled, **settings) for name, compiled in modes.items()}


def print_rates(
    title: str, times: dict[str, np.ndarray], unit: str = "updates", units_per_update: int = 1
) -> None:
    own_names = [name for name in times if name.startswith("isofm")]
    print_table(
        title,
        ["loop", f"{unit} a second", *(f"{name}: times as fast" for name in own_names)],
        (
            [
                name,
                format_range(units_per_update / seconds, ",.2f"),
                *(format_range(seconds / times[own]) for own in own_names),
            ]
            for name, seconds in times.items()
        ),
    )


def create_isofm_case(net: str, **settings: object) -> Callable[[], object]:
    return create_update(generate_data(CASES[net][0], 1024), net, **settings)


def create_peer_case(
    net: str, path: Callable[[], peers.ProbabilityPath], settings: peers.Settings
) -> Callable[[], object]:
    data = generate_data(CASES[net][0], 1024)
    return peers.Loop(path(), build_network(net, data), data, settings).update


def create_plain_case(size: int) -> Callable[[], object]:
    data = generate_data(CASES["unet-s"][0], 1024)
    return create_plain_loop(build_network("unet-s", data), data, size, muon=True)


def measure_updates(args: argparse.Namespace, timer: Timer) -> None:
    for net in args.nets:
        size = args.batch_size or CASES[net][1]
        candidates = create_builders(
            args, create_isofm_case, net, batch_size=size, recipe="fm", optimizer="adamw"
        )
        for peer, path in {
            "torchcfm": peers.create_torchcfm_path,
            "flow_matching": peers.create_flow_matching_path,
        }.items():
            for form, tuned in (("as shipped", False), ("at its best", True)):
                settings = peers.Settings(size, tuned, compiled=tuned and args.compile == "all")
                candidates[f"{peer}, {form}"] = partial(create_peer_case, net, path, settings)
        title = f"{net} at batch {size}: plain flow matching, AdamW, clipping, EMA"
        print_rates(title, timer.run_isolated(candidates))


def measure_plain_loop(args: argparse.Namespace, timer: Timer) -> None:
    size = args.batch_size or 64
    candidates = create_builders(
        args, create_isofm_case, "unet-s", batch_size=size, recipe="iso", optimizer="muon"
    )
    candidates["plain, eager float32"] = partial(create_plain_case, size)
    print_rates(f"unet-s at batch {size}: the recipe iso, Muon", timer.run_isolated(candidates))


def measure_penalty(args: argparse.Namespace, timer: Timer) -> None:
    compiled, size = args.compile == "all", args.batch_size or 64
    loop = partial(create_update, generate_data((28, 28, 1)), "unet-s", batch_size=size, compile=compiled)
    shares = {str(share): loop(recipe="iso", share=share) for share in (1, 0.5, 0.25)}
    times = timer.run({"fm": loop(recipe="fm")} | shares)
    print_table(
        f"The penalty's cost: unet-s at batch {size}, {'compiled' if compiled else 'eager'}",
        ["share of the rows", "time over plain flow matching"],
        ([share, format_range(times[share] / times["fm"] - 1, "+.0%")] for share in shares),
    )


def measure_pairing(args: argparse.Namespace, timer: Timer) -> None:
    from torchcfm.optimal_transport import OTPlanSampler

    data = read(args.data) if args.data else generate_data((28, 28, 1))

    def measure_row(size: int) -> list[object]:
        x1 = create_processor(data.schema).encode(torch.tensor(data.examples[:size])).contiguous()
        x0, pair = torch.randn_like(x1), OTPlanSampler("exact").sample_plan
        own, peer = timer.run({"a": partial(isofm.couple, x0, x1), "b": partial(pair, x0, x1)}).values()
        return [size, format_range(1e3 * own), format_range(1e3 * peer), format_range(peer / own)]

    header = ["batch", "couple, ms", "torchcfm, ms", "times as fast"]
    print_table(
        f"Pairing examples of shape {data.schema.shape}", header, map(measure_row, (64, 128, 256, 512, 1024))
    )

    # A pool serves many updates, so timing updates alone would catch it in some rounds and not in others.
    def create_pool_loader(coupling: str) -> Callable[[], object]:
        batches = create_step(data, "unet-s", coupling=coupling, **settings).batches
        pool_starts = itertools.count(0, batches.batches_per_pool)
        return lambda: batches[next(pool_starts)]

    settings = {"batch_size": args.batch_size or 64, "compile": False}
    fast = create_step(data, "unet-s", **settings)
    times = timer.run(
        {
            "pooled": create_pool_loader("pooled"),
            "independent": create_pool_loader("independent"),
            "update": partial(fast, 0, 0.5),
        }
    )
    cost = (times["pooled"] - times["independent"]) / fast.batches.batches_per_pool
    print_table(
        f"Pooled pairing: the default recipe, unet-s at batch {fast.batches.size}, eager",
        ["ms an update", "fraction of an update"],
        [[format_range(1e3 * cost), format_range(cost / (cost + times["update"]), ".1%")]],
    )


def measure_startup(args: argparse.Namespace, timer: Timer) -> None:
    def time_import(statement: str) -> np.ndarray:
        code = f"import time, torch; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return np.array(
            [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(timer.rounds)]
        )

    def run_first_update() -> None:
        with tempfile.TemporaryDirectory() as directory:
            run_command(*ISOFM, "train", "digits", "--updates", 1, "--out", Path(directory, "run"))

    times = timer.run(
        {
            "`isofm --help`": partial(run_command, *ISOFM, "--help"),
            "`isofm train digits --updates 1`, saving and exit included": run_first_update,
        }
    )
    for statement in ("import isofm", "from isofm import couple, isokinetic, sample"):
        times[f"`{statement}`, beyond torch"] = time_import(statement)
    print_table(
        "Starting", ["what", "seconds"], ([name, format_range(seconds)] for name, seconds in times.items())
    )


def measure_gpu_unet(args: argparse.Namespace, timer: Timer) -> None:
    data, size = generate_data((32, 32, 3), 50_000), args.batch_size or 256
    settings = {"recipe": "fm", "batch_size": size, "device": "cuda"}
    candidates = {
        name: build()
        for name, build in create_builders(args, create_update, data, "unet-l", **settings).items()
    }
    with mock.patch("isofm.training.step.CudaGraphFunction", lambda function: function):
        candidates["without a CUDA graph"] = update = create_update(data, "unet-l", compile=False, **settings)
        update()
    print_rates(f"unet-l at batch {size}: plain flow matching, Muon", timer.run(candidates), "images", size)


def measure_gpu_dit(args: argparse.Namespace, timer: Timer) -> None:
    data, size, device = generate_data((32, 32, 3)), args.batch_size or 256, args.device
    paper = {"preset": "paper", "recipe": "iso", "batch_size": size, "device": device}
    candidates = {
        name: build()
        for name, build in create_builders(args, create_update, data, "dit-s/2", **paper).items()
    }
    candidates["isofm, with the paper's pairing"] = create_update(
        data, "dit-s/2", coupling="ot", compile=args.compile != "none", **paper
    )
    candidates["plain, eager bfloat16"] = create_plain_loop(
        build_network("dit-s/2", data), data, size, muon=False, bfloat16=True, device=device
    )
    times = timer.run(candidates)
    print_rates(f"dit-s/2 at batch {size}: the paper's settings, with the penalty", times, "images", size)
    hours = ([name, format_range(seconds * PAPER_IMAGES / size / 3600)] for name, seconds in times.items())
    print_table("One of the paper's runs at those rates", ["loop", "hours"], hours)


SECTIONS = {
    "updates": measure_updates,
    "plain": measure_plain_loop,
    "penalty": measure_penalty,
    "pairing": measure_pairing,
    "start": measure_startup,
}
GPU_SECTIONS = {"unet": measure_gpu_unet, "dit": measure_gpu_dit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help=f"cuda has the sections {', '.join(GPU_SECTIONS)}",
    )
    parser.add_argument("--data", type=Path, help="labeled images, for the section pairing")
    parser.add_argument("--nets", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--compile",
        choices=("none", "ours", "all"),
        default="ours",
        help="all also compiles the peers at their best, and the section penalty",
    )
    parser.add_argument("--batch-size", type=int, help="overrides each case's batch size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for each candidate in each round")
    args = parser.parse_intermixed_args()
    on_gpu = args.device == "cuda"
    sections = GPU_SECTIONS if on_gpu else SECTIONS
    if unknown := set(args.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()!r}")

    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__}, {hardware}, {args.rounds} rounds")
    for section in (sections[name] for name in args.sections or sections):
        section(args, Timer(args.rounds, args.seconds))


if __name__ == "__main__":
    main()
