import itertools

from cutlass_templates.bench.interruptions import RETAKES, uninterrupted


def test_a_quiet_gpu_is_not_timed_again_though_its_clock_moves():
    samples = {"a": [80, 84, 95], "b": [400, 470, 475]}
    retaken = []
    assert uninterrupted(samples, retaken.append) == samples
    assert not retaken


def test_interrupted_samples_are_replaced_in_their_own_rounds():
    again = {"fast": itertools.cycle([700, 81]), "slow": itertools.repeat(95)}
    samples = {"fast": [725, 80, 730, 82, 400], "slow": [90, 91, 90, 92, 90]}
    found = uninterrupted(samples, lambda key: next(again[key]))
    assert found == {"fast": [81, 80, 81, 82, 81], "slow": samples["slow"]}


def test_a_contender_with_no_clean_sample_gets_some():
    samples = {"fast": [250, 251, 250], "slow": [90, 260, 90]}
    found = uninterrupted(samples, {"fast": 80, "slow": 90}.get)
    assert found == {"fast": [80] * 3, "slow": [90] * 3}


def test_retakes_end_when_none_is_clean():
    again = iter([900] * (1 + RETAKES))
    assert uninterrupted({"a": [80, 700]}, lambda _: next(again)) == {"a": [80, 700]}
    assert not list(again)
