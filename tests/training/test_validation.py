"""Previews and scores during training."""

import numpy as np
import pytest

from isofm import IsofmError


def test_an_image_run_writes_previews_and_finishes(run):
    images = np.random.default_rng(0).integers(256, size=(20, 2, 2, 1), dtype=np.uint8)
    run.train({"images": images}, recipe="fm")
    assert len(list(run.path.glob("previews/*.png"))) == 5
    assert run.read_last_checkpoint().header["finished"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_features": "pixels"}, "are for images"),
        ({"eval_guidance": [2], "label_dropout": 0}, "Guidance"),
    ],
)
def test_invalid_evaluation_settings_fail_before_the_first_update(run, patch_updates, settings, message):
    patch_updates([0], lambda _: pytest.fail("training started"))
    with pytest.raises(IsofmError, match=message):
        run.train(eval_count=1, **settings)
