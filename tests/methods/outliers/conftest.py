import numpy as np
import pytest


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    """Match the engines' error state: the parts divide by zero in entries that they then mask."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
