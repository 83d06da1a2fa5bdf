"""How much of the traffic goes without a cure, from its trial to its end."""

from math import log
from typing import Final

from reknit.store.incidents import AppliedCure
from reknit.supervisor.trials.counts import Counts
from reknit.supervisor.trials.outcomes import MARGINS
from reknit.supervisor.trials.verdict import harm_suspected

CONTROL: Final = 0.05  # stays uncured after a verdict: the control for harm, and the sign that the fault has gone
_BAD_HELD_OUT: Final = 20
_BAD_HELD_OUT_IF_HARM: Final = 60  # the most bad units that a holdout may cost
_LOOKS_WELL: Final = log(10)  # of the holdout's recovery


def holdout_now(applied: AppliedCure, counts: Counts) -> float:
    """The share to hold out from now on. It depends on earlier units alone, so changing it biases no test."""
    full = counts.full_holdout
    control = min(full, CONTROL)
    randomised = applied.judgement.design == "holdout"
    if not counts.judged:
        if not randomised:
            return 0.0
        if counts.holdout.share.total < (_BAD_HELD_OUT_IF_HARM if harm_suspected(counts) else _BAD_HELD_OUT):
            return full
    # A holdout that is well costs nothing, and a larger one ends a needless cure sooner.
    is_wide = applied.holdout > control and counts.judged
    recovery = counts.recovery.score
    if recovery >= _LOOKS_WELL or (recovery > 0 and (is_wide or not randomised)):
        return full
    gap = _gap_lately(counts)
    return full if counts.judged and gap > MARGINS[-1] / (2 if is_wide else 1) else control


def _gap_lately(counts: Counts) -> float:
    """How much worse than healthy, and than the holdout, the latest treated units have fared."""
    return max(one.drop_lately - max(0.0, one.holdout_drop_lately) for _, one in counts.named_outcomes())
