"""Secrets, taken out of whatever goes to a model."""

import os
import re
from typing import Final

MASK: Final = "[masked]"

_SECRET_NAME: Final = (
    r"(?:secrets?|passw(?:or)?ds?|pwd|passphrase|token|credentials?|cookies?|authorization|(?<![a-z])auth|_pass"
    r"|(?:api|access|private|secret|account|signing|encryption|subscription)[ ._-]?key(?:s|_base)?|(?-i:_KEY))"
)
_IS: Final = r"""\\{0,7}["']?\s{0,3}[:=]\s{0,3}"""  # JSON within JSON has its quotes escaped
_ATTRIBUTE: Final = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_VARIABLE: Final = re.compile(rf"(?!pwd$)({_SECRET_NAME}|_key)$", re.IGNORECASE)  # PWD is a folder
_SHORTEST: Final = 8  # a shorter value in the environment would mask ordinary words

# Each keeps its first group, and loses the rest.
_PATTERNS: Final = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?s)()-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,30}PRIVATE KEY-----|\Z)",
        r"(://[^\s:/@]{0,100}:)[^\s/]{1,200}(?=@)",
        r"(://)[\w.~-]{16,200}(?=@)",
        r"(hooks\.slack\.com/|discord\.com/api/webhooks/)\S+",
        r"(?i)(\b(?:bearer|basic)\s+)(?=[\w.~+/=-]{0,40}[\d=_-]|\w{20})[\w.~+/=-]{8,}",
        r"(?i)([?&](?:key|sig|signature|x-amz-signature)=)[^\s&\"']+",
        rf"""(?i)((?:cookie|authorization){_IS})[^\s"'\\[][^\n"']*""",  # a header's value has spaces
        rf"(?i)({_SECRET_NAME}(?:{_IS}|>(?=\w))|--[\w-]{{0,20}}{_SECRET_NAME} |\bcurl [^\n]{{0,200}}?(?:-u|--user) )"
        r"""(?:"(?:\\.|[^"\\\n])*"?|\\+"[^"\n]*"?|'[^'\n]*'?|\[[^]\n]*]?|(?:(?:bearer|basic|token) )?[^\s,;&}]+)""",
        r"()\b(?:sk|rk|pk|gsk|xai|hf|gh[pousr]|github_pat|glpat|xox[a-z]|npm|whsec|tvly|pplx)[-_][\w-]{16,}",
        r"()\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|ya29\.[\w-]{20,})",
        r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    )
)


def names_a_secret(attribute: str) -> bool:
    return _ATTRIBUTE.search(attribute) is not None


def mask(text: str) -> str:
    """By their shape, by the name that they follow, and by value for those in this process's environment."""
    for name, value in os.environ.items():
        if len(value := value.strip()) >= _SHORTEST and value in text and _VARIABLE.search(name):
            text = text.replace(value, MASK)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text
