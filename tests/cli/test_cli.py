import json
import logging
import os
import subprocess
import sys
import time
import tomllib
from importlib.metadata import version
from pathlib import Path
from unittest.mock import ANY, create_autospec

import numpy as np
import pytest

import isofm
from isofm.cli import main
from isofm.cli.app import COMMANDS
from isofm.cli.parameters import format_flag
from isofm.studies import compare, demo, report, reproduce
from isofm.training import api
from isofm.training.config import DISTILLATION_SETTINGS, PRETRAINING_SETTINGS


@pytest.fixture
def run_isofm(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(command, *arguments):
        code = 0
        try:
            main([*command.split(), *map(str, arguments)])
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("cli"), np.random.default_rng(0)
    labels = np.repeat(["none", "[bold]\x1b[2J"], 20)
    np.savez(
        directory / "data.npz",
        data=rng.normal(size=(40, 3)),
        labels=labels,
        condition=rng.normal(size=(40, 2)),
    )
    main(
        [
            "train",
            str(directory / "data.npz"),
            "--out",
            str(directory / "run"),
            "--updates",
            "4",
            "--recipe",
            "iso",
        ]
    )
    return directory / "run"


def mock_function(monkeypatch, module, name, **behavior):
    """Replace a slow function with a mock that enforces its signature."""
    mock = create_autospec(getattr(module, name), **behavior)
    monkeypatch.setattr(module, name, mock)
    return mock


@pytest.mark.parametrize(
    ("name", "excluded"), [("train", DISTILLATION_SETTINGS), ("distill", PRETRAINING_SETTINGS)]
)
def test_help_lists_every_setting_without_importing_torch_or_numpy(name, excluded):
    command = [sys.executable, "-X", "importtime", "-m", "isofm", name, "--help"]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert not {"torch", "numpy"} & set(process.stderr.split())
    flags = {f"--{setting.replace('_', '-')}" for setting in set(isofm.Config.model_fields) - excluded}
    assert flags <= set(process.stdout.split())


def test_version_flag_prints_the_package_version(run_isofm):
    assert run_isofm("--version") == (0, version("isofm") + "\n", "")


def test_train_forwards_only_explicit_flags_and_the_start_time(run_isofm, monkeypatch):
    train, before = mock_function(monkeypatch, api, "train"), time.monotonic()
    command = "train photos --out r --minutes 0.5 --strength auto --no-flips --skip-columns a 7 --seed 0"
    assert run_isofm(command) == (0, "r\n", "")
    explicit = {"minutes": 0.5, "strength": "auto", "flips": False, "skip_columns": ("a", "7"), "seed": 0}
    train.assert_called_once_with(
        "photos", Path("r"), config=None, overwrite=False, start_time=ANY, **explicit
    )
    assert train.call_args.kwargs["start_time"] < before


def test_dry_run_merges_flags_over_the_config_file_and_writes_nothing(run_isofm):
    Path("mine.toml").write_text("strength = 9\nupdates = 50\nseed = 3")
    code, out, _ = run_isofm("train moons --out r --config mine.toml --seed 0 --dry-run")
    assert code == 0
    assert tomllib.loads(out).items() >= {"strength": 9, "updates": 50, "seed": 0}.items()
    assert not Path("r").exists()


def test_sample_writes_what_python_returns(run_isofm, run):
    command = "sample -n 5 --steps 3 --guidance 2 --label none --condition -1.5 2 --seed 4 --out s.npz"
    assert run_isofm(command, run) == (0, "s.npz\n", "Wrote 5 samples: steps 3, nfe 6.\n")
    expected = isofm.load(run).sample(5, steps=3, guidance=2, label="none", condition=[-1.5, 2], seed=4)
    with np.load("s.npz") as written:
        np.testing.assert_array_equal(written["data"], expected)
        assert written["labels"].tolist() == ["none"] * 5


def test_conditions_from_a_file_keep_their_labels(run_isofm, run):
    assert run_isofm("sample -n 40 --out s.npz", run, "--condition", run.parent / "data.npz")[0] == 0
    with np.load("s.npz") as written, np.load(run.parent / "data.npz") as data:
        np.testing.assert_array_equal(written["condition"], data["condition"])
        np.testing.assert_array_equal(written["labels"], data["labels"])


def test_distributed_sampling_matches_a_single_process(run_isofm, run):
    np.save("rows.npy", np.arange(22.0).reshape(11, 2) / 10)
    command = ["sample", run, "-n", "11", "--batch-size", "4", "--condition", "rows.npy", "--device", "cpu"]
    run_isofm("", *command, "--out", "one.npz")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*torchrun, *local, "-m", "isofm", *command, "--out", "two.npz"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (process.returncode, process.stdout, process.stderr.count("Wrote")) == (0, "two.npz\n", 1), (
        process.stderr
    )
    with np.load("one.npz") as one, np.load("two.npz") as two:
        np.testing.assert_equal(dict(one), dict(two))


def test_eval_prints_json_or_a_table(run_isofm, run):
    arguments = (run, "--data", run.parent / "data.npz")
    scores = json.loads(run_isofm("eval --steps 1 4 --guidance 2 -n 20 --json", *arguments)[1])
    assert [(score["steps"], score["nfe"], score["samples"]) for score in scores] == [(1, 2, 20), (4, 8, 20)]
    protocol, header, *rows = run_isofm("eval --steps 1 4 --guidance 2 -n 20", *arguments)[1].splitlines()
    assert "samples 20" in protocol
    for row, score in zip(rows, scores, strict=True):
        printed = dict(zip(header.split(), map(float, row.split()), strict=True))
        expected = {name: score[name] for name in ("steps", "nfe", "guidance")} | score["values"]
        assert printed == pytest.approx(expected, rel=1e-4)


def test_post_trained_step_count_is_the_default_and_replacing_a_count_is_reported(run_isofm):
    assert run_isofm("train moons --out r --updates 2 --net mlp-tiny --steps 3")[0] == 0
    assert run_isofm("sample r -n 5 --out s.npz")[2] == "Wrote 5 samples: steps 3, nfe 3.\n"
    for flags, expected in (("", [(3, 3)]), ("--steps 3 4 16", [(3, 3), (4, 3), (16, 16)])):
        _, out, err = run_isofm(f"eval r --data moons -n 20 --no-copies --json {flags}")
        assert [(score["steps"], score["nfe"]) for score in json.loads(out)] == expected
        assert err.count("Taking 3 steps, not 4") == bool(flags)


def test_eval_skips_the_columns_and_rows_that_the_run_skipped(run_isofm):
    rows = [f"{a},{b}" for a, b in np.random.default_rng(0).normal(size=(20, 2))]
    Path("all.csv").write_text("note,kind,a,b\ntext,x,1,\n" + "".join(f"text,x,{row}\n" for row in rows))
    Path("clean.csv").write_text("\n".join(["a,b", *rows]))
    reading = "--skip-columns note --skip-incomplete --label-column kind --unconditional"
    assert run_isofm(f"train all.csv --out r --updates 2 {reading}")[0] == 0
    code, scores, _ = run_isofm("eval r --data all.csv --steps 1 -n 20")
    assert code == 0 and "references 20" in scores
    assert run_isofm("eval r --data clean.csv --steps 1 -n 20 --skip-columns")[:2] == (0, scores)


@pytest.mark.parametrize(
    ("module", "command", "expected"),
    [
        (demo, "demo", {}),
        (report, "report a b --out r.html --steps 1 8 -n 9", {"steps": (1, 8), "n": 9}),
        (
            compare,
            "compare moons --out d --steps 1 2 4 16 --sweep steps=1,2",
            {"steps": (1, 2, 4, 16), "sweep": {"steps": ["1", "2"]}},
        ),
        (reproduce, "reproduce --out d --data digits --scale smoke", {"data": "digits", "scale": "smoke"}),
        (
            compare,
            "compare moons --out d --recipes fm iso --sweep p-iso=0.5,1 --sweep alpha=2 --updates 9",
            {
                "recipes": ("fm", "iso"),
                "sweep": {"p_iso": ["0.5", "1"], "alpha": ["2"]},
                "updates": 9,
            },
        ),
    ],
)
def test_study_commands_forward_flags_and_print_the_report_path(
    run_isofm, monkeypatch, module, command, expected
):
    study = mock_function(monkeypatch, module, command.split()[0], return_value=Path("report.html"))
    assert run_isofm(command) == (0, "report.html\n", "")
    assert study.call_args.kwargs.items() >= expected.items()


@pytest.mark.parametrize(
    ("command", "message", "exit_code"),
    [
        ("trian", '"train"', 2),
        ("train moons --out r --strenght 4", "--strength", 2),
        ("train moons --out r --p-iso 2", "--p-iso must be a number that is at least 0 and at most 1", 1),
        ("train moons --out r --minutes 1 --updates 5", "one budget, not both --minutes and --updates", 1),
        ("train absent --out r", "absent", 1),
        ("compare moons --out r --sweep strength", "SETTING=A,B,C", 1),
        ("sample absent -n 1 --out s.npz", "no model at absent", 1),
        ("sample RUN -n 1", "--out", 2),
        ("sample RUN -n 3.7 --out s.npz", "expected an integer", 2),
        ("eval RUN --data moons --steps 1 2.5", "expected an integer", 2),
        ("sample RUN -n 0 --out s.npz", "-n must be an integer of at least 1", 1),
        ("sample RUN -n 1 --out s.npz --condition 1 2 --label cat", "'none'", 1),
        ("sample RUN -n 1 --out s.npz --condition 1,2", "numbers with spaces", 1),
        ("sample RUN -n 1 --out s.npz --condition absent.npy", "absent.npy", 1),
        ("eval RUN --data moons --steps", "--steps", 2),
        ("export RUN --out model.safetensors", ".onnx", 1),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(run_isofm, run, command, message, exit_code):
    code, out, err = run_isofm("", *(run if token == "RUN" else token for token in command.split()))
    assert code == exit_code and out == ""
    assert message in err and err.count("\n") == 1 and "\x1b" not in err
    assert not list(Path().iterdir())


def test_control_characters_are_escaped(run_isofm, monkeypatch):
    name, printed = "[red]é\x1b]0;x\x07\r", "[red]é\\x1b]0;x\\x07\\r\n"
    mock_function(
        monkeypatch,
        demo,
        "demo",
        side_effect=lambda out, overwrite: logging.getLogger("isofm").info("%s", out) or out,
    )
    assert run_isofm("demo --out", name) == (0, printed, printed)


@pytest.mark.parametrize(
    ("failure", "code", "err"),
    [
        (KeyboardInterrupt(), 130, ""),
        (OSError(28, "No space left"), 1, "isofm: [Errno 28] No space left\n"),
        (MemoryError(), 1, "isofm: Out of memory.\n"),
    ],
)
def test_interrupts_and_system_errors_print_no_traceback(run_isofm, monkeypatch, failure, code, err):
    mock_function(monkeypatch, demo, "demo", side_effect=failure)
    assert run_isofm("demo") == (code, "", err)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_omits_the_hybrid_recipe(run_isofm, command):
    code, out, _ = run_isofm(f"{command} --help")
    assert code == 0 and f"isofm {command}" in out
    assert "hybrid" not in out


def test_hybrid_recipe_is_still_accepted(run_isofm):
    code, out, _ = run_isofm("train moons --out r --recipe hybrid --dry-run")
    assert (code, tomllib.loads(out)["recipe"]) == (0, "hybrid")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("batch_size", None, "--batch-size"),
        ("accumulate", 2, "--accumulate 2"),
        ("clusters", 0, "--clusters 0"),
        ("seed", 1, "--seed 1"),
        ("unconditional", True, "--unconditional"),
        ("flips", False, "--no-flips"),
        ("flow_map", False, "--no-flow-map"),
        ("n", None, "-n"),
        ("n", 4, "-n 4"),
        ("eval_guidance", (1.0, 2.5), "--eval-guidance 1.0 2.5"),
        ("skip_columns", ["id", "first name"], "--skip-columns id 'first name'"),
        ("skip_columns", (), "--skip-columns"),
        ("init", "runs/old_model", "--init runs/old_model"),
    ],
)
def test_format_flag_uses_shell_syntax(name, value, expected):
    assert format_flag(name, value) == expected


def test_same_error_names_the_flag_in_the_cli_and_the_keyword_in_python(run_isofm, run):
    template = "{} must be an integer of at least 1, got 0."
    result = run_isofm("sample -n 1 --out s.npz --condition 1 2 --batch-size 0", run)
    assert result == (1, "", f"isofm: {template.format('--batch-size')}\n")
    with pytest.raises(isofm.IsofmError) as error:  # after `main`, which must restore the formatter
        isofm.load(run).sample(1, condition=[1, 2], batch_size=0)
    assert str(error.value) == template.format("`batch_size`")


def test_main_restores_the_logger(run_isofm):
    logger = logging.getLogger("isofm")
    expected = logger.level, list(logger.handlers)
    assert run_isofm("sample absent -n 1 --out s.npz")[0] == 1
    assert (logger.level, logger.handlers) == expected
