import pytest
from hypothesis import given
from hypothesis import strategies as st

from isofm import IsofmError
from isofm.training.config import load_config

SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "recipe": st.sampled_from(["fm", "iso", "map"]),
        "minutes": st.floats(1e-9, 1e9),
        "strength": st.just("auto") | st.floats(0, 1e30),
        "resolution": st.integers(1, 512) | st.just("32x48"),
        "label_column": st.text(),
        "skip_columns": st.lists(st.text(), max_size=3),
        "seed": st.integers(0, 2**63 - 1),
        "compile": st.booleans(),
        "eval_guidance": st.lists(st.floats(-10, 10), min_size=1, max_size=3),
    },
)


@given(settings=SETTINGS)
def test_a_config_round_trips_through_toml(tmp_path_factory, settings):
    config, path = load_config(**settings), tmp_path_factory.mktemp("toml") / "config.toml"
    path.write_text(config.to_toml(), encoding="utf-8")
    assert load_config(path).model_dump() == config.model_dump()


def test_keywords_override_a_file_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbfbatch-size = 8\r\nseed = 1\r\nminutes = 3\r\n")
    assert load_config(tmp_path / "a.toml", seed="2", updates=5).get_explicit() == {
        "batch_size": 8,
        "seed": 2,
        "updates": 5,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate = 1", "'learnig_rate'.*nearest is 'learning_rate'"),
        ("p_iso = 2", "at least 0 and at most 1; got 2"),
        ("minutes = nan", "above 0; got nan"),
        ("updates = 1.5", "an integer"),
        ("strength = -1", "at least 0 or 'auto'; got -1"),
        ("recipe = 'isso'", "'iso'.*got 'isso'"),
        ("minutes = 1\nupdates = 1", "one budget"),
        ("recipe = iso", "line 1"),
    ],
)
def test_an_invalid_setting_is_reported_with_its_cause(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text + "\n")
    with pytest.raises(IsofmError, match=message):
        load_config(tmp_path / "a.toml")
