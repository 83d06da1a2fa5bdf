"""A slice of `benchmarks.budgets`: drawn runs against a provider that keeps its own bill."""

from testkit.billing import play_billing_cases


def test_the_bill_keeps_to_the_budget_and_the_record_to_the_bill():
    cases = list(play_billing_cases(range(150)))
    assert [case.seed for case in cases if case.share_spent(less_surprise=True) > 1.05] == []
    assert [case.seed for case in cases if case.recording_error() > 0.02] == []
    assert [case.seed for case in cases if case.cut_answers_passed or case.usage_chunks_shown] == []
    assert sum(case.share_spent(less_surprise=False) > 0.5 for case in cases) > 30  # refusing everything would not do
