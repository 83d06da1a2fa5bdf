import pytest

from reknit.measures.predicates import DURATION, NEVER, Not, Test, all_of, any_of, checker
from testkit.telemetry import span

CODE = "') or (1/0) or ('"
SPAN = span(attributes={"n": 2, "text": "Too Slow", "zero": 0, CODE: CODE}, duration=1.5)
YES, NO = Test("n", "=", 2), Test("absent", "exists")


@pytest.mark.parametrize(
    ("predicate", "holds"),
    [
        (Test("zero", "exists"), True),
        (Test("n", "=", "2"), False),
        (Test("n", ">", 2), False),
        (Test("n", ">=", 2), True),
        (Test("text", "<", 2), False),
        (Not(Test("absent", "<=", 2)), True),
        (Test(DURATION, "<", 2), True),
        (Test("text", "contains", "SLOW"), True),
        (Test("n", "contains", "2"), False),
        (Test(CODE, "=", CODE), True),
        (NEVER, False),
        (all_of(), True),
        (all_of(NO, any_of(NO, YES)), False),
        (Not(any_of(NO, YES)), False),
        (any_of(all_of(YES, NO), Not(NO)), True),
    ],
)
def test_a_compiled_predicate_means_what_it_says(predicate, holds):
    assert checker(predicate)(SPAN) is holds
