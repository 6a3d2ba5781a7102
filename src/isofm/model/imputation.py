"""Generating a table's missing cells, given the others."""

from dataclasses import replace

import numpy as np
import torch

from isofm.data import Dataset
from isofm.flow.checks import check_integer
from isofm.model.flow_model import FlowModel
from isofm.model.request import SampleRequest
from isofm.model.sampler import Sampler
from isofm.processors.table import KNOWN, TableProcessor
from isofm.utils.errors import IsofmError, format_names, format_parameter, log


def check_imputation_support(model: FlowModel) -> None:
    if not (model.net.supports_imputation and model.metadata.data.table):
        raise IsofmError(
            f"Imputation needs a tabular network, and this model has {model.metadata.architecture.name}. "
            f"Train on a table, and leave {format_parameter('net')} and {format_parameter('layout')} out."
        )


@torch.inference_mode()
def impute_examples(sampler: Sampler, data: Dataset, seed: int, batch_size: int) -> Dataset:
    """`data` with one conditional sample in place of its NaN values. Row i uses the noise of sample i."""
    model, processor = sampler.model, sampler.model.processor
    assert isinstance(processor, TableProcessor) and data.schema.table is not None
    check_integer("batch_size", batch_size, minimum=1)
    for column, trained in zip(data.schema.table.columns, processor.table.columns, strict=True):
        if unseen := column.categories[len(trained.categories) :]:
            log.warning(
                f"Column {column.name!r} had no {format_names(unseen, 3)} in training. It is kept as is."
            )
    request = SampleRequest(processor, len(data), data.get_label_names(), data.condition, seed, 0)
    imputed = np.array(data.examples)
    for first in range(0, len(data), batch_size):
        known = imputed[first : first + batch_size]
        inputs = request.get_rows(first, first + len(known))
        given = {"label": inputs.labels, "vector": inputs.vectors}
        condition = model.conditions.encode(
            {name: torch.from_numpy(rows) for name, rows in given.items() if rows is not None}
        )
        condition[KNOWN] = processor.encode_known(known, np.ones(known.shape, bool))
        x = sampler(
            inputs.noise.to(model.device), {name: c.to(model.device) for name, c in condition.items()}
        )
        if not x.isfinite().all():
            raise IsofmError("The imputed values are not finite. Train the model again.")
        known[:] = processor.decode(x, torch.from_numpy(known)).numpy()
    return replace(data, examples=imputed)
