import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    """The directory of real data, which may not be redistributed; tests that need it can skip."""
    directory = Path(os.environ.get("SVCKIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("no real data: set SVCKIT_DATA")
    return directory


@pytest.fixture(autouse=True)
def seed_torch():
    """Make initial weights independent of the tests that ran earlier in this process."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
