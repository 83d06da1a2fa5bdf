"""SigNoz stores an attribute by its type, so a query has to name the type too."""

from typing import Final, Literal

from reknit.protocol import names, plan_names, signs

DataType = Literal["string", "number", "bool"]
DATA_TYPES: Final[tuple[DataType, ...]] = ("string", "number", "bool")

_OF_CALLS: Final[dict[DataType, tuple[str, ...]]] = {
    "string": (
        *(names.KIND, names.RUN_ID, names.RUN_NAME, names.SESSION, names.AGENT),
        *(names.TREATED, names.HOLDOUT, names.FORK_OF),
        *(names.ACTED, names.REFUSED_LEASES),  # a call outside any run has these of a run's
        *(names.OPERATION, names.PROVIDER, names.MODEL, names.REQUEST_MODEL, names.RESPONSE_MODEL),
        *(names.TOOL, names.SHORT_CIRCUIT, names.ERROR_TYPE, names.BLAMELESS, names.SCORE_NAME),
        *(signs.ENDING, signs.FINISH, signs.ANSWER, signs.SWITCH, signs.RESULT, signs.RUN_UNSERVED, signs.MCP_SERVER),
        *(signs.SYSTEM_FINGERPRINT, signs.PROVISIONAL_FINGERPRINT, signs.TOOLS_FINGERPRINT, signs.SETTINGS_FINGERPRINT),
        *(signs.RESULTS_BY_TOOL, names.FAILOVER, names.BACKUP, names.JUDGE_PICKED_BY),
        *(names.ERROR_PLACE, names.RETURNED_ERROR, plan_names.RULES),
    ),
    "number": (
        *(names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHE_READ_TOKENS, names.CACHE_WRITE_TOKENS),
        *(names.MAX_TOKENS, names.COST, names.USUAL_COST, names.SCORE_VALUE, names.HTTP_STATUS, signs.RESULT_ITEMS),
        *(signs.SYSTEM_TOKENS, signs.TOOLS_TOKENS, signs.HISTORY_TOKENS, signs.RESULTS_TOKENS),
    ),
    "bool": (names.ESTIMATED, signs.RUN_SERVED),
}
_OF_RUNS_AND_CURES: Final[dict[DataType, tuple[str, ...]]] = {
    "string": (
        *(names.RUN_MODEL, names.RUN_STOPPED, signs.RUN_ANSWER, signs.RUN_EMPTY_TOOLS),
        *(names.INCIDENT, names.PATIENT, names.FAILURE, names.TARGET, names.LEASE, names.CURE, names.VERDICT),
        names.JUDGE_MODEL,
    ),
    "number": (
        *(names.RUN_COST, names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_LARGEST_PROMPT),
        *(names.RUN_MODEL_CALLS, names.RUN_TOOL_CALLS, names.SESSION_COST, signs.RUN_RESULTS),
        *(names.JUDGE_COST, names.JUDGE_INPUT_TOKENS, names.JUDGE_OUTPUT_TOKENS),
    ),
    "bool": (names.RUN_OVERFLOWED, names.RUN_LOOPED, names.RUN_DRIFTED, signs.RUN_SWITCH_IGNORED),
}

# What is read of a call, a step or a score. Prompts and answers stay in SigNoz.
SELECTED: Final = {key: kind for kind, keys in _OF_CALLS.items() for key in keys}
TYPES: Final = SELECTED | {key: kind for kind, keys in _OF_RUNS_AND_CURES.items() for key in keys}
