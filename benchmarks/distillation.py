"""An unconditional diffusers pipeline distilled to one step, against its own DDIM sampler and two peers.

Each peer's learning rate is the best in DINOv2 on validation images. Repeating the command resumes it.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMPipeline
from distillation_peers import PEERS, load_peer, train_peer
from headline import Scorer
from image_runs import ImageRuns, create_parser, read_update_count
from timing import print_table, select_clock

import isofm
from isofm.utils.devices import select_device

METHODS = ("data", "data-free", *PEERS)


def sample_ddim(teacher: str, steps: int, count: int) -> np.ndarray:
    device = select_device()
    pipeline = DDIMPipeline.from_pretrained(teacher).to(device)
    pipeline.set_progress_bar_config(disable=True)
    size, generator = 50 if device.type == "cpu" else 1000, torch.Generator().manual_seed(0)
    draw = partial(pipeline, size, generator, num_inference_steps=steps, output_type="np")
    return (
        (255 * np.concatenate([draw().images for _ in range(0, count, size)]))[:count]
        .round()
        .astype(np.uint8)
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--teacher", required=True, help="a Hub ID, or a directory from diffusers_teacher.py")
    parser.add_argument("--teacher-steps", type=int, nargs="*", default=[25])
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--peer-minutes", type=float, default=10)
    parser.add_argument("--peer-rates", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3])
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument(
        "--side", type=int, default=112, help="the resolution at which DINOv2 sees the images"
    )
    args = parser.parse_args()
    runs, rows = ImageRuns(args), []
    runs.out.mkdir(parents=True, exist_ok=True)
    scorer = Scorer(runs, args.side, args.samples)

    def add_row(name: str, updates: object, scores: dict[str, float]) -> None:
        rows.append([name, updates, *(f"{scores[key]:.4g}" for key in ("dinov2", "fd", "recall", "copies"))])

    def score_peer(path: Path, split: str) -> dict[str, float]:
        return scorer.score_images(
            runs.out, path.stem, split, lambda count: load_peer(path, args.teacher)(count)
        )

    for method in args.methods:
        if method in PEERS:
            paths = [
                runs.out / f"{method}-{args.peer_minutes:g}-{rate:g}.safetensors" for rate in args.peer_rates
            ]
            for path, rate in zip(paths, args.peer_rates, strict=True):
                if not path.exists():
                    with select_clock(args.cpu_time):
                        train_peer(
                            method, args.teacher, runs.training["images"], rate, args.peer_minutes, path
                        )
            best = min(paths, key=lambda path: score_peer(path, "validation")["dinov2"])
            add_row(best.stem, "", score_peer(best, "test"))
            continue
        run = runs.out / "_".join([method, *(f"{key}-{value}" for key, value in runs.overrides.items())])
        data = runs.training if method == "data" else None
        with select_clock(args.cpu_time):
            isofm.distill(
                args.teacher, data, out=run, flips=runs.flips and method == "data", **runs.overrides
            )
        add_row(f"isofm, {method}", f"{read_update_count(run):,}", scorer.score(run, "test"))
    for steps in args.teacher_steps:
        draw_images = partial(sample_ddim, args.teacher, steps)
        add_row(
            f"DDIM, {steps} steps", "", scorer.score_images(runs.out, f"ddim-{steps}", "test", draw_images)
        )
    print_table(args.name, ["sampler", "updates", "DINOv2", "judge", "recall", "copies"], rows)


if __name__ == "__main__":
    main()
