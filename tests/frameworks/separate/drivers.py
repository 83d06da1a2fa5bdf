"""The agent named `clerk`, in each framework of the separate environment, on its class for OpenAI's models."""

import asyncio
import inspect
from functools import wraps

import openai

from reknit.common.coroutines import wait_for
from tests.frameworks import drivers
from tests.frameworks.drivers import OwnRun

CANCELS = "test_a_cancelled_invocation_is_no_failure"


class Driver(drivers.Driver):
    cannot = {}  # the tests of the contract that the framework gives no way to try, and why


class CrewAi(Driver):
    cannot = {CANCELS: "CrewAI runs tools in threads, which a cancellation does not reach"}

    def agent(self, role="clerk", llm=None, **options):
        from crewai import LLM, Agent
        from crewai.tools import tool

        llm = llm or LLM("gpt-4o", max_retries=0)
        tools = [tool(one) for one in self.tools]
        return Agent(role=role, goal="Help.", backstory="Kind.", llm=llm, tools=tools, max_iter=50, **options)

    def crew(self, agent=None, **options):
        from crewai import Crew, Task

        agent = agent or self.agent()
        task = Task(description="Help.", expected_output="An answer.", agent=agent)
        return Crew(name="clerk", agents=[agent], tasks=[task], **options)

    def sync(self):
        return self.crew().kickoff().raw

    async def wait(self):
        return (await self.crew().akickoff()).raw

    async def stream(self):
        output = await self.crew(stream=True).akickoff()
        async for _ in output:
            pass
        return output.result.raw


class Adk(Driver):
    converts_arguments = False

    def agent(self, name="clerk", **options):
        from google.adk.agents import LlmAgent
        from google.adk.integrations.openai import OpenAILlm

        model = OpenAILlm(model="gpt-4o", client=openai.AsyncOpenAI(max_retries=0))
        return LlmAgent(name=name, model=model, tools=list(self.tools), **options)

    def plugins(self):
        return []

    def runner(self, agent=None):
        from google.adk.apps import App
        from google.adk.runners import Runner
        from google.adk.sessions import InMemorySessionService

        app = App(name="shop", root_agent=agent or self.agent(), plugins=self.plugins())
        return Runner(app=app, session_service=InMemorySessionService(), auto_create_session=True)

    def question(self, **options):
        from google.genai.types import Content, Part

        return {
            "user_id": "ann",
            "session_id": "chat-17",
            "new_message": Content(parts=[Part(text="Help.")]),
            **options,
        }

    def sync(self):
        return list(self.runner().run(**self.question()))[-1].content.parts[0].text

    async def wait(self):
        return [event async for event in self.runner().run_async(**self.question())][-1].content.parts[0].text

    async def stream(self):
        from google.adk.agents.run_config import RunConfig, StreamingMode

        question = self.question(run_config=RunConfig(streaming_mode=StreamingMode.SSE))
        return [event async for event in self.runner().run_async(**question)][-1].content.parts[0].text

    def with_server(self, url):
        from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

        async def ask():
            toolset = McpToolset(connection_params=StreamableHTTPConnectionParams(url=url))
            async with self.runner(Adk(toolset).agent()) as runner:
                return [event async for event in runner.run_async(**self.question())][-1].content.parts[0].text

        return asyncio.run(ask())


class Strands(Driver):
    def agent(self, name="clerk", **options):
        from strands import Agent, tool
        from strands.models.openai import OpenAIModel

        model = OpenAIModel(model_id="gpt-4o", client_args={"max_retries": 0})
        return Agent(model, name=name, tools=[tool(one) for one in self.tools], callback_handler=None, **options)

    def sync(self):
        return str(self.agent()("Help.")).strip()

    async def wait(self):
        return str(await self.agent().invoke_async("Help.")).strip()

    async def stream(self):
        return "".join([event.get("data", "") async for event in self.agent().stream_async("Help.")])

    def with_server(self, url):
        from mcp.client.streamable_http import streamable_http_client
        from strands.tools.mcp import MCPClient

        with MCPClient(lambda: streamable_http_client(url)) as client:
            agent = self.agent()
            agent.tool_registry.process_tools(client.list_tools_sync())
            return str(agent("Help.")).strip()


class Smolagents(Driver):
    """It has no async form, so async code runs it in a thread."""

    cannot = {CANCELS: "smolagents has no async form to cancel"}
    converts_arguments = False

    def agent(self, kind="ToolCallingAgent", name="clerk", **options):
        import smolagents

        model = smolagents.OpenAIModel("gpt-4o", client_kwargs={"max_retries": 0})
        tools = [smol_tool(one) for one in self.tools]
        return getattr(smolagents, kind)(tools, model, name=name, max_steps=50, verbosity_level=-1, **options)

    def sync(self):
        return self.agent().run("Help.")

    async def wait(self):
        return await asyncio.to_thread(self.agent().run, "Help.")

    async def stream(self):
        """Each step is read in another thread, as a web server reads a plain generator."""
        steps = self.agent(stream_outputs=True).run("Help.", stream=True)
        while (step := await asyncio.to_thread(next, steps, None)) is not None:
            last = step
        return last.output


def smol_tool(function):
    """What `smolagents.tool` makes, without its need for a description of each argument."""
    from smolagents import Tool

    def waiting(*args, **kwargs):
        return wait_for(function(*args, **kwargs))

    class FunctionTool(Tool):
        name = function.__name__
        description = function.__doc__
        inputs = {
            name: {"type": "any", "description": name, "nullable": one.default is not one.empty}
            for name, one in inspect.signature(function).parameters.items()
        }
        output_type = "any"
        skip_forward_signature_validation = True
        forward = staticmethod(wraps(function)(waiting) if inspect.iscoroutinefunction(function) else function)

    return FunctionTool()


class LlamaIndex(Driver):
    """It has no sync form, so sync code starts a loop."""

    converts_arguments = False

    def llm(self):
        from llama_index.llms.openai import OpenAI

        return OpenAI("gpt-4o", max_retries=0)

    def agent(self, name="clerk", streaming=False, **options):
        from llama_index.core.agent.workflow import FunctionAgent

        return FunctionAgent(name=name, llm=self.llm(), tools=list(self.tools), streaming=streaming, **options)

    def sync(self):
        return asyncio.run(self.wait())

    async def wait(self):
        return str(await self.agent().run(user_msg="Help.", max_iterations=50))

    async def stream(self):
        handler = self.agent(streaming=True).run(user_msg="Help.", max_iterations=50)
        async for _ in handler.stream_events():
            pass
        return str(await handler)


class AdkPlugin(OwnRun, Adk):
    patches_off = ("google-adk",)

    def plugins(self):
        from reknit.integrations.google_adk.plugin import AdkGuardPlugin

        return [AdkGuardPlugin(self.guard)]


class StrandsPlugin(OwnRun, Strands):
    patches_off = ("strands",)

    def agent(self, **options):
        from reknit.integrations.strands.plugin import StrandsGuardPlugin

        return super().agent(plugins=[StrandsGuardPlugin(self.guard)], **options)


DRIVERS = {"crewai": CrewAi, "google-adk": Adk, "strands": Strands, "smolagents": Smolagents, "llama-index": LlamaIndex}
ADAPTERS = {"adk-plugin": AdkPlugin, "strands-plugin": StrandsPlugin}
