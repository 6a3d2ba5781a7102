"""Time each feature from the command line and from Python, on a small and a large input.

    python benchmarks/features.py IMAGES.npz [SECTION ...]

Each figure is one run with an empty cache. A command's time includes starting Python and torch. Memory is the
peak of the process's own pages, mapped files aside, as Linux reports it.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image
from timing import ISOFM, Timer, format_range, print_table, time_call

import isofm
from isofm.data import read
from isofm.training.api import plan

Case = tuple[str, tuple[object, ...], Callable[[], object]]
"""A name, the command's arguments, and the same operation in Python."""


class Benchmark:
    def __init__(self, data: Path, directory: Path, scale: float) -> None:
        self.data, self.directory, self.scale = data, directory, scale
        self.measure_command, self.get_run = cache(self._measure_command), cache(self._train_run)

    def scale_count(self, count: int, minimum: int = 1) -> int:
        return max(minimum, round(count * self.scale))

    def clear_cache(self) -> None:
        os.environ["ISOFM_CACHE"] = tempfile.mkdtemp(dir=self.directory)

    def _train_run(self, net: str = "unet-xs", seed: int = 0) -> Path:
        """One update for each stage suffices, since none of these times depends on what a model learned."""
        out = self.directory / f"{net}-{seed}"
        isofm.train(
            self.data, out, net=net, seed=seed, updates=2, batch_size=8, post_training_loss="endpoint"
        )
        return out

    def _measure_command(self, *arguments: object) -> tuple[float, float]:
        """A command's seconds, and its peak memory in MB."""
        self.clear_cache()
        peak, start_time = 0, time.perf_counter()
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen([*ISOFM, *map(str, arguments)], stdout=output, stderr=output)
            while process.poll() is None:
                pages = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, int(pages[1]) if pages else 0)
                time.sleep(0.01)
            if process.returncode:
                output.seek(0)
                raise SystemExit(f"{' '.join(process.args)} failed:\n{output.read()}")
        return time.perf_counter() - start_time, peak / 1000

    def compare_interfaces(self, title: str, cases: Iterator[Case]) -> None:
        def measure_row(name: str, arguments: tuple[object, ...], call: Callable[[], object]) -> list[str]:
            seconds, megabytes = self.measure_command(*arguments)
            self.clear_cache()
            return [name, f"{seconds:.2f}", f"{megabytes:,.0f}", f"{time_call(call):.3f}"]

        print_table(
            title,
            ["input", "command, s", "its memory, MB", "Python, s"],
            (measure_row(*case) for case in cases),
        )

    def get_sample_arguments(self, count: int) -> tuple[object, ...]:
        return "sample", self.get_run(), "-n", count, "--out", self.directory / f"samples-{count}.npz"


def measure_reading(benchmark: Benchmark) -> None:
    def create_case(count: int) -> Case:
        photos, random = benchmark.directory / f"photos-{count}", np.random.default_rng(0)
        photos.mkdir()
        # Smooth shapes under fine grain, which compress about as a photograph does.
        shapes = Image.fromarray(random.integers(30, 220, (30, 40, 3), np.uint8)).resize((4000, 3000))
        grain = random.integers(16, size=(3000, 4000, 1), dtype=np.uint8)
        Image.fromarray(np.asarray(shapes) + grain).save(first := photos / "0.jpg", quality=90)
        for index in range(1, count):
            (photos / f"{index}.jpg").write_bytes(first.read_bytes())
        arguments = "train", photos, "--resolution", 64, "--dry-run", "--out", benchmark.directory / "unused"
        arguments += "--post-training", 0  # otherwise the time includes loading the backbone
        name = f"{count} JPEGs of 12 megapixels, {first.stat().st_size / 1e6:.1f} MB each"
        return name, arguments, partial(plan, photos, resolution=64, post_training=0)

    benchmark.compare_interfaces(
        "Reading a directory at 64 pixels",
        map(create_case, (benchmark.scale_count(10, 2), benchmark.scale_count(200, 3))),
    )


def measure_sampling(benchmark: Benchmark) -> None:
    def create_case(count: int) -> Case:
        return (
            f"{count:,} samples",
            benchmark.get_sample_arguments(count),
            lambda: isofm.load(benchmark.get_run()).sample(count),
        )

    benchmark.compare_interfaces(
        "Loading unet-xs and sampling one step", map(create_case, (1, benchmark.scale_count(100_000, 20)))
    )


