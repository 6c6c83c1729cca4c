from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party data that may not be redistributed with the project."""
    if not SHARED.is_dir():
        pytest.skip("the third-party data folder ../shared is absent")
    return SHARED
