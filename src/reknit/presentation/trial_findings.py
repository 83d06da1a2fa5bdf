"""What a cure's trials have established, in the same words for the command, the console and the report."""

from collections.abc import Iterator

from reknit.store.incidents import AppliedCure


def findings(applied: AppliedCure) -> Iterator[str]:
    """The drops that are ruled out, what was and was not checked, any caveats, and the cure's earlier verdicts."""
    found = applied.judgement
    margins = {
        "users served": found.served_margin,
        "run success": found.success_margin,
        "the score": found.score_margin,
    }
    for outcome, margin in margins.items():
        if margin is not None:
            yield f"Ruled out: a drop of {100 * margin:.0f} points or more in {outcome}, against healthy times."
    if found.checked:
        yield f"Checked: {'; '.join(found.checked)}."
    if found.unchecked:
        yield f"Not checked: {'; '.join(found.unchecked)}."
    yield from found.notes
    for earlier in applied.earlier_trials:
        if earlier.verdict:
            yield f"An earlier trial of this cure ended as {earlier.verdict}: {earlier.reason}"
