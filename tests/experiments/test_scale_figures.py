import pytest

from recam.experiments.scale_figures import ScalingRun, figures_by_count


def test_speedup_efficiency_and_cost_come_from_medians_and_leave_out_start_up():
    runs = [
        ScalingRun(2, 1000, 30, 10, 0, 0),
        ScalingRun(8, 1000, 50, 4, 1000, 990),
        ScalingRun(2, 1000, 20, 500, 1000, 1000),
        ScalingRun(2, 1000, 40, 8, 1000, 1000),
    ]
    few, many = figures_by_count(runs, hourly_price=3.6)
    assert (few["rows_per_second"], few["rows_per_second_range"], few["startup_seconds"]) == (100, [2, 125], 30)
    assert (few["speedup"], few["efficiency"], few["agreement"]) == (1, 1, 1)
    assert (many["speedup"], many["efficiency"], many["agreement"]) == (2.5, 0.625, 0.99)
    assert [few["cost_per_million_rows"], many["cost_per_million_rows"]] == pytest.approx([20, 32])


def test_one_run_agrees_with_nothing_and_has_no_cost_without_a_price():
    [only] = figures_by_count([ScalingRun(1, 10, 1, 1, 0, 0)], None)
    assert (only["agreement"], only["cost_per_million_rows"]) == (None, None)
