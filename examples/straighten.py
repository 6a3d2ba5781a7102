"""Turn a trained flow-matching model into a one-step generator, in a fifth of its training budget.

With `init=` or `net=`, `isofm.train` runs both stages: it straightens the flow, then post-trains a copy.

python examples/straighten.py images.npz
python examples/straighten.py images.npz --model torchcfm
"""

import argparse
import copy
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss

import isofm
from isofm.data import read
from isofm.model.flow_model import FlowModel
from isofm.processors import create_processor

STEPS = (1, 32)  # the default model takes 1 step with its post-trained network, or 16 or more with its flow


def get_budget(args, fraction=1):
    """Return the keyword of `isofm.train` that limits training to `fraction` of the budget."""
    if args.updates:
        return {"updates": math.ceil(fraction * args.updates)}
    return {"minutes": fraction * args.minutes}


def fine_tune_model(data, args, **initial_model):
    """Straighten and post-train the model that `initial_model`, the keyword `init` or `net`, specifies."""
    budget = get_budget(args, args.fraction)
    return isofm.train(data, post_training_loss=args.post_training_loss, **budget, **initial_model)


def train_isofm_models(data, args):
    with tempfile.TemporaryDirectory() as run_directory:
        plain = isofm.train(data, run_directory, recipe="fm", **get_budget(args))
        return plain, fine_tune_model(data, args, init=run_directory)


class UNet(nn.Module):
    """torchcfm's U-Net, with its arguments in the order (x, t, label)."""

    def __init__(self, shape, classes):
        from torchcfm.models.unet import UNetModel

        super().__init__()
        sizes = {"channel_mult": (1, 2, 2), "attention_resolutions": str(shape[-1] // 4)}
        self.unet = UNetModel(shape, 32, 1, class_cond=True, num_classes=classes, **sizes)

    def forward(self, x, t, label):
        return self.unet(t, x, label)


def train_torchcfm_models(data, args):
    from torchcfm import ConditionalFlowMatcher

    processor = create_processor(data.schema).fit(data)
    images, labels = processor.encode(torch.tensor(data.examples)), torch.tensor(data.labels)
    model, matcher = UNet(processor.model_shape, len(data.schema.classes)), ConditionalFlowMatcher()
    optimizer = torch.optim.Adam(model.parameters())
    deadline, update_count = time.monotonic() + 60 * args.minutes, 0
    while update_count < args.updates if args.updates else time.monotonic() < deadline:
        update_count += 1
        rows = torch.randint(len(images), (64,))
        x1 = images[rows]
        t, x_t, target = matcher.sample_location_and_conditional_flow(torch.randn_like(x1), x1)
        optimizer.zero_grad()
        mse_loss(model(x_t, t, labels[rows]), target).backward()
        optimizer.step()
    optimizer.zero_grad()

    straightened = fine_tune_model(data, args, net=copy.deepcopy(model))

    metadata = straightened.metadata.model_copy(update={"is_two_stage": False, "student_times": None})
    return isofm.Generator(FlowModel(metadata, model)), straightened


def main(argv=None):
    trainers = {"isofm": train_isofm_models, "torchcfm": train_torchcfm_models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="labeled images in any form that `isofm train` reads")
    parser.add_argument("--model", choices=trainers, default="isofm")
    parser.add_argument("--minutes", type=float, default=2, help="the training time of the plain model")
    parser.add_argument("--updates", type=int, help="a reproducible budget that overrides --minutes")
    parser.add_argument("--fraction", type=float, default=0.2, help="of that budget, for fine-tuning")
    parser.add_argument("--post-training-loss", default="auto", help="frechet-offline needs no download")
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--out", type=Path, help="the output directory for the samples")
    args = parser.parse_args(argv)

    data = read(args.data)
    order = np.random.default_rng(0).permutation(len(data))
    test_data, train_data = map(data.take, np.split(order, [min(2000, len(data) // 5)]))
    torch.manual_seed(0)
    generators = trainers[args.model](train_data, args)

    print(f"{'Frechet distance, steps':28}" + "".join(f"{steps:10}" for steps in STEPS))
    for name, generator in zip(("plain", "straightened"), generators, strict=True):
        distances = []
        for steps in STEPS:
            images = generator.sample(args.samples, steps=steps, seed=0)
            distances.append(isofm.evaluate(images, test_data, features="random", copies=False)[0].distance)
            if args.out:
                args.out.mkdir(parents=True, exist_ok=True)
                np.savez(args.out / f"{args.model}-{name}-{steps}.npz", images=images)
        print(f"{name:28}" + "".join(f"{distance:10.4g}" for distance in distances))


if __name__ == "__main__":
    main()
