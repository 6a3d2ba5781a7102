"""Synthetic tables at one evaluation, scored against held-out rows. Finished steps are not repeated.

    python benchmarks/tables.py adult.csv.gz OUTPUT_DIRECTORY --updates 6000

Half of the rows are for training and half for testing. The samples that `tables_sdv.py` has written to the
same directory are scored too, and imputation is compared with scikit-learn's `IterativeImputer`.
"""

import argparse
import json
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import IterativeImputer

import isofm
from isofm.data import read, write
from isofm.data.frames import concatenate_to_frame
from isofm.metrics.tables import TableScorer

SYNTHESIZERS = ("isofm", "copula", "tvae", "ctgan")
MISSING_FRACTION, IMPUTED_ROW_COUNT, DRAW_COUNT = 0.2, 2000, 20
MAX_IMPUTER_ROWS = 5000
TIMED_ROW_COUNT = 100_000


def split_table(source, directory):
    table = pd.read_csv(source, dtype=str, keep_default_na=False)
    table, half = table.iloc[np.random.default_rng(0).permutation(len(table))], len(table) // 2
    directory.mkdir(parents=True, exist_ok=True)
    table[:half].to_csv(directory / "train.csv", index=False)
    table[half : 2 * half].to_csv(directory / "test.csv", index=False)


def train_and_sample(directory, updates):
    start = time.process_time()
    generator = isofm.train(directory / "train.csv", directory / "run", updates=updates)
    timings = {"train_seconds": time.process_time() - start}
    start = time.process_time()
    write(generator.batches(TIMED_ROW_COUNT, seed=1), TIMED_ROW_COUNT, directory / "isofm.csv")
    timings["rows_per_second"] = TIMED_ROW_COUNT / (time.process_time() - start)
    (directory / "isofm.json").write_text(json.dumps(timings))


def score_draws(draws, truth, is_hidden, is_categorical, scales):
    """The CRPS of numbers in standard deviations, and the accuracy of the categories' most frequent draw."""
    count = len(draws)
    weights = (2 * np.arange(count) - count + 1) / (count * max(count - 1, 1))  # of the unbiased estimator
    crps = (np.abs(draws - truth).mean(0) - np.tensordot(weights, np.sort(draws, 0), 1)) / scales
    votes = (draws[:, None] == draws).sum(0)
    is_correct = np.take_along_axis(draws, votes.argmax(0)[None], 0)[0] == truth
    return {
        "crps": crps[is_hidden & ~is_categorical].mean(),
        "accuracy": is_correct[is_hidden & is_categorical].mean(),
    }


def impute_iteratively(training, masked, is_categorical, draw_count, **options):
    """Categories are one-hot for the imputer, and the largest imputed indicator is its answer."""
    rows = np.concatenate([training[:MAX_IMPUTER_ROWS], masked])
    levels = [np.unique(v[~np.isnan(v)]) if c else None for v, c in zip(rows.T, is_categorical, strict=True)]
    blocks = [
        v[:, None] if level is None else np.where(np.isnan(v[:, None]), np.nan, v[:, None] == level)
        for v, level in zip(rows.T, levels, strict=True)
    ]
    encoded, edges = np.hstack(blocks), np.cumsum([block.shape[1] for block in blocks])[:-1]
    imputer = IterativeImputer(max_iter=3, random_state=0, **options)
    with warnings.catch_warnings(action="ignore"):
        imputer.fit(encoded)  # the masked rows teach it that a category's indicators are missing together
    draws = []
    for _ in range(draw_count):
        imputed = np.split(imputer.transform(encoded[-len(masked) :]), edges, 1)
        columns = [b[:, 0] if v is None else v[b.argmax(1)] for b, v in zip(imputed, levels, strict=True)]
        draws.append(np.column_stack(columns))
    return np.array(draws)


def score_imputation(generator, training, test):
    test = test.take(slice(IMPUTED_ROW_COUNT))
    truth, table = np.array(test.examples), generator.schema.table
    is_hidden = (np.random.default_rng(0).random(truth.shape) < MISSING_FRACTION) & ~np.isnan(truth)
    masked = np.where(is_hidden, np.nan, truth)
    frame = concatenate_to_frame([replace(test, examples=masked)])
    is_categorical = np.array(
        [
            c.is_categorical or (m.count == 2 and not m.intervals)
            for c, m in zip(table.columns, table.modes, strict=True)
        ]
    )
    frames = (generator.impute(frame, seed=seed) for seed in range(DRAW_COUNT))
    trees = ExtraTreesRegressor(10, min_samples_leaf=5, max_features=0.3, random_state=0)
    arguments = np.array(training.examples), masked, is_categorical
    draws = {
        "isofm": np.array([read(imputed, like=test.schema).examples for imputed in frames]),
        "posterior": impute_iteratively(*arguments, DRAW_COUNT, sample_posterior=True),
        "ridge": impute_iteratively(*arguments, 1),
        "trees": impute_iteratively(*arguments, 1, estimator=trees),
    }
    scales = np.nanstd(training.examples, 0)
    return {name: score_draws(rows, truth, is_hidden, is_categorical, scales) for name, rows in draws.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--updates", type=int, required=True)
    parser.add_argument("--impute", action="store_true", help="also score imputation")
    args = parser.parse_args()

    directory = args.output_directory / args.data.name.partition(".")[0]
    if not (directory / "test.csv").exists():
        split_table(args.data, directory)
    if not (directory / "isofm.json").exists():
        train_and_sample(directory, args.updates)
    generator = isofm.load(directory / "run")
    test = read(directory / "test.csv", like=generator.schema)
    training = read(directory / "train.csv", like=test.schema)
    scorer = TableScorer(test, training)
    for name in SYNTHESIZERS:
        if (path := directory / f"{name}.json").exists():
            result = json.loads(path.read_text())
            if "detection" not in result:
                samples = read(directory / f"{name}.csv", like=test.schema).take(slice(len(test)))
                path.write_text(json.dumps(result := result | scorer.compute_metrics([samples])))
            print(directory.name, name, {key: round(value, 3) for key, value in result.items()}, flush=True)
    if args.impute and not (path := directory / "imputation.json").exists():
        path.write_text(json.dumps(score_imputation(generator, training, test)))
    if args.impute:
        print(directory.name, "imputation", path.read_text())


if __name__ == "__main__":
    main()
