"""The distribution of the label given the other conditions, for samples whose label is not given."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.adam import adam

from isofm.conditions.base import Conditions
from isofm.conditions.collection import ConditionEncoders
from isofm.data import Dataset, Schema

WIDTH = 64
THUMBNAIL_SIDE = 8
MAX_FIT_ROWS, MAX_FIT_VALUES = 20_000, 2**24
UPDATES, BATCH_SIZE, LEARNING_RATE = 400, 256, 0.03
VALIDATION_INTERVAL, VALIDATION_FRACTION = 20, 0.2


class LabelClassifier(nn.Module):
    """A perceptron whose logits are log p(label | conditions) - log p(label), up to a constant.

    They are zero before `fit`, and after it if the conditions do not predict held-out labels.
    """

    def __init__(self, input_size: int, class_count: int) -> None:
        super().__init__()
        self.hidden_weight = nn.Buffer(torch.zeros(WIDTH, input_size))
        self.hidden_bias = nn.Buffer(torch.zeros(WIDTH))
        self.output_weight = nn.Buffer(torch.zeros(class_count, WIDTH))

    def sample_labels(
        self, conditions: Conditions, class_counts: Sequence[int], quantiles: NDArray[np.float64]
    ) -> Tensor:
        """The class at each row's quantile of its distribution, (B,), for encoded `conditions` on the CPU."""
        logits = _compute_logits(_extract_features(conditions), *self.buffers()).double()
        weights = (logits - logits.amax(1, keepdim=True)).clamp(min=-100).exp()
        edges = (weights * torch.tensor(class_counts)).cumsum(1)
        return (edges / edges[:, -1:] <= torch.from_numpy(quantiles)[:, None]).sum(1)

    def fit(self, data: Dataset, encoders: ConditionEncoders) -> None:
        """Train with Adam, and keep the weights with the lowest validation loss. `encoders` are fitted."""
        assert data.labels is not None
        count = min(MAX_FIT_ROWS, MAX_FIT_VALUES // self.hidden_weight.shape[1])
        subset = np.random.default_rng(0).permutation(len(data))[:count]
        values = encoders.extract_values(data)
        chunks = np.array_split(subset, -(-len(subset) // BATCH_SIZE))
        batches = ({name: torch.tensor(rows[chunk]) for name, rows in values.items()} for chunk in chunks)
        features = torch.cat([_extract_features(encoders.encode(batch)) for batch in batches])
        labels = torch.from_numpy(data.labels[subset])
        log_prior = torch.tensor(data.schema.class_counts).log()
        split = max(1, int(VALIDATION_FRACTION * len(subset)))
        if split == len(subset):
            return

        generator = torch.Generator().manual_seed(0)
        weights = [torch.zeros_like(buffer) for buffer in self.buffers()]
        # Random biases spread the units' thresholds over the standardized range.
        weights[0].normal_(std=2 * features.shape[1] ** -0.5, generator=generator)
        weights[1].normal_(generator=generator)
        first, second = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        steps = [torch.zeros(()) for _ in weights]

        def compute_loss(weights: list[Tensor], rows: Tensor | slice) -> Tensor:
            return F.cross_entropy(_compute_logits(features[rows], *weights) + log_prior, labels[rows])

        best_loss = compute_loss(weights, slice(split))
        for update in range(UPDATES):
            rows = torch.randint(split, len(subset), (BATCH_SIZE,), generator=generator)
            with torch.enable_grad():
                leaves = [weight.detach().requires_grad_() for weight in weights]
                gradients = list(torch.autograd.grad(compute_loss(leaves, rows), leaves))
            # The functional form, since constructing a torch optimizer spends seconds importing the compiler.
            adam(
                weights, gradients, first, second, [], steps, foreach=False, amsgrad=False, maximize=False,
                beta1=0.9, beta2=0.99, lr=LEARNING_RATE * (1 - update / UPDATES), weight_decay=0.0, eps=1e-8,
            )  # fmt: skip
            is_due = (update + 1) % VALIDATION_INTERVAL == 0 or update < VALIDATION_INTERVAL
            if is_due and (loss := compute_loss(weights, slice(split))) < best_loss:
                best_loss = loss
                for buffer, weight in zip(self.buffers(), weights, strict=True):
                    buffer.copy_(weight)


def create_label_classifier(schema: Schema, encoders: ConditionEncoders) -> LabelClassifier | None:
    """An unfitted classifier, or None unless the data has several classes and another condition."""
    nulls = [encoder.null[None] for name, encoder in encoders.items() if name != "label"]
    if len(schema.classes) < 2 or not nulls:
        return None
    return LabelClassifier(sum(_pool_condition(null).shape[1] for null in nulls), len(schema.classes))


def _extract_features(conditions: Conditions) -> Tensor:
    return torch.cat([_pool_condition(rows) for name, rows in conditions.items() if name != "label"], dim=1)


def _pool_condition(rows: Tensor) -> Tensor:
    """Vectors (B, D) or images (B, C, H, W) -> (B, feature count)."""
    return F.adaptive_avg_pool2d(rows, THUMBNAIL_SIDE).flatten(1) if rows.ndim == 4 else rows


def _compute_logits(features: Tensor, *weights: Tensor) -> Tensor:
    hidden_weight, hidden_bias, output_weight = weights
    return F.linear(F.relu(F.linear(features, hidden_weight, hidden_bias)), output_weight)
