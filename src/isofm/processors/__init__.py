"""Data processors: the mapping between the user's examples and model space."""

from isofm.data.schema import Kind, Schema
from isofm.processors.actions import ActionProcessor
from isofm.processors.array import ArrayProcessor
from isofm.processors.base import DataProcessor
from isofm.processors.fields import FieldProcessor
from isofm.processors.latents import LatentProcessor, VaeConfig
from isofm.processors.pixels import PixelProcessor
from isofm.processors.segmentation import SegmentationProcessor
from isofm.processors.table import NumericTableProcessor, TableProcessor

__all__ = ["DataProcessor", "VaeConfig", "create_processor"]

PROCESSORS: dict[Kind, type[DataProcessor]] = {
    "image": PixelProcessor,
    "field": FieldProcessor,
    "segmentation": SegmentationProcessor,
    "array": ArrayProcessor,
    "table": NumericTableProcessor,
    "actions": ActionProcessor,
}


def create_processor(schema: Schema, vae: VaeConfig | None = None) -> DataProcessor:
    """The processor for this kind of data. Call `fit` or `load_state_dict` before using it."""
    if schema.table:
        return TableProcessor(schema)
    return LatentProcessor(schema, vae) if vae else PROCESSORS[schema.kind](schema)
