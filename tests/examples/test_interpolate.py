import numpy as np
import pytest
import torch
from PIL import Image

import isofm


def test_spherical_interpolation_turns_at_a_constant_rate(load_example):
    path = load_example("interpolate.py")["interpolate_spherically"](*2 * torch.eye(2), 4)
    angles = torch.linspace(0, torch.pi / 2, 4)
    torch.testing.assert_close(path, 2 * torch.stack([angles.cos(), angles.sin()], 1))


@pytest.mark.parametrize("unconditional", [False, True], ids=["labels", "clusters"])
def test_a_row_changes_smoothly(tmp_path, images_path, load_example, monkeypatch, unconditional):
    isofm.train(images_path, tmp_path / "run", net="mlp-tiny", updates=30, unconditional=unconditional)
    rows, sample = [], isofm.Generator.sample
    monkeypatch.setattr(isofm.Generator, "sample", lambda *a, **k: rows.append(sample(*a, **k)) or rows[-1])
    load_example("interpolate.py")["main"]([str(tmp_path / "run"), "--out", str(tmp_path / "grid.png")])
    for row in np.array(rows, float):
        assert np.abs(np.diff(row, axis=0)).mean((1, 2, 3)).max() < 0.3 * np.abs(row[0] - row[-1]).mean()
    assert len(rows) == 6 and Image.open(tmp_path / "grid.png").width >= 80
