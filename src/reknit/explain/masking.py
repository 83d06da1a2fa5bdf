"""Secrets, taken out of whatever goes to a model. Every pattern is bounded, so the time is linear in the text."""

import os
import re
from typing import Final

from reknit.protocol.records import Attributes

MASK: Final = "[masked]"

_SECRET_NAME: Final = (
    r"(?:secrets?|passw(?:or)?ds?|pwd|passphrase|passcode|token|credentials?|cookies?|authorization|(?<![a-z])auth"
    r"|_pass|(?:api|app|access|private|secret|account|signing|encryption|subscription|licen[sc]e|master|routing)"
    r"[ ._-]?key(?:s|_base)?|(?-i:_KEY))"
)
_QUOTE: Final = r"""\\{0,7}["']"""  # JSON within JSON has its quotes escaped
_IS: Final = rf"(?:{_QUOTE})?[ \t]{{0,20}}(?:=>|:=|[:=])\s{{0,20}}"
_QUOTED: Final = r"""b?(?:"(?:\\.|[^"\\\n])*"?|\\{1,7}"[^"\n]*"?|'(?:\\.|[^'\\\n])*'?)"""
_VALUE: Final = rf"(?:{_QUOTED}|\[[^]]*]?|(?:(?:bearer|basic|token) )?[^\s,;&}}]+)"

# A pair of fields, of which one gives the name and the other the value: a header, a variable, an OTLP attribute.
_NAME_FIELD: Final = rf"""(?:key|name|header|field){_IS}(?:{_QUOTE})?[\w. -]{{0,60}}?{_SECRET_NAME}(?![\w.-])"""
_VALUE_FIELD: Final = rf"""values?{_IS}(?:\{{\s{{0,40}}(?:{_QUOTE})?\w{{1,20}}{_IS})?"""
_SAME_RECORD: Final = r"[^{}<>]{0,100}?"

_TOKEN_PREFIXES: Final = (
    r"[spr]k|gsk|xai|hf|gh[pousr]|github_pat|gl(?:pat|rt|dt|sa|c)|xox[a-z]|xapp|npm|whsec|tvly|pplx|nvapi|pcsk|lsv2|r8"
    r"|csk|do[por]_v1|shp(?:at|ss|ca|pa)|sq0(?:atp|csp)|lin_api|dckr_pat|sntry[su]|sbp|sb_secret|ntn|xkeysib|GOCSPX"
    r"|AGE-SECRET-KEY|PMAK|NRAK"
)

# Each keeps its first group, and loses the rest.
_PATTERNS: Final = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?s)()-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,6}-----.*?(?:-----END [A-Z ]{0,50}-----|\Z)",
        # In an address
        r"(://[^\s:/@]{0,100}:)[^\s/]{1,200}(?=@)",
        r"(://)[\w.~-]{16,200}(?=@)",
        r"(hooks\.slack\.com/|discord\.com/api/webhooks/)\S+",
        r"(?i)([?&](?:key|sig|signature|x-amz-signature|x-goog-signature)=)[^\s&\"']+",
        # In a pair
        rf"""(?i)({_NAME_FIELD}{_SAME_RECORD}{_VALUE_FIELD})(?:{_QUOTED}|\[[^]]*]?|[^\n,}}]+)""",
        rf"""(?i)(\{{\s{{0,40}}(?:{_QUOTE})?{_VALUE_FIELD})(?>{_QUOTED}|[^{{}},]{{1,200}})"""
        rf"(?=}}?{_SAME_RECORD}{_NAME_FIELD})",
        rf"(?i)([(\[]\s{{0,40}}b?{_QUOTE}[\w. -]{{0,60}}?{_SECRET_NAME}{_QUOTE},\s{{0,40}}){_QUOTED}",
        rf"(?i)({_SECRET_NAME}</(?:key|name)>\s{{0,40}}<(?:value|string)>)[^<]+",
        # After its name
        r"(?i)(\b(?:bearer|basic)\s{1,20})(?=[\w.~+/=-]{0,40}[\d=_-]|\w{20})[\w.~+/=-]{8,}",
        rf"""(?i)((?:cookie|authorization){_IS})[^\s"'\\[][^\n"']*""",  # a header's value has spaces
        rf"(?i)({_SECRET_NAME}(?:{_IS}|>(?=\w))|--[\w-]{{0,20}}{_SECRET_NAME} |\bcurl [^\n]{{0,200}}?(?:-u|--user) )"
        + _VALUE,
        # In prose, where only quotes or a mix of letters and digits tell it from the next word
        rf"(?i)((?:{_SECRET_NAME}|\bkey(?= \S{{20}}))(?: (?:for|of) \S{{1,40}})?"
        r"(?: (?:is|was|now|to|provided|given|used)){0,2}:? )"
        rf"(?:{_QUOTED}|(?=\S{{0,40}}\d)(?=\S{{0,40}}[a-z])(?![\d.]{{1,9}}[a-z]{{1,7}}(?![\w-]))\S{{6,}})",
        # By its shape
        rf"()\b(?:{_TOKEN_PREFIXES})[-_][\w-]{{16,}}",
        r"()\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}|(?:AIza|ATATT|pypi-Ag)[\w=-]{30,}|(?:ya29|SG|hv[sb])\.[\w.-]{20,})",
        r"()\b(?:dapi|SK|key-)[0-9a-f]{32}\b",
        r"()\d{8,10}:AA[\w-]{30,}",
        r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    )
)
_ATTRIBUTE: Final = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_VARIABLE: Final = re.compile(rf"(?!pwd$)({_SECRET_NAME}|_key)$", re.IGNORECASE)  # PWD is a folder
_SHORTEST: Final = 8  # a shorter value in the environment would mask ordinary words


def holds_a_secret(key: str, attributes: Attributes) -> bool:
    """Whether an attribute is a secret: by its name, or for a `value`, by the `name` or `key` beside it."""
    beside = [key.removesuffix("value") + field for field in ("name", "key") if key.endswith("value")]
    return any(_ATTRIBUTE.search(name[-100:]) for name in (key, *(str(attributes.get(one, "")) for one in beside)))


def mask(text: str) -> str:
    """The text with its secrets replaced.

    By their shape, by the name that goes with them, and by value for those in this process's environment.
    """
    for name, value in os.environ.items():
        value = value.strip()
        if len(value) >= _SHORTEST and value in text and _VARIABLE.search(name):
            text = text.replace(value, MASK)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text
