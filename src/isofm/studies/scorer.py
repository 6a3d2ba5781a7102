"""One evaluation protocol for every run of a study, with scores cached in the run directories."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import pooch
import torch

from isofm.data import Dataset, Schema
from isofm.flow.checks import check_integer
from isofm.metrics.conditioning import match_conditions
from isofm.metrics.evaluation import evaluate
from isofm.metrics.features import FeatureExtractor, load_features, select_features
from isofm.metrics.reference import get_reference_split, read_reference
from isofm.metrics.score import Score
from isofm.model.generator import Generator
from isofm.studies.runs import Run
from isofm.training.config import READER_SETTINGS, Config
from isofm.utils.devices import select_device
from isofm.utils.files import write_text

DEFAULT_SAMPLE_COUNT = 2_000
FINGERPRINT_ROWS = 64


class TestScorer:
    """Scores finished runs. The features are loaded on construction, so errors precede any training.

    Args:
        reference: The real examples.
        features: As in `evaluate`, except that the default never needs a download.
        n: The number of samples for each score.
        device: Where to sample and extract features.
    """

    __test__ = False  # pytest collects classes whose names begin with "Test"

    def __init__(
        self,
        reference: Dataset,
        features: str | FeatureExtractor | None = None,
        n: int | None = None,
        device: str | None = None,
    ) -> None:
        self.reference, self.device = reference, device
        self.sample_count = DEFAULT_SAMPLE_COUNT if n is None else check_integer("n", n, minimum=2)
        self.features = select_features(features, reference.schema, prefer_fid=False)
        self.reference_fingerprint = reference.compute_fingerprint()
        self._protocol = {
            "reference": self.reference_fingerprint,
            "samples": self.sample_count,
            "features": self._identify_features(),
        }

    @classmethod
    def from_source(
        cls,
        source: Any,
        schema: Schema,
        config: Config,
        features: str | FeatureExtractor | None,
        n: int | None,
        device: str | None,
        condition_images: Sequence[str | Path] = (),
    ) -> Self:
        """Score samples of `schema` against `source`, read with the other reader settings of `config`."""
        options = config.model_dump(include=READER_SETTINGS) | {"condition_images": condition_images}
        reference = read_reference(source, schema, get_reference_split(features), **options)
        match_conditions(reference, schema)  # raises now, and not after training
        return cls(reference, features, n, device)

    def score_run(self, run: Run, steps: Sequence[int], guidance: Sequence[float] = (1.0,)) -> list[Score]:
        """One score for each guidance scale and step count. Only those that are not cached are computed."""
        model_hash, generator = pooch.file_hash(run.directory.model_path), run.load_generator(self.device)
        scores = []
        for scale, count in product(map(float, guidance), steps):
            # Requests that take the same steps share a score. The report, not the log, states the count.
            steps_taken = generator.create_sampler(count, scale).steps
            scores.append(
                replace(self._get_score(run, generator, model_hash, steps_taken, scale), steps=count)
            )
        return scores

    def _identify_features(self) -> list[str] | None:
        if self.features is None:
            return None
        features = load_features(self.features, select_device(self.device))
        fingerprint = features.fingerprint
        if fingerprint is None:  # a user's function is identified by its output, since names are not unique
            output = features(torch.tensor(self.reference.examples[:FINGERPRINT_ROWS]))
            fingerprint = hashlib.sha256(output.numpy().tobytes()).hexdigest()
        return [features.name, fingerprint]

    def _get_score(
        self, run: Run, generator: Generator, model_hash: str, steps: int, guidance: float
    ) -> Score:
        protocol = self._protocol | {"model": model_hash, "steps": steps, "guidance": guidance}
        path = run.directory.get_score_path(hashlib.sha256(json.dumps(protocol).encode()).hexdigest()[:16])
        if not path.exists():
            (score,) = evaluate(
                generator,
                self.reference,
                steps=steps,
                guidance=guidance,
                features=self.features,
                n=self.sample_count,
                copies=False,
                alone=True,
            )
            write_text(path, json.dumps({"protocol": protocol, "score": score.as_dict()}, indent=1))
        return Score(**json.loads(path.read_bytes())["score"])
