"""The dataset type that every reader returns and every writer accepts."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from isofm.data.schema import Schema
from isofm.data.storage import Array, iter_chunks


@dataclass(frozen=True, eq=False)
class Dataset:
    """N examples with their optional labels and conditions. Create one with `read`.

    Attributes:
        examples: (N, *schema.shape) in the user's units. Images are (N, H, W, C) uint8. Large arrays are
            read-only memory maps.
        labels: (N,) int64 indices into `schema.classes`, or None.
        condition: (N, schema.condition_size) in the user's units, or None.
        schema: The shape, dtype, classes and columns of one example.
        captions: (N,) str objects, or None.
        condition_images: (N, H, W, C) for each of `schema.condition_images`, by name.
        lengths: (N,) timesteps of each sequence that are not padding, or None.
    """

    examples: Array
    labels: Array | None
    condition: Array | None
    schema: Schema
    captions: Array | None = None
    condition_images: dict[str, Array] = field(default_factory=dict)
    lengths: Array | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def get_label_names(self) -> list[str] | None:
        """Return the N class names, in the form that sampling accepts, or None without labels."""
        return None if self.labels is None else [self.schema.classes[index] for index in self.labels]

    def take(self, indices: ArrayLike | slice) -> Self:
        """Select rows.

        Args:
            indices: (M,) row indices, or a slice. A slice is a view, so memory-mapped data stays on disk.

        Returns:
            A dataset of M examples with the same schema, including its `class_counts`.
        """
        rows = indices if isinstance(indices, slice) else np.asarray(indices)
        return replace(
            self,
            examples=self.examples[rows],
            labels=None if self.labels is None else self.labels[rows],
            condition=None if self.condition is None else self.condition[rows],
            captions=None if self.captions is None else self.captions[rows],
            condition_images={name: images[rows] for name, images in self.condition_images.items()},
            lengths=None if self.lengths is None else self.lengths[rows],
        )

    def without_labels(self) -> Self:
        """Return a dataset that shares these examples and conditions, with no labels or label column."""
        unlabeled_fields = {
            "classes": (),
            "class_counts": (),
            "numbered_classes": False,
            "columns": tuple(name for name in self.schema.columns if name != self.schema.label_column),
            "label_column": None,
        }
        return replace(self, labels=None, schema=self.schema.model_copy(update=unlabeled_fields))

    def compute_fingerprint(self) -> str:
        """Return a hash of the contents, as 32 hexadecimal digits. It is independent of the source format."""
        digest = hashlib.sha256(ascii((self.schema.kind, self.schema.classes, self.schema.columns)).encode())
        if self.schema.table:
            digest.update(ascii([column.categories for column in self.schema.table.columns]).encode())
        for array in (self.examples, self.labels, self.condition, *self.condition_images.values()):
            digest.update(b"none" if array is None else f"{array.dtype.name}{array.shape}".encode())
            for _, chunk in () if array is None else iter_chunks(array):
                digest.update(np.ascontiguousarray(chunk).data)
        for caption in () if self.captions is None else self.captions:
            digest.update(ascii(caption).encode())
        return digest.hexdigest()[:32]
