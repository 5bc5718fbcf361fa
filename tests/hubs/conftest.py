import pytest

from support.hubs import modelscope


@pytest.fixture
def ms(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with modelscope.standing_in(monkeypatch, tmp_path / "modelscope") as server:
        yield server
