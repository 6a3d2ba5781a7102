"""The options of `read` that apply to images and arrays."""

import os
from dataclasses import dataclass
from typing import Literal

Size = tuple[int, int]  # height, width
Layout = Literal["auto", "image", "segmentation", "sequence", "array", "format-1"]
"""Runs saved in format 1 resume with "format-1", which reads their data as that release did."""


@dataclass(frozen=True)
class ImageOptions:
    size: Size | None = None
    layout: Layout = "auto"
    condition_images: tuple[str | os.PathLike[str], ...] = ()

    @property
    def is_format_1(self) -> bool:
        return self.layout == "format-1"
