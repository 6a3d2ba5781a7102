"""Check the image scores on real images, against an independent scorer and under known corruptions.

DATA is an .npz of uint8 `images` and their `labels`, such as CIFAR-10's test split. JUDGE is an external
scoring script that prints {"fd": ...} for two such files, and defines `Classifier`, `WEIGHTS` and `embed`.
"""

import argparse
import runpy
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from judge import Judge
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter

import isofm
from isofm.metrics.score import Score

BLUR_SIGMAS = (0.5, 1, 2)  # standard deviations, in pixels
NOISE_SIGMAS = (8, 16, 32)  # standard deviations, in 8-bit levels


def blur_images(images: np.ndarray, sigma: float) -> np.ndarray:
    return gaussian_filter(images.astype(np.float32), (0, sigma, sigma, 0)).round().astype(np.uint8)


def add_noise(images: np.ndarray, sigma: float) -> np.ndarray:
    noise = np.random.default_rng(0).normal(0, sigma, images.shape)
    return (images + noise).round().clip(0, 255).astype(np.uint8)


def score_images(samples: np.ndarray, real: np.ndarray, features: str | Callable) -> Score:
    return isofm.evaluate({"images": samples}, {"images": real}, features=features, copies=False)[0]


def check_judge_agreement(judge: Path, samples: np.ndarray, real: np.ndarray) -> bool:
    script = runpy.run_path(str(judge))
    net = script["Classifier"](real.shape[-1]).eval()
    net.load_state_dict(load_file(judge.with_name(script["WEIGHTS"][real.shape[1:]])))
    print(f"\nThe judge's features, {len(samples)} against {len(real)} images\n")
    print("| samples | the judge's fd | isofm |\n|---|---|---|")
    errors = []
    for name, images in {"real": samples, "blur 1": blur_images(samples, 1)}.items():
        expected = Judge(judge).score(images, real)["fd"]
        actual = score_images(images, real, lambda batch: script["embed"](net, batch.cpu().numpy())).distance
        print(f"| {name} | {expected:.3f} | {actual:.5f} |")
        errors.append(abs(actual - expected))
    return max(errors) < 6e-4  # the judge prints three decimals


def check_monotonicity(
    features: str, samples: np.ndarray, real: np.ndarray, class_subset: np.ndarray
) -> bool:
    print(f"\n{features}, {len(samples)} against {len(real)} images\n")
    print("| samples | fd | kid | precision | recall |\n|---|---|---|---|---|")

    def print_row(name: str, images: np.ndarray) -> float:
        result = score_images(images, real, features)
        print(f"| {name} |", " | ".join(f"{value:.4g}" for value in result.values.values()), "|", flush=True)
        return result.distance

    baseline = print_row("real", samples)
    sweeps = (
        [print_row(f"blur {sigma}", blur_images(samples, sigma)) for sigma in BLUR_SIGMAS],
        [print_row(f"noise {sigma}", add_noise(samples, sigma)) for sigma in NOISE_SIGMAS],
        [print_row("half the classes", class_subset)],
    )
    return all(lower < higher for sweep in sweeps for lower, higher in pairwise([baseline, *sweep]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--judge", type=Path)
    parser.add_argument("-n", type=int, default=3000, help="images in each set")
    parser.add_argument("--dinov2-n", type=int, default=3000, help="the same for DINOv2, which is slow")
    args = parser.parse_args()

    with np.load(args.data) as file:
        indices = np.random.default_rng(0).permutation(len(file["labels"]))
        images, labels = file["images"][indices], file["labels"][indices]
    checks = {}
    if args.judge:
        checks["judge"] = check_judge_agreement(args.judge, images[args.n : 2 * args.n], images[: args.n])
    for features, n in {"random": args.n, "dinov2": args.dinov2_n}.items():
        class_subset = images[n:][labels[n:] <= labels.max() // 2][:n]
        checks[features] = check_monotonicity(features, images[n : 2 * n], images[:n], class_subset)
    failed = [name for name, passed in checks.items() if not passed]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
