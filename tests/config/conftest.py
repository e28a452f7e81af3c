import pytest

from tests.support.commands import NET, write_pets


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, reference_engine):
    """A working folder with pets.csv, and net.yaml for it."""
    monkeypatch.chdir(tmp_path)
    write_pets()
    (tmp_path / "net.yaml").write_text(NET)
    return tmp_path
