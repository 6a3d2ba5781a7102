import numpy as np
import pandas as pd
import pytest

import isofm

ROW_COUNT = 300


def create_frame(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=ROW_COUNT)
    return pd.DataFrame({"x": x, "z": rng.normal(size=ROW_COUNT), "sign": np.where(x > 0, "up", "down")})


def score_rows(samples):
    return isofm.evaluate(samples, create_frame(0), training=create_frame(1))[0].values


def test_copies_of_the_training_rows_show_only_in_the_closest_records():
    values = score_rows(create_frame(1).iloc[:, ::-1])
    assert values["closer_to_training"] == 1 and values["detection"] == pytest.approx(0.5, abs=0.07)
    assert values["utility_auc"] == pytest.approx(values["real_auc"]) and values["real_auc"] > 0.99


def test_a_reversed_dependence_shows_in_pairs_detection_and_utility():
    values = score_rows(create_frame(2).eval("x = -x"))
    assert values["column_shapes"] > 0.9 and values["detection"] > 0.95 and values["utility_auc"] < 0.05
    assert values["pair_trends"] < 2 / 3  # one pair of three has disjoint support


def test_column_shapes_equal_their_closed_form():
    real = create_frame(0)
    values = score_rows(real.assign(z=real.z + 100, sign="up"))
    assert values["column_shapes"] == pytest.approx(1 - (1 + (real.sign == "down").mean()) / 3)
