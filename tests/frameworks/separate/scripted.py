"""The simulated model, taught that smolagents has results and answers of its own kind."""

import json
import re

from tests.frameworks.scripted import Model


class AnyAgentModel(Model):
    def answer(self, path, headers, body):
        request = json.loads(body)
        if any(tool.get("function", {}).get("name") == "final_answer" for tool in request.get("tools") or ()):
            request["messages"] += [{"role": "tool", "content": told} for told in observations(request)]
            request["answers_by_tool"] = True
        return super().answer(path, headers, json.dumps(request))

    @property
    def decide(self):
        def decide(request, script=self._script):
            decision = script(request)
            if isinstance(decision, str) and request.get("answers_by_tool"):
                return [("final_answer", {"answer": decision})]
            return decision

        return decide

    @decide.setter
    def decide(self, script):
        self._script = script


def observations(request):
    """smolagents gives results as the user's text: a line for each call, or one error for the whole step."""
    users = [message["content"] for message in request["messages"] if message["role"] == "user"]
    said = "\n".join(text if isinstance(text, str) else "\n".join(part["text"] for part in text) for text in users)
    found = re.findall(
        r"^(Observation|Error):\n(.*?)(?=^Observation:|^Error:\n|^Call id|^Your last calls|\Z)", said, re.M | re.S
    )
    return [told for kind, text in found for told in (text.strip().splitlines() if kind == "Observation" else [text])]
