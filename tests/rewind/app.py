"""An application as a user would write it, which the tests name on the command line and in the configuration."""

import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import openai
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

import reknit
from tests.rewind.graphs import chain

print("An application may print as it is imported.")


@reknit.tool
def publish(title):
    with open(os.environ["OUTBOX"], "a") as outbox:
        print(title, file=outbox)
    return "published"


def write(state):
    if reknit.knob("hang", False):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open(os.environ["OUTBOX"], "w") as outbox:
            print(child.pid, file=outbox)
        time.sleep(600)
    if reknit.knob("crash", False):
        os._exit(7)
    with openai.OpenAI(base_url=os.environ["PROVIDER"], api_key="none") as client:
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "Hi"}])
    return {"text": reply.choices[0].message.content}


def post(state):
    return {"log": [publish("news")] if state["value"] else ["\x1b[2J[red]"]}


builder = chain({"plan": lambda state: {"log": ["planned"]}, "write": write, "post": post})


@asynccontextmanager
async def opened():
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        yield builder.compile(saver)


def gate(state):
    return state["text"] == "gpt-4o", f"written by {state['text']}"
