"""The metrics of synthetic tables: column shapes, pair trends, detection, utility and closest records."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any, Self

import numpy as np
import torch
from scipy.stats import ks_2samp, rankdata

from isofm.data import Dataset
from isofm.data.columns import Column
from isofm.data.storage import Array
from isofm.metrics.summary import sample_indices
from isofm.utils.errors import IsofmError, import_optional, suggest_name

MAX_ROWS = 50_000
MAX_PAIRS, PAIR_BINS = 2000, 10
MAX_TREE_CATEGORIES = 250  # scikit-learn allows 255
MAX_TARGET_CLASSES = 20
MIN_CLASSIFIER_ROWS = 20
DETECTION_FOLDS = 3
MAX_DISTANCE_QUERIES, DISTANCE_BLOCK_VALUES = 2000, 2**22


@dataclass(frozen=True)
class TableRows:
    """Every column of a table, including its label and conditions: `values` is (N, len(columns))."""

    columns: tuple[Column, ...]
    values: Array

    @classmethod
    def from_batches(cls, batches: Sequence[Dataset], classes: Sequence[str] = ()) -> Self:
        """At most `MAX_ROWS` shuffled rows of each batch. Labels index `classes`, then any others."""
        schema = batches[0].schema
        assert schema.table is not None
        columns = (*schema.table.columns, *schema.table.conditions)
        all_classes = tuple(dict.fromkeys([*classes, *schema.classes]))
        if schema.label_column is not None:
            columns = (*columns, Column(name=schema.label_column, type="category", categories=all_classes))
        codes = np.array([all_classes.index(name) for name in schema.classes])
        blocks = []
        for batch in batches:
            rows = batch.take(sample_indices(len(batch), MAX_ROWS))
            parts = rows.examples, rows.condition, None if rows.labels is None else codes[rows.labels]
            blocks.append(np.column_stack([part for part in parts if part is not None]))
        return cls(columns, np.random.default_rng(0).permutation(np.concatenate(blocks)))


class TableScorer:
    """Scores synthetic rows against real ones. All the sets must have been read `like` one schema.

    Args:
        reference: The real rows, preferably held out.
        training: The model's training rows. They are ignored if they are `reference`.
        target: The column that the utility's classifiers predict; by default the label, or the last column.
    """

    def __init__(
        self, reference: Dataset, training: Dataset | None = None, target: str | None = None
    ) -> None:
        import_optional("sklearn", "tables")
        self.classes = reference.schema.classes
        rows = TableRows.from_batches([reference])
        self.real = rows.values
        self.training = None
        if training and not np.array_equal(training.examples, reference.examples, equal_nan=True):
            self.training = TableRows.from_batches([training], self.classes).values
        self.is_categorical = np.array([column.is_categorical for column in rows.columns])
        names = [column.name for column in rows.columns]
        target = target or reference.schema.label_column or reference.schema.columns[-1]
        if target not in names:
            raise IsofmError(f"There is no column {target!r} to predict. {suggest_name(target, names)}")
        self.target = names.index(target)

    def compute_metrics(self, batches: Sequence[Dataset]) -> dict[str, float]:
        """The metrics by name, without those that the sets are too small for."""
        synthetic = TableRows.from_batches(batches, self.classes).values
        metrics = {"column_shapes": self._score_column_shapes(synthetic)}
        if synthetic.shape[1] > 1:
            metrics["pair_trends"] = self._score_pair_trends(synthetic)
        if min(len(synthetic), len(self.real)) >= MIN_CLASSIFIER_ROWS:
            metrics["detection"] = self._score_detection(synthetic)
            for name, rows in {"utility_auc": synthetic, "real_auc": self.training}.items():
                if rows is not None and (auc := self._score_utility(rows)) is not None:
                    metrics[name] = auc
        if self.training is not None:
            metrics["closer_to_training"] = self._score_closest_records(synthetic, self.training)
        return metrics

    def _score_column_shapes(self, synthetic: Array) -> float:
        """1 minus the mean Kolmogorov-Smirnov statistic, or total variation distance for categories."""
        distances = [
            _compute_total_variation(real, generated)
            if is_categorical
            else ks_2samp(real, generated, method="asymp").statistic
            for real, generated, is_categorical in zip(
                _replace_missing(self.real).T, _replace_missing(synthetic).T, self.is_categorical, strict=True
            )
        ]
        return 1 - float(np.mean(distances))

    def _score_pair_trends(self, synthetic: Array) -> float:
        """1 minus the mean total variation distance of pairs of columns, with numbers in deciles."""
        codes, count = self._encode_for_trees(np.concatenate([self.real, synthetic])), len(self.real)
        for index in np.flatnonzero(~self.is_categorical):
            ranks = rankdata(codes[:, index], "min", nan_policy="omit")
            codes[:, index] = (ranks - 1) * PAIR_BINS // len(ranks)
        codes = np.nan_to_num(codes + 1)
        pairs = islice(combinations(codes.T, 2), MAX_PAIRS)
        cells = (first * (MAX_TREE_CATEGORIES + 2) + second for first, second in pairs)
        return 1 - float(np.mean([_compute_total_variation(cell[:count], cell[count:]) for cell in cells]))

    def _score_detection(self, synthetic: Array) -> float:
        """The cross-validated accuracy of boosted trees on equally many real and synthetic rows."""
        from sklearn.model_selection import cross_val_score

        count = min(len(synthetic), len(self.real))
        features = self._encode_for_trees(np.concatenate([self.real[:count], synthetic[:count]]))
        classifier, is_synthetic = _create_classifier(self.is_categorical), np.arange(2 * count) >= count
        return float(cross_val_score(classifier, features, is_synthetic, cv=DETECTION_FOLDS).mean())

    def _score_utility(self, rows: Array) -> float | None:
        """The mean one-against-rest AUC, on the real rows, of boosted trees trained on `rows`."""
        from sklearn.metrics import roc_auc_score

        truth, targets = (_replace_missing(values[:, self.target]) for values in (self.real, rows))
        classes = np.unique(truth)
        if not 2 <= len(classes) <= MAX_TARGET_CLASSES or rows.shape[1] < 2:
            return None
        features = np.delete(self._encode_for_trees(np.concatenate([self.real, rows])), self.target, 1)
        classifier, scores = _create_classifier(np.delete(self.is_categorical, self.target)), []
        for value in classes[1:] if len(classes) == 2 else classes:
            predicted = np.zeros(len(truth))
            if 2 <= (targets == value).sum() <= len(targets) - 2:
                classifier.fit(features[len(truth) :], targets == value)
                predicted = classifier.decision_function(features[: len(truth)])
            scores.append(roc_auc_score(truth == value, predicted))
        return float(np.mean(scores))

    def _score_closest_records(self, synthetic: Array, training: Array) -> float:
        """The share of samples nearer a training row than a held-out row, with equal sets. Ties split."""
        count, queries = min(len(training), len(self.real)), synthetic[:MAX_DISTANCE_QUERIES]
        rows = np.concatenate([queries, training[:count], self.real[:count]])
        lowest, highest = np.fmin.reduce(rows), np.fmax.reduce(rows)
        # Gower's distance: each column contributes at most 1, as do different categories and a missing cell.
        scales = np.where(self.is_categorical | ~(highest > lowest), 1, highest - lowest)
        points = torch.tensor(np.nan_to_num((rows - lowest) / scales, nan=-2), dtype=torch.float32)
        blocks = points[: len(queries)].split(max(1, DISTANCE_BLOCK_VALUES // points.numel()))
        records = points[len(queries) :].T.contiguous()
        nearest = torch.cat(
            [
                (block[..., None] - records).abs_().clamp_(max=1).sum(1).view(-1, 2, count).amin(2)
                for block in blocks
            ]
        )
        return float((nearest[:, 1] - nearest[:, 0]).sign().mean() + 1) / 2

    def _encode_for_trees(self, values: Array) -> Array:
        """A copy in which categories are numbered by frequency, and the rarest are merged."""
        encoded = np.array(values, np.float64)
        encoded[:, np.isnan(encoded).all(0)] = 0
        for index in np.flatnonzero(self.is_categorical):
            _, inverse, counts = np.unique(values[:, index], return_inverse=True, return_counts=True)
            encoded[:, index] = np.minimum(rankdata(-counts, "ordinal") - 1, MAX_TREE_CATEGORIES)[inverse]
        return encoded


def _create_classifier(is_categorical: Array) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(categorical_features=is_categorical, random_state=0)


def _replace_missing(values: Array) -> Array:
    return np.where(np.isnan(values), np.finfo(np.float64).min, values)


def _compute_total_variation(first: Array, second: Array) -> float:
    _, inverse = np.unique(np.concatenate([first, second]), return_inverse=True)
    weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    return float(np.abs(np.bincount(inverse, weights)).sum() / 2)
