import pytest


@pytest.fixture
def log(tmp_path):
    """A file for a bare server to write a line to for each call."""
    path = tmp_path / "log"
    path.touch()
    return path
