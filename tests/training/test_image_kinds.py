import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import isofm


@pytest.mark.parametrize(("high", "channels", "kind"), [(256, 4, "image"), (3, 1, "segmentation")])
def test_both_stages_and_scoring_keep_the_kind_of_image(tmp_path, high, channels, kind):
    images = np.random.default_rng(0).integers(high, size=(32, 8, 8, channels), dtype=np.uint8)
    isofm.train(images, tmp_path / "run", net="unet-tiny", updates=6, batch_size=8, device="cpu")
    generator = isofm.load(tmp_path / "run", device="cpu")
    samples = generator.sample(4, seed=0)
    assert (generator.schema.kind, samples.shape, samples.dtype) == (kind, (4, 8, 8, channels), np.uint8)
    assert samples.max() < high
    assert isofm.evaluate(generator, images[..., :3], n=8)[0].references == 32


def test_scoring_uses_the_validation_shards_without_a_test_split(tmp_path):
    rows = np.random.default_rng(0).normal(size=50)
    for split, values in {"train": rows[:37], "validation": rows[37:]}.items():
        pq.write_table(pa.table({"x": values}), tmp_path / f"{split}-00000-of-00001.parquet")
    assert isofm.evaluate(rows, tmp_path)[0].references == 13
