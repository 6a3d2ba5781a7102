"""How long isofm, at its default steps, takes to reach the score that the better peer reaches in ten minutes.

    python benchmarks/time_to_quality.py TRAIN.npz TEST.npz --judge SCORE --out DIRECTORY

Repeating the command resumes it. A peer's minutes are training alone; ours are the whole command.

As shipped, torchcfm follows its conditional MNIST example. flow_matching follows its image example, but with
that same small U-Net: its package has no network, and the example's is far too large for a CPU. Their own
solvers would take hours for 10,000 samples, so they are timed on one batch, and the score comes from eight
midpoint steps of the same ODE. The table gives the gap between the two, in gray levels on that batch.

At their best, both get a network that suits the budget, a tuned loop, a decaying learning rate, and the
solver, steps and guidance that score best on images held out from the training set.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import peers
import torch
from judge import Judge
from safetensors.torch import load_model, save_model
from timing import ISOFM, print_table, run_command, time_call
from torch import nn
from torchdiffeq import odeint

import isofm
from isofm.conditions import ConditionEncoders
from isofm.data import Dataset, read
from isofm.flow.sampling import generate_noise
from isofm.nets import Architecture, build
from isofm.processors import create_processor
from isofm.utils.devices import supports_bfloat16
from isofm.utils.files import write_atomically

BUDGET_SECONDS = (10, 15, 20, 30, 45, 60, 90, 130, 200, 300, 450, 600)  # seconds
SOLVERS = (
    *product(["euler"], (2, 4, 8, 16)),
    *product(["midpoint"], (4, 8, 16)),
    *product(["adams-bashforth"], (4, 8, 16, 32)),
)
GUIDANCES = (1, 1.5, 2, 3)
FORMS = ("as shipped", "at its best")
BATCH_SIZE = 50


@dataclass(frozen=True)
class Sampler:
    method: str
    steps: int | None = None
    """None for an adaptive method."""
    guidance: float = 1

    def __str__(self) -> str:
        return f"{self.method} {self.steps or 'adaptive'}, guidance {self.guidance}"

    @torch.inference_mode()
    def draw_samples(self, net: nn.Module, data: Dataset, count: int, bfloat16: bool) -> np.ndarray:
        """Both peers pass their ODE to torchdiffeq, which lacks the two-step Adams-Bashforth rule."""
        schema, times = data.schema, torch.linspace(0, 1, (self.steps or 1) + 1)
        processor, null = create_processor(schema), ConditionEncoders(schema).get_null(torch.device("cpu"))
        velocity = net if self.guidance == 1 else isofm.guided(net, self.guidance, null=null)

        def evaluate_field(labels, t, x):
            with torch.autocast("cpu", torch.bfloat16, bfloat16):
                return velocity(x, t.expand(len(x)), {"label": labels}).float()

        def solve_ode(noise, labels):
            field = partial(evaluate_field, labels)
            if self.method == "adams-bashforth":
                return isofm.sample(lambda x, t: field(t, x), noise, self.steps, solver=self.method)
            return odeint(field, noise, times, method=self.method, atol=1e-4, rtol=1e-4)[-1]

        noises, labels = (
            generate_noise(0, 0, count, processor.model_shape),
            torch.arange(count) % len(schema.classes),
        )
        endpoints = list(map(solve_ode, noises.split(BATCH_SIZE), labels.split(BATCH_SIZE)))
        return processor.decode(torch.cat(endpoints)).numpy()


@dataclass(frozen=True)
class Peer:
    path: Callable[[], peers.ProbabilityPath]
    settings: peers.Settings
    sampler: Sampler | None = None
    """Its example's, or None to search for the best."""


