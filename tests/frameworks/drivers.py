"""One agent named `clerk`, in each framework and each way of calling it, as its users would write it.

Each framework is imported where it is used, since a test's own process takes seconds for every one that it loads.
"""

import asyncio

import openai

import reknit

WAYS = ("sync", "async", "stream")
QUESTION = {"messages": [{"role": "user", "content": "Help."}]}


def chat(model="gpt-4o"):
    from langchain_openai import ChatOpenAI

    # A client of its own: the shared one keeps connections of event loops that earlier tests have closed.
    return ChatOpenAI(model=model, max_retries=0, http_async_client=openai.DefaultAsyncHttpxClient())


class Driver:
    patches_off = ()
    has_mcp = True
    converts_arguments = True  # to the types that the tool declares

    def __init__(self, *tools, guard=None):
        self.tools = tools
        self.guard = guard  # for an explicit adapter

    def run(self, way="sync"):
        """The agent's answer."""
        return self.sync() if way == "sync" else asyncio.run(self.stream() if way == "stream" else self.wait())


class LangChain(Driver):
    def agent(self, tools=None, **options):
        from langchain.agents import create_agent

        return create_agent(chat(), tools or self.tools, name="clerk", **options)

    def sync(self):
        return self.agent().invoke(QUESTION)["messages"][-1].text

    async def wait(self):
        return (await self.agent().ainvoke(QUESTION))["messages"][-1].text

    async def stream(self):
        return [chunk async for chunk, _ in self.agent().astream(QUESTION, stream_mode="messages") if chunk.text][
            -1
        ].text

    async def with_mcp(self, url):
        from langchain.mcp import MCPAdapter

        async with MCPAdapter(url) as adapter:
            return (await self.agent(await adapter.list_tools()).ainvoke(QUESTION))["messages"][-1].text


class AgentsSdk(Driver):
    def agent(self, **options):
        import agents

        model = agents.OpenAIResponsesModel("gpt-4o", openai.AsyncOpenAI(max_retries=0))
        return agents.Agent("clerk", model=model, tools=[agents.function_tool(one) for one in self.tools], **options)

    def sync(self):
        from agents import Runner

        return Runner.run_sync(self.agent(), "Help.", max_turns=50).final_output

    async def wait(self):
        from agents import Runner

        return (await Runner.run(self.agent(), "Help.", max_turns=50)).final_output

    async def stream(self):
        from agents import Runner

        result = Runner.run_streamed(self.agent(), "Help.", max_turns=50)
        async for _ in result.stream_events():
            pass
        return result.final_output

    async def with_mcp(self, url):
        from agents import Runner
        from agents.mcp import MCPServerStreamableHttp

        async with MCPServerStreamableHttp({"url": url}, client_session_timeout_seconds=60) as server:
            return (await Runner.run(self.agent(mcp_servers=[server]), "Help.", max_turns=50)).final_output


class PydanticAi(Driver):
    def agent(self, **options):
        from pydantic_ai import Agent

        return Agent("openai-chat:gpt-4o", name="clerk", tools=self.tools, **options)

    def sync(self):
        return self.agent().run_sync("Help.").output

    async def wait(self):
        return (await self.agent().run("Help.")).output

    async def stream(self):
        async with self.agent().run_stream("Help.") as result:
            return await result.get_output()

    async def with_mcp(self, url):
        from pydantic_ai.mcp import MCPToolset

        return (await self.agent(toolsets=[MCPToolset(url)]).run("Help.")).output


class OwnRun:
    """For an adapter whose framework has no hook around an invocation: its user opens the run."""

    def opened(self):
        return (self.guard or reknit).run("clerk")

    def sync(self):
        with self.opened():
            return super().sync()

    async def wait(self):
        async with self.opened():
            return await super().wait()

    async def stream(self):
        async with self.opened():
            return await super().stream()

    async def with_mcp(self, url):
        async with self.opened():
            return await super().with_mcp(url)


class LangChainMiddleware(OwnRun, LangChain):
    patches_off = ("langchain", "langgraph")

    def agent(self, tools=None):
        from reknit.integrations.langchain.middleware import GuardMiddleware

        return super().agent(tools, middleware=[GuardMiddleware(self.guard)])


class AgentsSdkGuardedTools(OwnRun, AgentsSdk):
    patches_off = ("openai-agents",)
    has_mcp = False

    def agent(self):
        from reknit.integrations.openai_agents.tools import guard_tool

        return AgentsSdk(*(guard_tool(one, self.guard) for one in self.tools)).agent()


class PydanticAiCapability(PydanticAi):
    patches_off = ("pydantic-ai",)

    def agent(self, **options):
        from reknit.integrations.pydantic_ai.capability import GuardCapability

        return super().agent(capabilities=[GuardCapability(self.guard)], **options)


DRIVERS = {"langchain": LangChain, "agents-sdk": AgentsSdk, "pydantic-ai": PydanticAi}
ADAPTERS = {"middleware": LangChainMiddleware, "guard-tool": AgentsSdkGuardedTools, "capability": PydanticAiCapability}
