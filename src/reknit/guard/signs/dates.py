"""Whether a clause of a prompt holds a date or a time. A date lasts a whole day's runs, so it would be learned."""

import re
from typing import Final

_MONTHS: Final = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec")
_MONTH: Final = f"(?:{'|'.join(_MONTHS)})"
# Where "Sun, Jan. 3" is split into clauses
_LAST_WORDS: Final = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun", *_MONTHS)
_WEEKDAYS: Final = frozenset(
    {
        *("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"),
        *("montag", "dienstag", "mittwoch", "donnerstag", "freitag", "samstag", "sonntag"),
        *("lundi", "mardi", "mercredi", "jeudi", "vendredi", "samedi", "dimanche"),
        *("lunes", "martes", "miércoles", "jueves", "viernes", "sábado", "domingo", "feira"),
        *("lunedì", "martedì", "mercoledì", "giovedì", "venerdì", "sabato", "domenica"),
        *("maandag", "dinsdag", "woensdag", "donderdag", "vrijdag", "zaterdag", "zondag"),
    }
)
# These are compiled at their first use, which keeps `import reknit` quick.
_WEEKDAY_MARK: Final = "星期|曜日|요일"
_IN_FIGURES: Final = (
    r"(?<!\d)(?:20[2-9]\d(?:[01]\d[0-3]\d)?(?!\d)|\d?\d:\d\d|\d\d?(?:/\d\d?/|\.\d\d\.|-\d\d-)\d\d\b)"
    rf"|\b(?:{_MONTH}[a-z]* \d|\d\w* (?:of )?{_MONTH})"
    r"|(?:^|\bde[nr] )\d\d?$"  # the day of "Jan. 3, 2027" or "der 3. Januar"
)
_WORD: Final = re.compile(r"\w+")
_DIGIT: Final = re.compile(r"\d")


def is_dated(clause: str) -> bool:
    """Whether a clause has a date, a time or a weekday in it."""
    if clause.endswith(_LAST_WORDS) or not _WEEKDAYS.isdisjoint(_WORD.findall(clause.lower())):
        return True
    if not clause.isascii() and re.search(_WEEKDAY_MARK, clause):
        return True
    return bool(_DIGIT.search(clause) and re.search(_IN_FIGURES, clause))
