import pytest

from isofm.cli import main


@pytest.fixture
def run_isofm(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty working directory. Returns its error message, or None if it succeeds."""
    (tmp_path / "user").mkdir()
    monkeypatch.chdir(tmp_path / "user")
    for name in ("plot_curves", "plot_samples", "plot_paths"):
        monkeypatch.setattr(f"isofm.studies.plots.{name}", lambda *_, **__: b"")

    def run_command(command):
        try:
            main(command.split())
        except SystemExit:
            return capsys.readouterr().err.rpartition("isofm: ")[2]
        return None

    return run_command
