import math
import statistics

import pytest

from cutlass_templates.bench.drift import levelled


def test_a_step_of_the_clock_in_the_middle_round_keeps_the_order():
    # The clock drops by 8% in the third round, after `slow` has run and before `fast` does.
    samples = {
        "slow": [102, 102, 102, 110.16, 110.16],
        "fast": [100, 100, 108, 108, 108],
        "other": [200, 200, 200, 216, 216],
    }
    assert statistics.median(samples["slow"]) < statistics.median(samples["fast"])
    medians = {key: statistics.median(each) for key, each in levelled(samples).items()}
    assert medians == pytest.approx({"slow": 102, "fast": 100, "other": 200})


@pytest.mark.parametrize(
    "samples", [{"alone": [1.0, 2.0, 4.0]}, {"a": [1.0, 0.0], "b": [2.0, math.inf]}]
)
def test_samples_that_cannot_be_levelled_stay_as_they_are(samples):
    assert levelled(samples) == samples
