import pytest
from torch import nn

from isofm.data import read
from isofm.model.flow_model import FlowModel
from isofm.model.generator import Generator
from isofm.model.metadata import ModelMetadata
from isofm.nets import Architecture
from isofm.processors import create_processor


@pytest.fixture(scope="session")
def create_generator():
    """A factory of CPU generators with random weights, and statistics fitted to `arrays`."""

    def create(arrays, net="mlp-tiny", module=None, *, jumps=False, depth=None, std=0.05, **metadata):
        data = read(arrays)
        schema = data.schema
        shape = create_processor(schema).model_shape
        architecture = Architecture.named(net, shape, len(schema.classes), schema.condition_size, jumps)
        architecture = architecture.model_copy(update={"depth": depth or architecture.depth})
        recipe = "map" if jumps else "fm"
        model = FlowModel(
            ModelMetadata(architecture=architecture, data=schema, recipe=recipe, **metadata), module
        )
        model.processor.fit(data)
        model.conditions.fit(data)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=std)  # a newly initialized network outputs zero
        return Generator(model, "cpu")

    return create
