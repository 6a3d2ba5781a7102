"""One evaluation on float images, fields, paired images, captions and latents. Runs and scores are resumed.

python benchmarks/own_images.py fields super-resolution --minutes 5 --data DATA --judge JUDGE --out DIR

DATA is a directory of fashion-mnist-train.npz and fashion-mnist-test.npz. Each case also writes a PNG.
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from image_runs import VALIDATION_ROWS, cache_scores
from judge import Judge
from PIL import Image, ImageDraw

import isofm
from isofm.data import read
from isofm.data.images import make_grid
from isofm.model.flow_model import FlowModel
from isofm.objectives.base import Objective
from isofm.training.batches import BatchLoader
from isofm.training.config import load_config
from isofm.training.lr_scheduler import Schedule
from isofm.training.stages import Pretraining
from isofm.training.step import TrainStep
from isofm.training.training_set import TrainingSet
from isofm.utils.distributed import ProcessGroup

SAMPLE_COUNT, GRID_COLUMNS = 2000, 16

FIELD_SIDE, SLOPE_RANGE, TEST_SLOPES = 32, (1, 3), (1.2, 2.0, 2.8)
BAND_EDGES = (0.5, 2.5, 4.5, 8.5, 12.5, 23)  # in cycles per side; the last band includes the corners
WAVENUMBERS = np.hypot(*np.meshgrid(*[np.fft.fftfreq(FIELD_SIDE, 1 / FIELD_SIDE)] * 2))

SHAPE_SIDE = 16
COLORS = {"red": (230, 30, 30), "green": (30, 200, 30), "blue": (40, 60, 240), "yellow": (235, 225, 30)}
POSITIONS = ("top left", "top right", "bottom left", "bottom right")
HELD_OUT_PAIRS = set(zip(COLORS, POSITIONS, strict=True))
TRAINING_WORDINGS = (
    "a {color} {shape} in the {position}",
    "{color} {shape}, {position} corner",
    "in the {position} there is a {color} {shape}",
    "a picture of a {shape} that is {color}, at the {position}",
)
NEW_WORDINGS = {
    "validation": ("{position}: one {color} {shape}", "an image with a {color} {shape} near its {position}"),
    "test": (
        "draw a {color} {shape} at the {position}",
        "the {position} shows a small {shape} colored {color}",
    ),
}


class Case:
    """The output directory and the training settings of one case."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.args, self.directory = args, args.out / name
        self.directory.mkdir(parents=True, exist_ok=True)
        self.cpu_seconds: dict[str, float] = {}

    def train(self, data: object, name: str = "run", **settings: object) -> isofm.Generator:
        start = time.process_time()
        budget = {key: getattr(self.args, key) for key in ("minutes", "updates", "net", "post_training_loss")}
        generator = isofm.train(data, self.directory / name, **budget, **settings)
        self.cpu_seconds[name] = round(time.process_time() - start)
        return generator

    def load_fashion(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The training arrays, and the images to score against."""
        arrays = dict(np.load(self.args.data / "fashion-mnist-train.npz"))
        test = np.load(self.args.data / "fashion-mnist-test.npz")["images"]
        reference = test if self.args.split == "test" else arrays["images"][-VALIDATION_ROWS:]
        return {key: arrays[key][:-VALIDATION_ROWS] for key in ("images", "labels")}, reference

    def compute_distance(self, images: np.ndarray, reference: np.ndarray) -> float:
        return Judge(self.args.judge).score(images, reference)["fd"]

    def save_rows(self, *rows: np.ndarray) -> None:
        images = np.concatenate([row[:GRID_COLUMNS] for row in rows])
        make_grid(images, min(GRID_COLUMNS, len(rows[0]))).save(self.directory / f"{self.args.split}.png")


def measure_floats(case: Case) -> dict:
    arrays, reference = case.load_fashion()
    pixels = case.train(arrays, "uint8").sample(SAMPLE_COUNT, seed=0)
    floats = {"data": arrays["images"][..., 0] / np.float32(255), "labels": arrays["labels"]}
    samples = case.train(floats, "float32").sample(SAMPLE_COUNT, seed=0)
    quantized = np.rint(255 * samples[..., None]).astype(np.uint8)
    case.save_rows(pixels, quantized)
    return {
        "uint8_distance": case.compute_distance(pixels, reference),
        "float32_distance": case.compute_distance(quantized, reference),
        "range": [float(samples.min()), float(samples.max())],
    }


def get_field_spectrum(slopes: np.ndarray) -> np.ndarray:
    """The power of each Fourier mode, k^-slope, of periodic fields with mean 0 and variance 1."""
    power = np.where(WAVENUMBERS > 0, WAVENUMBERS, np.inf) ** -slopes[:, None, None]
    return power / power.mean((1, 2), keepdims=True)


def generate_fields(count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    slopes, noise = rng.uniform(*SLOPE_RANGE, count), rng.normal(size=(count, FIELD_SIDE, FIELD_SIDE))
    fields = np.fft.ifft2(np.fft.fft2(noise) * np.sqrt(get_field_spectrum(slopes))).real
    return {"data": fields.astype(np.float32), "condition": slopes[:, None]}


def score_fields(generator: isofm.Generator, seed: int, count: int = 1000) -> dict:
    """Ratios to the exact values: the spread over samples at a pixel, and the power of each band."""
    scores, bands = {}, np.digitize(WAVENUMBERS, BAND_EDGES).ravel()
    for slope in TEST_SLOPES:
        fields = generator.sample(count, condition=[slope], seed=seed)
        power = np.square(np.abs(np.fft.fft2(fields, norm="ortho"))).mean(0)
        expected = get_field_spectrum(np.array([slope]))
        ratios = np.bincount(bands, power.ravel())[1:] / np.bincount(bands, expected.ravel())[1:]
        scores[slope] = {
            "spread": round(float(fields.var(0).mean() ** 0.5), 3),
            "power": ratios.round(2).tolist(),
        }
    return scores


def measure_fields(case: Case) -> dict:
    generator = case.train(generate_fields(10_000))
    rows = (generator.sample(GRID_COLUMNS, condition=[slope], seed=0) for slope in TEST_SLOPES)
    case.save_rows(*((128 + 40 * row[..., None]).clip(0, 255).astype(np.uint8) for row in rows))
    return score_fields(generator, seed=int(case.args.split == "test"))


def downsample(images: np.ndarray) -> np.ndarray:
    return np.rint(images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4))).astype(np.uint8)


def compute_psnr(images: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """The mean over images, as is usual for super-resolution, and the PSNR of their pooled squared error."""
    errors = np.square((images - reference.astype(float)) / 255).mean((1, 2, 3))
    return {"psnr": -10 * np.log10(errors).mean(), "pooled_psnr": -10 * np.log10(errors.mean())}


class Regression(Objective):
    """The network as a deterministic function of its condition, under a squared error."""

    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def predict(self, x0: torch.Tensor, condition: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.net(torch.zeros_like(x0), x0.new_zeros(len(x0)), condition)

    def forward(self, batch, progress, phase):
        return {"mse": F.mse_loss(self.predict(batch.x0, batch.condition), batch.x1)}


def predict_by_regression(
    case: Case, generator: isofm.Generator, data: dict, small: np.ndarray
) -> np.ndarray:
    """Train the same network with the same optimizer, and apply it to `small`."""
    dataset, model, updates = read(data), FlowModel(generator.metadata), case.args.regression_updates
    model.conditions.fit(dataset)
    config = load_config(batch_size=64, coupling="independent", label_dropout=0, learning_rate=0.005)
    state, batches = Pretraining(model.net, config).state, BatchLoader(TrainingSet(dataset, model), config)
    step = TrainStep(Regression(model.net), state, batches, Schedule(), ProcessGroup())
    for update in range(updates):
        step(update, update / updates)
    with torch.no_grad():
        x = Regression(state.ema.net).predict(*generator.inputs(len(small), condition=small, seed=0))
    return model.processor.decode(x).numpy()


def measure_super_resolution(case: Case) -> dict:
    arrays, reference = case.load_fashion()
    data = {"images": arrays["images"], "condition_images": downsample(arrays["images"])}
    generator, truth = case.train(data), reference[:SAMPLE_COUNT]
    small = downsample(truth)
    enlarged = F.interpolate(torch.tensor(small).float().movedim(3, 1), scale_factor=2, mode="bicubic")
    methods = {
        "bicubic": enlarged.movedim(1, 3).clamp(0, 255).round().byte().numpy(),
        "regression": predict_by_regression(case, generator, data, small),
        "isofm": generator.sample(len(small), condition=small, seed=0),
    }
    case.save_rows(*methods.values(), truth)
    return {
        name: compute_psnr(images, truth) | {"distance": case.compute_distance(images, reference)}
        for name, images in methods.items()
    }


def remove_lower_half(images: np.ndarray) -> np.ndarray:
    return np.concatenate([images[:, :14], np.zeros_like(images[:, 14:])], 1)


def measure_inpainting(case: Case) -> dict:
    def compute_seam(images: np.ndarray) -> float:
        return round(float(np.abs(images[:, 14] - images[:, 13].astype(float)).mean()), 2)

    arrays, reference = case.load_fashion()
    generator = case.train(
        {"images": arrays["images"], "condition_images": remove_lower_half(arrays["images"])}
    )
    truth = reference[:SAMPLE_COUNT]
    first, second = (generator.sample(len(truth), condition=remove_lower_half(truth), seed=s) for s in (0, 1))
    case.save_rows(remove_lower_half(truth), first, second, truth)
    spread, error = (np.abs(first[:, 14:] - other[:, 14:].astype(float)).mean() for other in (second, truth))
    return {
        "changed_known_pixels": int((first[:, :14] != truth[:, :14]).sum()),
        "spread_over_error": round(float(spread / error), 2),  # 1 for the true conditional distribution
        "seam": compute_seam(first),
        "real_seam": compute_seam(truth),
        "distance": case.compute_distance(first, reference),
    }


def generate_captioned_shapes(count: int) -> dict[str, np.ndarray]:
    rng, images, captions, half = np.random.default_rng(0), [], [], SHAPE_SIDE // 2
    pairs = [pair for pair in product(COLORS, POSITIONS) if pair not in HELD_OUT_PAIRS]
    for color, position in rng.choice(pairs, count):
        shape, size = rng.choice(["circle", "square"]), rng.integers(5, 8)
        row, column = half * np.array(divmod(POSITIONS.index(position), 2)) + rng.integers(
            half - size + 1, size=2
        )
        image = Image.new("RGB", (SHAPE_SIDE, SHAPE_SIDE))
        draw = ImageDraw.Draw(image).ellipse if shape == "circle" else ImageDraw.Draw(image).rectangle
        draw((column, row, column + size - 1, row + size - 1), fill=COLORS[color])
        images.append(np.asarray(image))
        captions.append(rng.choice(TRAINING_WORDINGS).format(color=color, shape=shape, position=position))
    return {"images": np.stack(images), "captions": np.array(captions)}


def classify_shape(image: np.ndarray) -> tuple[str, str] | None:
    """The color and position of the one quadrant that holds a shape, or None if there is no such quadrant."""
    quadrants = image.reshape(2, SHAPE_SIDE // 2, 2, -1, 3).swapaxes(1, 2).reshape(4, -1, 3)
    is_lit = quadrants.max(2) > 100
    index = is_lit.sum(1).argmax()
    if is_lit[index].sum() < max(10, 0.8 * is_lit.sum()):
        return None
    mean = quadrants[index][is_lit[index]].mean(0)
    return min(COLORS, key=lambda name: np.linalg.norm(mean - COLORS[name])), POSITIONS[index]


def score_captions(generator: isofm.Generator, split: str) -> tuple[dict, list[np.ndarray]]:
    seen_pairs = sorted(set(product(COLORS, POSITIONS)) - HELD_OUT_PAIRS)
    groups = {
        "training_captions": (TRAINING_WORDINGS, seen_pairs),
        "new_wordings": (NEW_WORDINGS[split], seen_pairs),
        "held_out_pairs": (TRAINING_WORDINGS, sorted(HELD_OUT_PAIRS)),
        "both": (NEW_WORDINGS[split], sorted(HELD_OUT_PAIRS)),
    }
    scores, rows = {}, []
    for name, (wordings, pairs) in groups.items():
        requests = list(product(wordings, ("circle", "square"), pairs)) * 8
        prompts = [
            text.format(color=pair[0], shape=shape, position=pair[1]) for text, shape, pair in requests
        ]
        rows.append(generator.sample(len(prompts), prompt=prompts, seed=0))
        hits = [classify_shape(image) == pair for image, (*_, pair) in zip(rows[-1], requests, strict=True)]
        scores[name] = round(float(np.mean(hits)), 3)
    return scores, rows


def measure_captions(case: Case) -> dict:
    scores, rows = score_captions(case.train(generate_captioned_shapes(4000)), case.args.split)
    case.save_rows(*rows)
    return scores


def measure_latents(case: Case) -> dict:
    """Crops of scikit-learn's two photographs, from a directory to a PNG."""
    from sklearn.datasets import load_sample_images

    rng, photos, directory = np.random.default_rng(0), load_sample_images().images, case.directory / "crops"
    directory.mkdir(exist_ok=True)
    for index in range(case.args.crops):
        photo = photos[index % 2]
        row, column = rng.integers(np.subtract(photo.shape[:2], 255))
        Image.fromarray(photo[row : row + 256, column : column + 256]).save(directory / f"{index}.png")
    generator = case.train(directory, vae="stabilityai/sd-vae-ft-mse", resolution=256)
    case.save_rows(generator.sample(2, seed=0))
    start = time.process_time()
    generator.model.processor.precompute_latents(read(directory, resolution=256), generator.device)
    return {"cached_encoding_cpu_seconds": round(time.process_time() - start, 2)}


CASES = {
    "floats": measure_floats,
    "fields": measure_fields,
    "super-resolution": measure_super_resolution,
    "inpainting": measure_inpainting,
    "captions": measure_captions,
    "latents": measure_latents,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    for path in ("--data", "--judge", "--out"):
        parser.add_argument(path, type=Path, required=True)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--updates", type=int)
    parser.add_argument("--net")
    parser.add_argument("--post-training-loss")
    parser.add_argument("--regression-updates", type=int, default=1000)
    parser.add_argument("--crops", type=int, default=16)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    args = parser.parse_args()
    for name in args.cases:
        case = Case(name, args)
        path = case.directory / f"{args.split}.json"
        scores = cache_scores(path, lambda: CASES[name](case) | {"cpu_seconds": case.cpu_seconds})  # noqa: B023
        print(name, json.dumps(scores), flush=True)


if __name__ == "__main__":
    main()
