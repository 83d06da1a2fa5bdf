"""Signs: what a span says of an answer, a result and a run's outcome, without any of their content.

A sign that is absent was not checked. It never means that all was well.
"""

from typing import Final

# On a call that its caller gave up. The span's duration says after how long.
ENDING: Final = "reknit.ending"
CANCELLED: Final = "cancelled"  # while it waited for the model or the tool
ABANDONED: Final = "abandoned"  # a stream that was closed or dropped between reads

# On a model call: why the provider says that it stopped, in the same words for every format
FINISH: Final = "reknit.finish_reason"
STOP: Final = "stop"
TOOL_CALLS: Final = "tool_calls"
LENGTH: Final = "length"
FILTERED: Final = "filtered"
REFUSED: Final = "refused"
OTHER: Final = "other"

# On a model call whose answer was read to its end: OK, or one of BAD_ANSWERS
ANSWER: Final = "reknit.answer"
OK: Final = "ok"
EMPTY: Final = "empty"  # no text, tool call or media
CUT_OFF: Final = "cut_off"  # it ran into its cap, and that was more than the few tokens that a classifier asks for
MALFORMED: Final = "malformed"  # it does not fit the schema that was asked for, or the tool that it calls
BAD_ANSWERS: Final = (EMPTY, CUT_OFF, FILTERED, REFUSED, MALFORMED)  # REFUSED: by the provider's flag, or its words

# On a model call that was sent to another model than the agent asked for, if the reply shows which one answered
SWITCH: Final = "reknit.switch"
FOLLOWED: Final = "followed"
IGNORED: Final = "ignored"  # the first model answered all the same

# On a tool call that returned, or whose fallback did: OK, EMPTY or ERROR
RESULT: Final = "reknit.result"
ERROR: Final = "error"  # the result says that the call failed, and the span's status is an error too
RESULT_ITEMS: Final = "reknit.result.items"  # its length, if it is a list

# On a run's span, and on a call made outside any run
RUN_SERVED: Final = "reknit.run.served"  # true if no sign says that its user went unserved; scores play no part
RUN_UNSERVED: Final = "reknit.run.unserved"  # if not, why: the first of UNSERVED that holds
LOOPED: Final = "looped"
LEFT_PLAN: Final = "left_plan"
FAILED: Final = "failed"  # it raised, was stopped, or called `fail`
MODEL_FAILED: Final = "model_failed"  # and no model answered in that call's place
TOOL_FAILED: Final = "tool_failed"  # it or its fallback raised, or its circuit refused, and it gave no result later
ERROR_RESULT: Final = "error_result"  # the same, for a result that says that the call failed
BAD_ANSWER: Final = "bad_answer"  # its last
# CANCELLED: the run was, or a call was given up and nothing came in its place.
UNSERVED: Final = (LOOPED, LEFT_PLAN, FAILED, CANCELLED, MODEL_FAILED, TOOL_FAILED, ERROR_RESULT, BAD_ANSWER)

# On a run's span
RUN_ANSWER: Final = "reknit.run.answer"  # the ANSWER of its last answer; absent if none was read
RUN_RESULTS: Final = "reknit.run.results"  # how many of its tools' results were read
# The tools whose latest result was empty, joined by commas. That alone leaves a run served: some searches find nothing.
RUN_EMPTY_TOOLS: Final = "reknit.run.empty_tools"
RUN_SWITCH_IGNORED: Final = "reknit.run.switch_ignored"  # present, and true, if any call's SWITCH is IGNORED

# On a span of the tool kind that stands for connecting to an MCP server. Its tool is MCP_PREFIX + the server's name.
MCP_SERVER: Final = "reknit.mcp.server"
MCP_PREFIX: Final = "mcp:"

# On a model call: keyed fingerprints of what the agent sent, before any cure. Each is KEY-DIGEST in hex, and only two
# with the same KEY can be compared. One is absent if the request has no such part.
SYSTEM_FINGERPRINT: Final = "reknit.fingerprint.system"  # of the part of the system prompt that is the same in each run
# In its place, while a process learns which part that is. It is final already if the prompt never varies.
PROVISIONAL_FINGERPRINT: Final = "reknit.fingerprint.system_provisional"
TOOLS_FINGERPRINT: Final = "reknit.fingerprint.tools"  # of the tools' definitions, in any order
SETTINGS_FINGERPRINT: Final = "reknit.fingerprint.settings"  # of the temperature, the cap, the reasoning effort...

# On a model call: the estimated tokens in each part of the prompt that was sent. No token is in two of the numbers.
SYSTEM_TOKENS: Final = "reknit.size.system"
TOOLS_TOKENS: Final = "reknit.size.tools"  # their definitions
HISTORY_TOKENS: Final = "reknit.size.history"  # what the user and the model said
RESULTS_TOKENS: Final = "reknit.size.results"
RESULTS_BY_TOOL: Final = "reknit.size.results_by_tool"  # the largest of those, as in "retrieve=9000,search=120"
