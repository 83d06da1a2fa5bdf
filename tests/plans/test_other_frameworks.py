from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import reknit
from tests.plans.travel import plan


def test_a_framework_that_tells_the_model_of_a_refusal_is_rolled_back_all_the_same(spans):
    booked = []

    def scripted(messages, info):
        call = ToolCallPart("book_flight", {"price": 320 if reknit.violations() else 1200})
        return ModelResponse([call if len(messages) == 1 else TextPart("Booked!")])

    agent = Agent(FunctionModel(scripted))

    @agent.tool_plain
    def book_flight(price: int):
        booked.append(price)
        return "booked"

    assert reknit.run("book", plan=plan())(agent.run_sync)("Book it.").output == "Booked!"
    assert booked == [320]
