import base64
import html
import io
import re

import pytest
from PIL import Image

from isofm.metrics.evaluation import evaluate
from isofm.studies import demo, plots
from isofm.studies.formatting import format_number
from isofm.studies.runs import Run


def parse_table_rows(section):
    rows = re.findall(r"<tr>(.*?)</tr>", section.split("<tbody>")[1], re.DOTALL)
    return [[html.unescape(cell) for cell in re.findall(r"<td[^>]*>(.*?)</td>", row)] for row in rows]


def test_training_budget_leaves_time_for_scoring_within_two_minutes():
    assert sum(demo.TRAINING_MINUTES.values()) < 1.5


def test_demo_reports_the_scores_and_samples_of_its_runs(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("isofm.nets.backbones._get_weights_path", lambda: pytest.fail("downloaded"))
    monkeypatch.setattr(demo, "TRAINING_MINUTES", dict.fromkeys(demo.TRAINING_MINUTES, 0.012))
    monkeypatch.setattr(demo, "SAMPLE_COUNT", 16)
    # An update budget reaches both stages on a machine of any speed.
    budgets, train_run = [], demo.train_run

    def train_two_updates(data, path, settings, overwrite):
        budgets.append(settings["minutes"])
        return train_run(data, path, settings | {"minutes": None, "updates": 2}, overwrite)

    monkeypatch.setattr(demo, "train_run", train_two_updates)
    sample_rows, plot_samples = [], plots.plot_samples
    monkeypatch.setattr(
        plots,
        "plot_samples",
        lambda rows, **options: sample_rows.extend(rows) or plot_samples(rows, **options),
    )
    out = tmp_path / "demo"

    assert demo.demo(out) == out / "report.html"

    assert budgets == [0.012 / 3] * 6
    assert "Taking" not in caplog.text
    page = (out / "report.html").read_text("utf-8")
    sections = dict(re.findall(r"<h2>(.*?)</h2>(.*?)</section>", page, re.DOTALL))
    assert list(sections) == ["Side by side", "Eight Gaussians", "Handwritten digits"]
    rows_by_label = {row.label: row for row in sample_rows}
    for data, heading in demo.HEADINGS.items():
        table = parse_table_rows(sections[heading])
        assert [row[0] for row in table] == ["fm", "iso", "fast"]
        for recipe, *cells in table:
            run = Run(out / f"{data}-{recipe}")
            assert run.config.recipe == recipe
            assert cells[5] == f"{run.update_count:,}" != "0"
            (score,) = evaluate(run.path, data, steps=1, n=16, copies=False)
            assert cells[0] == format_number(score.distance)
            panels = rows_by_label[f"{heading}: {recipe}"].samples
            titles = ["1 step"] if recipe == "fast" else ["1 step", "2 steps", "4 steps"]
            assert list(panels) == ["data", *titles]
            for title in titles:
                expected = run.load_generator().sample(len(panels[title]), steps=int(title[0]), seed=0)
                assert (panels[title] == expected).all()

    images = [base64.b64decode(text) for text in re.findall(r'src="data:image/png;base64,(.*?)"', page)]
    assert len(images) == 5  # the overview, then paths and curvature for each data set
    assert images[0] == (out / "samples.png").read_bytes()
    with Image.open(io.BytesIO(images[0])) as overview:
        colors = {"#{:02x}{:02x}{:02x}".format(*rgb) for _, rgb in overview.convert("RGB").getcolors(2**24)}
    assert colors >= {plots.get_color(index) for index in range(3)}