def measure_evaluation(benchmark: Benchmark) -> None:
    def create_case(count: int) -> Case:
        run, data = benchmark.get_run(), benchmark.data
        arguments = "eval", run, "--data", data, "--features", "random", "-n", count
        call = partial(isofm.evaluate, run, data, features="random", n=count)
        return f"{count:,} samples", arguments, call

    benchmark.compare_interfaces(
        "Scoring one step",
        map(create_case, (benchmark.scale_count(500, 20), benchmark.scale_count(10_000, 30))),
    )


def measure_reporting(benchmark: Benchmark) -> None:
    def create_case(runs: int, count: int) -> Case:
        directories = [benchmark.get_run(seed=seed) for seed in range(runs)]
        page = benchmark.directory / "report.html"
        arguments = "report", *directories, "--out", page, "-n", count
        others = [benchmark.get_run(seed=runs + 2 + seed) for seed in range(runs)]  # a run keeps its scores
        return f"{runs} x {count:,} samples", arguments, partial(isofm.report, others, page, n=count)

    benchmark.compare_interfaces(
        "Reporting",
        map(create_case, (1, 2), (benchmark.scale_count(200, 20), benchmark.scale_count(2000, 30))),
    )


def measure_export(benchmark: Benchmark) -> None:
    import onnxruntime

    def create_case(net: str) -> Case:
        run, file = benchmark.get_run(net), benchmark.directory / f"{net}.onnx"
        return net, ("export", run, "--out", file), lambda: isofm.load(run).export(file)

    def measure_latency(net: str) -> list[str]:
        generator = isofm.load(benchmark.get_run(net), device="cpu")
        noise, condition = generator.inputs(1)
        inputs = {name: tensor.numpy() for name, tensor in ({"noise": noise} | condition).items()}
        session = onnxruntime.InferenceSession(benchmark.directory / f"{net}.onnx")
        calls = {"onnx": partial(session.run, None, inputs), "torch": partial(generator.sample, 1)}
        return [
            net,
            *(format_range(1e3 * seconds) for seconds in Timer(5, 0.2 * benchmark.scale).run(calls).values()),
        ]

    nets = "unet-xs", "unet-m"
    benchmark.compare_interfaces("Exporting one step", map(create_case, nets))
    print_table(
        "Latency of one step at batch 1",
        ["network", "ONNX Runtime, ms", "PyTorch, ms"],
        map(measure_latency, nets),
    )


def measure_growth(benchmark: Benchmark) -> None:
    data = read(benchmark.data)

    def prepare_training(count: int) -> tuple[object, ...]:
        rows, file = np.arange(count) % len(data), benchmark.directory / f"data-{count}.npz"
        np.savez(file, images=data.examples[rows], labels=data.labels[rows])
        updates = benchmark.scale_count(20)
        return "train", file, "--out", file.with_suffix(""), "--net", "unet-xs", "--updates", updates

    def measure_row(name: str, get_arguments: Callable[[int], tuple[object, ...]], count: int) -> list[str]:
        (seconds, memory), (more_seconds, more_memory) = (
            benchmark.measure_command(*get_arguments(n)) for n in (count, 10 * count)
        )
        return [
            f"{count:,} to {10 * count:,} {name}",
            f"{seconds:.1f} to {more_seconds:.1f} ({more_seconds / seconds:.1f}x)",
            f"{memory:,.0f} to {more_memory:,.0f} ({more_memory / memory - 1:+.0%})",
        ]

    cases = (
        ("training images, the same updates", prepare_training, benchmark.scale_count(50_000, 100)),
        ("samples", benchmark.get_sample_arguments, benchmark.scale_count(10_000, 2)),
    )
    print_table(
        "Ten times the size",
        ["input", "seconds", "peak memory, MB"],
        (measure_row(*case) for case in cases),
    )


SECTIONS = {
    "reading": measure_reading,
    "sampling": measure_sampling,
    "evaluating": measure_evaluation,
    "reporting": measure_reporting,
    "exporting": measure_export,
    "growth": measure_growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="small labeled images")
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input")
    args = parser.parse_intermixed_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(args.data, Path(directory), args.scale)
        for name in args.sections or SECTIONS:
            SECTIONS[name](benchmark)


if __name__ == "__main__":
    main()
