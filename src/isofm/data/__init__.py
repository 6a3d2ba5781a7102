"""Readers that convert every supported source to a `Dataset`, and writers for samples."""

from isofm.data.condition_images import read_condition_image
from isofm.data.dataset import Dataset
from isofm.data.reading import read
from isofm.data.schema import Schema
from isofm.data.writing import write

__all__ = ["Dataset", "Schema", "read", "read_condition_image", "write"]
