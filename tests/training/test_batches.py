import numpy as np
import pytest
import torch
from scipy import stats

from isofm.model.run_directory import RunDirectory
from isofm.training import batches
from isofm.training.plan import TrainingPlan
from isofm.training.run import TrainingRun
from isofm.utils.distributed import ProcessGroup


@pytest.fixture
def create_loader(tmp_path):
    def create(arrays, **settings):
        plan = TrainingPlan(arrays, None, None, "mlp-tiny", settings | {"device": "cpu"})
        return batches.BatchLoader(
            TrainingRun(plan, RunDirectory(tmp_path), ProcessGroup()).data, plan.config
        )

    return create


@pytest.mark.parametrize("size", [7, 30])
def test_every_example_occurs_once_per_epoch(create_loader, size, monkeypatch):
    monkeypatch.setattr(batches, "POOL_ROWS", 32)
    loader = create_loader({"data": np.arange(20.0)[:, None]}, batch_size=size, coupling="independent")
    rows = torch.cat([loader[update].x1 for update in range(20)])
    epochs = loader.data.model.processor.decode(rows).round().view(size, 20)
    assert (epochs.sort().values == torch.arange(20)).all()
    assert len(epochs.unique(dim=0)) == size


def test_coupling_shortens_paths_and_keeps_the_noise_of_each_class_standard_normal(
    create_loader, monkeypatch
):
    monkeypatch.setattr(batches, "POOL_ROWS", 256)
    labels = np.arange(500) % 2
    arrays = {"data": np.random.default_rng(0).normal(size=(500, 2)) + 6 * labels[:, None], "labels": labels}
    coupled, independent = (
        [
            create_loader(arrays, batch_size=256, coupling=coupling, label_dropout=0)[update]
            for update in range(8)
        ]
        for coupling in ("pooled", "independent")
    )
    assert (coupled[0].x1 - coupled[0].x0).norm() < (independent[0].x1 - independent[0].x0).norm()
    for label in (0, 1):
        noise = torch.cat([batch.x0[batch.condition["label"] == label] for batch in coupled])
        assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-3
