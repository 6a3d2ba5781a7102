"""Train a surrogate for a simulator, and score it with a classifier two-sample test.

python examples/surrogate.py magic04.csv --label-column class
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

import isofm
from isofm.data import read

STEPS = (1, 32)  # the default model takes 1 step with its post-trained network, or 16 or more with its flow


def compute_detection_accuracy(real, generated, updates):
    """Train a classifier of real against generated rows, and return its test accuracy. 0.5 is chance."""
    torch.manual_seed(0)
    rows = (torch.cat([real, generated]) - real.mean(0)) / (real.std(0) + 1e-6)
    is_real = (torch.arange(len(rows)) < len(real)).float()[:, None]
    train_rows, test_rows = torch.randperm(len(rows)).tensor_split([2 * len(rows) // 3])
    classifier = nn.Sequential(
        nn.Linear(rows.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    optimizer = torch.optim.AdamW(classifier.parameters(), 3e-3, fused=True)
    for batch in train_rows[torch.randint(len(train_rows), (updates, 256))]:
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(classifier(rows[batch]), is_real[batch]).backward()
        optimizer.step()
    return ((classifier(rows[test_rows]) > 0) == is_real[test_rows]).float().mean().item()


def append_one_hot_labels(values, labels):
    """Append the class, so that the classifier detects rows that are realistic only for another class."""
    return torch.cat([torch.tensor(values).float(), one_hot(torch.tensor(labels))], dim=1)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a CSV or Parquet table of numbers, with a class column")
    parser.add_argument("--label-column", default="class")
    parser.add_argument("--updates", type=int, default=2000)
    args = parser.parse_args(argv)

    table = read(args.data, label_column=args.label_column)
    order = np.random.default_rng(0).permutation(len(table))
    test_data, train_data = map(table.take, np.split(order, [len(table) // 4]))
    real = append_one_hot_labels(test_data.examples, test_data.labels)
    classes = test_data.get_label_names()

    print(f"{'Classifier accuracy, steps':28}" + "".join(f"{steps:8}" for steps in STEPS))
    for name, recipe in (("flow matching", "fm"), ("isofm", "fast")):
        surrogate = isofm.train(train_data, recipe=recipe, updates=args.updates)
        tables = (surrogate.sample(len(classes), steps=steps, label=classes, seed=0) for steps in STEPS)
        accuracies = [
            compute_detection_accuracy(real, append_one_hot_labels(rows, test_data.labels), args.updates // 2)
            for rows in tables
        ]
        print(f"{name:28}" + "".join(f"{accuracy:8.3f}" for accuracy in accuracies))


if __name__ == "__main__":
    main()
