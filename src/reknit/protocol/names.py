"""Attribute names. Measures read only these; other instrumentors' dialects are translated into them."""

from typing import Final

# Resource
SERVICE: Final = "service.name"
VERSION: Final = "service.version"
INSTANCE: Final = "service.instance.id"
ENVIRONMENT: Final = "deployment.environment.name"
DEFAULT_ENVIRONMENT: Final = "default"

# What a span is. A span without it counts in no built-in measure and no total.
KIND: Final = "reknit.kind"
RUN: Final = "run"
STEP: Final = "step"  # an agent or a graph node inside a run
MODEL_CALL: Final = "model"
TOOL_CALL: Final = "tool"
SCORE: Final = "score"
HEAL: Final = "heal"

# On every span of a run
RUN_ID: Final = "reknit.run.id"  # the id of the run's span; a call made outside any run gives its own
RUN_NAME: Final = "reknit.run.name"
SESSION: Final = "session.id"
AGENT: Final = "gen_ai.agent.name"
TREATED: Final = "reknit.leases.treated"  # lease ids, joined by commas
HOLDOUT: Final = "reknit.leases.holdout"
FORK_OF: Final = "reknit.fork_of"  # the run that this one replays; such spans count in no measure

# On a run's span: its totals, so that each measure is a predicate on one span
RUN_COST: Final = "reknit.run.cost_usd"  # absent when the cost of any call is unknown
RUN_INPUT_TOKENS: Final = "reknit.run.input_tokens"
RUN_OUTPUT_TOKENS: Final = "reknit.run.output_tokens"
RUN_MODEL_CALLS: Final = "reknit.run.model_calls"  # how many model spans it has, refused calls included
RUN_TOOL_CALLS: Final = "reknit.run.tool_calls"
RUN_LARGEST_PROMPT: Final = "reknit.run.largest_prompt_tokens"  # as sent, so after any trim
RUN_MODEL: Final = "reknit.run.model"  # the model asked for by the largest, or the refused, prompt
RUN_OVERFLOWED: Final = "reknit.run.overflowed"  # a provider refused a prompt for its length
RUN_LOOPED: Final = "reknit.run.looped"  # it went on past a nudge, or would have been blocked
RUN_DRIFTED: Final = "reknit.run.drifted"  # it violated its plan; present only if it has one
RUN_STOPPED: Final = "reknit.run.stopped"  # why the guard cut it short: budget, loop or plan
SESSION_COST: Final = "reknit.session.cost_usd"  # the session's spend so far, this run included
ACTED: Final = "reknit.leases.acted"  # the leases that really changed something in this run
REFUSED_LEASES: Final = "reknit.leases.refused"  # those whose change to a request the provider refused
PROMPT_PREFIX: Final = "reknit.prompt."  # + the prompt's name: the version used
KNOB_PREFIX: Final = "reknit.knob."  # + the knob's name: the value used
# + the knob's name: its value is a float, though a whole one. SigNoz gives 1.0 back as 1.
WHOLE_FLOAT_PREFIX: Final = "reknit.whole_float."
VERSIONS_PREFIX: Final = "reknit.versions."  # + the prompt's name: the versions that the code has, one a line
SOURCE_PREFIX: Final = "reknit.source."  # + "prompt." or "knob." + its name: where a rollout's run read it

# On a model call
OPERATION: Final = "gen_ai.operation.name"
PROVIDER: Final = "gen_ai.provider.name"
MODEL: Final = "reknit.model"  # what the agent asked for; stays the measure's target under switch_model
REQUEST_MODEL: Final = "gen_ai.request.model"  # what was sent
MAX_TOKENS: Final = "gen_ai.request.max_tokens"  # the agent's own output cap, for all its answers together
RESPONSE_MODEL: Final = "gen_ai.response.model"
INPUT_TOKENS: Final = "gen_ai.usage.input_tokens"  # cached ones included
OUTPUT_TOKENS: Final = "gen_ai.usage.output_tokens"  # reasoning ones included
CACHE_READ_TOKENS: Final = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS: Final = "gen_ai.usage.cache_write.input_tokens"
COST: Final = "gen_ai.usage.cost_usd"  # absent when unknown
USAGE_PREFIX: Final = "gen_ai.usage."
OWN_USAGE_PREFIX: Final = "reknit.usage."  # in its place, for a backend that gets the call's usage from another span
ESTIMATED: Final = "reknit.usage.estimated"

# On a model call that went to a backup
BACKUP: Final = "reknit.failover.backup"  # in words: "gpt-4.1 at spare"
USUAL_COST: Final = "reknit.failover.usual_cost_usd"  # of the same tokens at the first provider; absent when unknown
FAILOVER: Final = "reknit.failover.reason"
AFTER_FAILURE: Final = "after_failure"  # the first provider failed this request, as a span of its own shows
SKIPPED: Final = "skipped"  # the first provider's breaker was open
CONTINUED: Final = "continued"  # the backup holds the conversation

# On a tool call
TOOL: Final = "gen_ai.tool.name"
REPORTED_ELSEWHERE: Final = "reknit.reported_elsewhere"  # in a gateway, by the agent's own guard; never exported
SHORT_CIRCUIT: Final = "reknit.short_circuit"  # an open circuit kept the tool from running:
FALLBACK: Final = "fallback"  # its fallback ran, and the span's status is the fallback's
REFUSED: Final = "refused"  # it has none, and the span's status is an error

# On either
ERROR_TYPE: Final = "error.type"
ERROR_PLACE: Final = "reknit.error.place"  # the last line of the application's own code that it passed: "tools.py:40"
HTTP_STATUS: Final = "reknit.error.http_status"
RETURNED_ERROR: Final = "reknit.error.returned"  # the type of the exception that a tool gave in its result
# Why the call says nothing of its target's health: guard, cancelled, interrupt, overflow, bad_request or unseen.
BLAMELESS: Final = "reknit.blameless"

# On a score, which may arrive long after its run and from another process
SCORE_NAME: Final = "reknit.score.name"
SCORE_VALUE: Final = "reknit.score.value"

# On the span of a judge's call, which is a score unless the call gave none
JUDGE_MODEL: Final = "reknit.judge.model"
JUDGE_PICKED_BY: Final = "reknit.judge.picked_by"  # "code", or ROLLOUT if only a rollout's larger share picked the run
ROLLOUT: Final = "rollout"
JUDGE_COST: Final = "reknit.judge.cost_usd"  # absent when unknown
JUDGE_INPUT_TOKENS: Final = "reknit.judge.input_tokens"
JUDGE_OUTPUT_TOKENS: Final = "reknit.judge.output_tokens"

# On the supervisor's span for a cure, and on the event that a cured call carries
HEAL_SPAN: Final = "reknit.heal"
CURED_EVENT: Final = "reknit.cured"
INCIDENT: Final = "reknit.incident.id"
PATIENT: Final = "reknit.incident.service"
FAILURE: Final = "reknit.failure"
TARGET: Final = "reknit.target"
LEASE: Final = "reknit.lease.id"
CURE: Final = "reknit.cure"
CHANGE: Final = "reknit.change"  # in words: "model gpt-4o -> gpt-4o-mini"
VERDICT: Final = "reknit.verdict"
