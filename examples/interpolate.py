"""Interpolate between samples of an image model, along great circles through its noise.

python examples/interpolate.py runs/photos --out interpolation.png
"""

import argparse

import numpy as np
import torch

import isofm
from isofm.conditions.clusters import HASHED_VALUES
from isofm.data.fields import to_display_images
from isofm.data.images import make_grid


def interpolate_spherically(start, end, count):
    """`count` points from `start` to `end`. A straight line would shorten the noise, and blur the samples."""
    angle = torch.cosine_similarity(start.flatten(), end.flatten(), dim=0).acos()
    fractions = np.linspace(0, 1, count)
    return (
        torch.stack([((1 - f) * angle).sin() * start + (f * angle).sin() * end for f in fractions])
        / angle.sin()
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--out", default="interpolation.png")
    parser.add_argument("--prompt", help="for a model trained with captions")
    parser.add_argument("--rows", type=int, default=6)
    parser.add_argument("--columns", type=int, default=10)
    args = parser.parse_args(argv)

    generator = isofm.load(args.run)
    noise, _ = generator.inputs(2 * args.rows, prompt=args.prompt, seed=0)
    classes = [
        name
        for name, count in zip(generator.schema.classes, generator.schema.class_counts, strict=True)
        if count
    ]
    rows = []
    for index, (start, end) in enumerate(noise.cpu().split(2)):
        path = interpolate_spherically(start, end, args.columns)
        # An unlabeled model derives a cluster from these values, so a row keeps those of its start.
        path.flatten(1)[:, :HASHED_VALUES] = start.flatten()[:HASHED_VALUES]
        label = classes[index % len(classes)] if classes else None
        rows.append(generator.sample(args.columns, noise=path, label=label, prompt=args.prompt))
    make_grid(to_display_images(np.concatenate(rows), generator.schema), args.columns).save(args.out)


if __name__ == "__main__":
    main()