MINIMAL = peers.Settings(128, label_dropout=0, clip=None, ema_decay=None)
# Over 1,000 updates, 5e-3 beat 1e-3 and 2e-3 on held-out images, and 1e-2 diverged. Longer runs need less.
TUNED = peers.Settings(64, tuned=True, learning_rate=3e-3, betas=(0.9, 0.99))
PEERS = {
    "torchcfm, as shipped": Peer(peers.create_torchcfm_path, MINIMAL, Sampler("dopri5")),
    "flow_matching, as shipped": Peer(
        peers.create_flow_matching_path,
        replace(
            MINIMAL,
            batch_size=32,
            learning_rate=1e-4,
            betas=(0.9, 0.95),
            weight_decay=0.01,
            label_dropout=0.2,
        ),
        Sampler("midpoint", 100, guidance=1.2),
    ),
    "torchcfm, at its best": Peer(partial(peers.create_torchcfm_path, transport=True), TUNED),
    "flow_matching, at its best": Peer(peers.create_flow_matching_path, TUNED),
}


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.judge, self.test = args, Judge(args.judge), read(args.test).examples
        data = read(args.train)
        order = np.random.default_rng(0).permutation(len(data))
        self.validation, self.train = (
            data.examples[order[: args.validation]],
            data.take(order[args.validation :]),
        )
        args.out.mkdir(parents=True, exist_ok=True)
        self.file = args.out / "results.json"
        self.results = json.loads(self.file.read_text()) if self.file.exists() else {}
        protocol = {name: str(value) for name, value in vars(args).items() if name not in ("out", "ladder")}
        if self.get_or_measure("protocol", lambda: protocol) != protocol:
            raise SystemExit(f"{self.file} was measured with {self.results['protocol']}. Choose a new --out.")

    def get_or_measure(self, name: str, measure: Callable[[], dict]) -> dict:
        if name not in self.results:
            self.results[name] = measure()
            with write_atomically(self.file) as temporary:
                temporary.write_text(json.dumps(self.results, indent=1))
        return self.results[name]

    def measure_peer(self, name: str) -> dict:
        peer, weights = (
            PEERS[name],
            self.args.out / f"{name.replace(', ', '-').replace(' ', '-')}.safetensors",
        )
        trained = self.get_or_measure(f"{name}: training", partial(self._train_peer, peer, weights))
        net = self._build_network(peer).eval()
        load_model(net, weights)
        bfloat16 = peer.settings.tuned and supports_bfloat16(torch.device("cpu"))

        def draw_samples(sampler: Sampler, count: int) -> np.ndarray:
            return sampler.draw_samples(net, self.train, count, bfloat16)

        def get_validation_distance(sampler: Sampler) -> float:
            return self.get_or_measure(
                f"{name}: {sampler}",
                lambda: self.judge.score(draw_samples(sampler, len(self.validation)), self.validation),
            )["fd"]

        if peer.sampler:
            sampler, scored = peer.sampler, replace(peer.sampler, method="midpoint", steps=8)
        else:
            guidance = min(
                (Sampler("midpoint", 8, g) for g in GUIDANCES), key=get_validation_distance
            ).guidance
            sampler = scored = min(
                (Sampler(*solver, guidance) for solver in SOLVERS), key=get_validation_distance
            )
        count = self.args.shipped_samples if peer.sampler else self.args.samples
        start_time = time.perf_counter()
        own = draw_samples(sampler, min(BATCH_SIZE if peer.sampler else 10 * BATCH_SIZE, count))
        rate = len(own) / (time.perf_counter() - start_time)
        images = draw_samples(scored, count)
        gap = np.abs(own.astype(float) - images[: len(own)]).mean()
        sampling = {"sampler": str(sampler), "samples": count, "rate": rate, "gap": gap}
        return trained | sampling | self.judge.score(images, self.test)

    def measure_isofm(self, seconds: float) -> dict:
        data, run = self.args.out / "train.npz", self.args.out / f"isofm-{seconds:g}"
        np.savez(data, images=self.train.examples, labels=self.train.labels)
        if run.exists():  # left by an interrupted command, whose time is unknown
            shutil.rmtree(run)
        wall_seconds = time_call(
            run_command, *ISOFM, "train", data, "--out", run, "--minutes", seconds / 60, "--device", "cpu"
        )
        generator, count = isofm.load(run, device="cpu"), self.args.samples
        start_time = time.perf_counter()
        images = generator.sample(count, seed=0)
        rate = count / (time.perf_counter() - start_time)
        log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        # The distance falls as the count grows, so each target is compared at its own sample count.
        scores = {n: self.judge.score(images[:n], self.test) for n in {count, self.args.shipped_samples}}
        targets = {"as shipped": scores[self.args.shipped_samples]["fd"], "at its best": scores[count]["fd"]}
        sampler = generator.create_sampler()
        sampling = {"sampler": f"{sampler.solver} {sampler.steps}", "samples": count, "rate": rate, "gap": 0}
        return {"seconds": wall_seconds, "updates": log[-1]["update"]} | sampling | scores[count] | targets

    def _build_network(self, peer: Peer) -> nn.Module:
        torch.manual_seed(0)
        schema = self.train.schema
        if not peer.settings.tuned:
            return peers.TorchcfmUNet(self.train)
        if self.args.best_net == "torchcfm":  # with its attention moved from the finest level to the coarsest
            net = peers.TorchcfmUNet(self.train, attention_resolutions=str(schema.shape[1] // 4))
            return net.to(memory_format=torch.channels_last)
        return build(
            Architecture.named(self.args.best_net, create_processor(schema).model_shape, len(schema.classes))
        )

    def _train_peer(self, peer: Peer, weights: Path) -> dict:
        loop = peers.Loop(peer.path(), self._build_network(peer), self.train, peer.settings)
        start_time, budget = time.perf_counter(), 60 * self.args.minutes
        while (progress := (time.perf_counter() - start_time) / budget) < 1:
            loop.update(min(1, (loop.updates + 1) / 50, 2 * (1 - progress)) if peer.settings.tuned else 1)
        save_model(loop.ema.to(memory_format=torch.contiguous_format), weights)
        return {"seconds": progress * budget, "updates": loop.updates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path, help="labeled images")
    parser.add_argument("test", type=Path)
    parser.add_argument("--judge", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a directory for results.json and the models")
    parser.add_argument("--minutes", type=float, default=10, help="for each peer")
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--shipped-samples", type=int, help="fewer, for the slow networks as shipped")
    parser.add_argument("--validation", type=int, default=2000, help="images held out from the training set")
    parser.add_argument("--best-net", default="unet-s", help="for the peers at their best: ours, or torchcfm")
    parser.add_argument(
        "--ladder", type=float, nargs="+", default=BUDGET_SECONDS, help="our budgets, in seconds"
    )
    args = parser.parse_args()
    args.shipped_samples = min(args.shipped_samples or args.samples, args.samples)

    comparison = Comparison(args)
    results = {
        name: comparison.get_or_measure(name, partial(comparison.measure_peer, name)) for name in PEERS
    }
    targets = {form: min(results[name]["fd"] for name in PEERS if name.endswith(form)) for form in FORMS}
    reached: dict[str, float] = {}
    for seconds in args.ladder:
        name = f"isofm, {seconds:g} s"
        result = results[name] = comparison.get_or_measure(name, partial(comparison.measure_isofm, seconds))
        reached = {form: result["seconds"] for form in FORMS if result[form] <= targets[form]} | reached
        if len(reached) == len(FORMS):
            break

    columns = {
        "seconds": "{seconds:.0f}",
        "updates": "{updates:,}",
        "sampler": "{sampler}",
        "samples": "{samples:,}",
        "fd": "{fd:.3f}",
        "recall": "{recall:.2f}",
        "samples a second": "{rate:,.1f}",
        "solver gap": "{gap:.1f}",
    }
    rows = ([name, *(cell.format(**result) for cell in columns.values())] for name, result in results.items())
    print_table("Scores on the test images", ["candidate", *columns], rows)
    cells = {
        form: [f"{wall_seconds:.0f}", f"{60 * args.minutes / wall_seconds:.1f}"]
        for form, wall_seconds in reached.items()
    }
    print_table(
        "Time to the better peer's score",
        ["peer", "its fd", "our seconds", "times less"],
        ([form, f"{targets[form]:.3f}", *cells.get(form, ["not reached", ""])] for form in FORMS),
    )


if __name__ == "__main__":
    main()
