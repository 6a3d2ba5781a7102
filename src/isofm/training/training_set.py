"""A data set as training sees it: in model space, and on the device."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isofm.conditions import Conditions
from isofm.data import Dataset
from isofm.data.storage import CHUNK_VALUES, Array, release_pages
from isofm.flow.sampling import generate_noise
from isofm.model.flow_model import FlowModel

DEVICE_MEMORY_FRACTION = 0.125


class TrainingSet:
    """On a GPU the encoded examples stay in device memory if they fit, so loading rows never blocks."""

    def __init__(self, data: Dataset, model: FlowModel, has_examples: bool = True) -> None:
        self.has_examples = has_examples
        self.data, self.model, self.device = data, model, model.device
        self.null_condition = model.conditions.get_null(self.device)
        self.example_size = math.prod(model.processor.model_shape)
        self.example_size += sum(null.numel() for null in self.null_condition.values())
        zeros = np.broadcast_to(np.float32(0), (len(data), *model.processor.model_shape))
        self._latents = model.processor.precompute_latents(data, self.device) if has_examples else zeros
        self._examples = data.examples if self._latents is None else self._latents
        self._condition_values = model.conditions.extract_values(data, self.device)
        if not has_examples:  # clusters cannot be read off the examples
            priors = model.conditions.sample_priors(generate_noise(0, 0, len(data), (8,)))
            self._condition_values |= {name: values.numpy() for name, values in priors.items()}
        self._resident = self._upload() if self._fits_on_device() else None

    def __len__(self) -> int:
        return len(self.data)

    def load_rows(self, indices: NDArray[np.intp], seed: int = 0) -> tuple[Tensor, Conditions]:
        """These examples in model space and their encoded conditions, on the device."""
        if self._resident is None:
            return self._encode(indices, seed)
        examples, condition = self._resident
        rows = torch.from_numpy(indices).pin_memory().to(self.device, non_blocking=True)
        return examples[rows], {name: values[rows] for name, values in condition.items()}

    def load_mask(self, indices: NDArray[np.intp]) -> Tensor:
        """False at padding: (B, L, 1) for sequences that have lengths, and otherwise (B, 1, ...)."""
        shape = self.model.processor.model_shape
        if self.data.lengths is None:
            return torch.ones(len(indices), *[1] * len(shape), dtype=torch.bool, device=self.device)
        mask = np.arange(shape[0]) < self.data.lengths[indices, None]
        return torch.from_numpy(mask[..., None]).to(self.device, non_blocking=True)

    def _encode(self, rows: NDArray[np.intp], seed: int = 0) -> tuple[Tensor, Conditions]:
        # Encoding runs on the CPU, since float64 must not reach a device that lacks it.
        values = {name: _load_tensor(column, rows) for name, column in self._condition_values.items()}
        condition = {name: c.to(self.device) for name, c in self.model.conditions.encode(values).items()}
        x = _load_tensor(self._examples, rows)
        if self._latents is None:
            x, known = self.model.processor.encode_for_training(
                x,
                values.get("vector"),
                np.random.default_rng(seed),
                masks_cells=self.model.net.supports_imputation,
            )
            condition |= {name: c.to(self.device) for name, c in known.items()}
        return x.to(self.device), condition

    def _fits_on_device(self) -> bool:
        if self.device.type != "cuda" or self.model.processor.is_stochastic:
            return False
        size = 4 * len(self.data) * self.example_size
        return size < DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(self.device)[0]

    def _upload(self) -> tuple[Tensor, Conditions]:
        count = min(len(self), math.ceil(len(self) * self.example_size / CHUNK_VALUES))
        chunks = [self._encode(rows) for rows in np.array_split(np.arange(len(self)), count)]
        condition = {name: torch.cat([c[name] for _, c in chunks]) for name in self._condition_values}
        return torch.cat([x for x, _ in chunks]), condition


def _load_tensor(array: Array, rows: NDArray[np.intp]) -> Tensor:
    tensor = torch.from_numpy(np.asarray(array[rows]))
    release_pages(array)
    return tensor
