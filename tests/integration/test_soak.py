"""A subset of the soak test's seeds, and every seed that has failed before."""

import pytest

from tests import soak

REGRESSION_SEEDS = [2237, 5462, 6080]


@pytest.mark.slow
def test_generated_cases_pass_on_eight_threads():
    assert soak.collect_failures([*range(150), *REGRESSION_SEEDS]) == []
