import pytest
from torch import nn


def fail_to_compile(*_, **__):
    raise RuntimeError("C++ compile error\nmain.cpp:3:10: fatal error: Python.h: No such file or directory")


@pytest.mark.parametrize("is_lazy", [True, False])
def test_a_run_that_fails_to_compile_trains_the_eager_model(
    run, expected_model, monkeypatch, caplog, is_lazy
):
    compile_in_place = nn.Module.compile

    def compile_lazily(module, **_):
        compile_in_place(module, backend=fail_to_compile)

    monkeypatch.setattr("isofm.training.defaults._should_compile", lambda *_: True)
    monkeypatch.setattr(nn.Module, "compile", compile_lazily if is_lazy else fail_to_compile)
    run.train()
    assert run.read_model_bytes() == expected_model
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "Python.h" in warning and "\n" not in warning
