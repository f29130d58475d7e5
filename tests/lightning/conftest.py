import pytest


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    """Keep the checkpoints and logs that Lightning writes out of the repository."""
    monkeypatch.chdir(tmp_path)
