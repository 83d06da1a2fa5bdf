"""The graph that the page on rewinding takes for granted. Only the stronger model's code passes."""

import sqlite3
from typing import TypedDict

import openai
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

import reknit

client = openai.OpenAI()


class State(TypedDict, total=False):
    code: str
    passed: bool


def coder(state):
    prompt = reknit.prompt("coder", {"v1": "Write it", "v2": "Write it well"}, current="v2")
    messages = [{"role": "user", "content": f"{prompt}, from {reknit.knob('max_docs', 15)} documents."}]
    return {"code": client.chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content}


def gate(state):
    return state["passed"]


builder = StateGraph(State).add_node(coder).add_node("tester", lambda state: {"passed": state["code"] == "gpt-4o"})
builder.add_edge(START, "coder").add_edge("coder", "tester").add_edge("tester", END)
graph = builder.compile(SqliteSaver(sqlite3.connect("checkpoints.db", check_same_thread=False)))
