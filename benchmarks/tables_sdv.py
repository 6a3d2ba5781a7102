"""Samples from SDV's synthesizers, for `tables.py` to score. Run it in an environment that has `sdv`.

    python benchmarks/tables_sdv.py OUTPUT_DIRECTORY adult --cpu-seconds 200

SDV is under the Business Source License, so nothing else in the project imports it.
"""

import argparse
import json
import time
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
from sdv.metadata import Metadata
from sdv.single_table import CTGANSynthesizer, GaussianCopulaSynthesizer, TVAESynthesizer
from tqdm import tqdm

SYNTHESIZERS = {
    "copula": GaussianCopulaSynthesizer,
    "tvae": lambda metadata: TVAESynthesizer(metadata, epochs=10**6),
    "ctgan": lambda metadata: CTGANSynthesizer(metadata, epochs=10**6),
}
TIMED_ROW_COUNT = 100_000


def fit_until(synthesizer, table, deadline):
    """SDV has no time budget, so its iterator of epochs ends at the process time `deadline`."""

    class EpochIterator(tqdm):
        def __iter__(self):
            return takewhile(lambda _: time.process_time() < deadline, super().__iter__())

    with (
        patch("ctgan.synthesizers.ctgan.tqdm", EpochIterator),
        patch("ctgan.synthesizers.tvae.tqdm", EpochIterator),
    ):
        synthesizer.fit({"table": table})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("table")
    parser.add_argument("--cpu-seconds", type=float, required=True)
    parser.add_argument("--synthesizers", nargs="+", choices=SYNTHESIZERS, default=list(SYNTHESIZERS))
    args = parser.parse_args()

    directory = args.output_directory / args.table
    table = pd.read_csv(directory / "train.csv")
    metadata = Metadata.detect_from_dataframes({"table": table}, infer_keys=None)
    for name in args.synthesizers:
        if (directory / f"{name}.json").exists():
            continue
        torch.manual_seed(0)
        synthesizer, start = SYNTHESIZERS[name](metadata), time.process_time()
        fit_until(synthesizer, table, start + args.cpu_seconds)
        timings = {"train_seconds": time.process_time() - start}
        if (name, args.table) == ("ctgan", "adult"):
            start = time.process_time()
            synthesizer.sample(TIMED_ROW_COUNT)["table"].to_csv(directory / "timed.csv", index=False)
            timings["rows_per_second"] = TIMED_ROW_COUNT / (time.process_time() - start)
        synthesizer.sample(len(table))["table"].to_csv(directory / f"{name}.csv", index=False)
        (directory / f"{name}.json").write_text(json.dumps(timings))


if __name__ == "__main__":
    main()
