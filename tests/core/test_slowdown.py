import pytest

from gpu_regime.core.decode.records import TokenTotals
from gpu_regime.core.slowdown import Bucket, Figures, Row, change, judge, without_drift


def ratios(time, step=None, batch=1.0, context=1.0, dram=1.0):
    return Figures(time, step or time, batch, context and batch * context, dram)


@pytest.mark.parametrize(
    ("figures", "row"),
    [
        (ratios(4, dram=0.25), Row.GAPS),
        (ratios(1.3, batch=1.05, dram=0.77), Row.GAPS),
        (ratios(1.9, dram=1.05), Row.MORE_BYTES),
        (ratios(1.9, batch=1.9, dram=1.05), Row.MORE_BYTES),
        (ratios(3, step=1), Row.FEWER_TOKENS),
        (ratios(3.3, step=1.1, batch=3.3), Row.FEWER_TOKENS),
        (ratios(2.5, batch=2.5, dram=0.4), Row.QUEUED_GAPS),
        (ratios(2, dram=None), Row.SLOWER_STEPS),
        (ratios(1.5, batch=4), Row.TRAFFIC),
        (ratios(3.5, context=4), Row.TRAFFIC),
        (ratios(4, batch=4, dram=None), Row.TRAFFIC),
        (ratios(2, batch=4, dram=0.5), Row.TRAFFIC),
        (ratios(2, context=None), Row.CANNOT_TELL),
        (ratios(2, context=None, dram=0.5), Row.GAPS),
        (ratios(0.55, dram=0.9), Row.FASTER),
        (ratios(1.1, dram=0.9), Row.SAME),
        (ratios(None), Row.CANNOT_TELL),
    ],
)
def test_each_change_gets_its_row(figures, row):
    assert judge(figures).row == row


@pytest.mark.parametrize(
    ("step", "steps_per_token", "row"),
    [
        (1.1, 1.15, Row.SAME),
        (1.3, 1.15, Row.GAPS),
        (1.0, 1.25, Row.FEWER_TOKENS),
        (1.3, 0.85, Row.SAME),
    ],
)
def test_a_modest_fall_in_acceptance_is_not_added_to_the_steps(step, steps_per_token, row):
    figures = ratios(step * steps_per_token, step, dram=1 / step)
    assert judge(without_drift(figures)).row == row


def bucket(seconds, batch, step):
    tokens = seconds * batch / step
    totals = TokenTotals(seconds, tokens, seconds * batch, tokens, seconds * batch * 1000)
    return Bucket(totals, seconds, 0.8 * seconds)


def test_a_shift_of_traffic_between_buckets_is_no_change():
    before = {"3-11": bucket(900, 8, 0.01), "48-191": bucket(100, 100, 0.03)}
    after = {"3-11": bucket(10, 8, 0.01), "48-191": bucket(500, 100, 0.03)}
    assert judge(change(before, after)).ratio == pytest.approx(1)


def test_a_bucket_with_no_baseline_is_held_to_the_nearer_end_of_those_seen():
    before = {"1-2": bucket(900, 1, 0.009), "3-11": bucket(100, 8, 0.01)}
    found = change(before, {"12-47": bucket(60, 20, 0.025)})
    assert (found.token_time, found.batch) == pytest.approx((2.5, 2.5))
    before = {"3-11": bucket(100, 8, 0.01), "48-191": bucket(900, 64, 0.03)}
    assert change(before, {"1-2": bucket(60, 2, 0.02)}).token_time == pytest.approx(2)
    assert change({}, before).token_time is None
