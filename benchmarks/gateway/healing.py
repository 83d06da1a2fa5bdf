"""Seconds from a fault to its cure and to its verdict, for one agent with the guard in it and behind the gateway."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import msgspec
import openai

import reknit
from reknit.demo.harness.chat import ChatRequest
from reknit.demo.harness.processes import Sandbox, wait_until
from reknit.demo.harness.serving import JsonServer
from reknit.demo.proxied import agent, scenario

RUNS_A_SECOND = 5
WAYS = ("guard", "gateway")


class _Models(scenario.SimulatedModels):
    def __init__(self):
        super().__init__()
        self.first_cured = {}  # by service

    def answer(self, request):
        if msgspec.json.decode(request.body, type=ChatRequest).model == scenario.BACKUP:
            self.first_cured.setdefault(request.headers["X-Service"], time.monotonic())
        return super().answer(request)


def run_agent(way, service):
    answer = agent.answer
    if way == "guard":
        reknit.init(service=service)

        def answer(client, order):
            with reknit.run("conversation", session=order):
                agent.answer(client, order)

    with openai.OpenAI(max_retries=0, default_headers={"X-Service": service}) as client, ThreadPoolExecutor(8) as pool:
        for order in range(10**6):
            pool.submit(answer, client, order)
            time.sleep(1 / RUNS_A_SECOND)


def measure(trials):
    """By way, the median seconds to the first cured call and to `healed`. All agents meet the same fault at once."""
    models = _Models()
    services = {f"{way}-{trial}": way for trial in range(trials) for way in WAYS}
    with closing(JsonServer(models.answer)) as provider, Sandbox(scenario.configuration(f"{provider.url}/v1")) as box:
        box.start_supervisor()
        proxied = scenario.start_gateway(box, models.key)
        for service, way in services.items():
            variables = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": models.key}
            if way == "gateway":
                variables = {
                    **proxied,
                    "OPENAI_BASE_URL": proxied["OPENAI_BASE_URL"].replace(scenario.SERVICE, service),
                }
            search = {"PYTHONPATH": ":".join(filter(None, sys.path))}
            box.start_agent(service, ["benchmarks.gateway.healing", way, service], variables | search)
        for service in services:
            wait_until(box, lambda one=service: len(box.api.runs(limit=40, service=one)) == 40)
        began = time.monotonic()
        models.failing.add(agent.MODEL)
        healed = {}

        def all_healed():
            for incident in box.api.incidents():
                if incident.failure == "model_errors" and incident.verdict == "healed":
                    healed.setdefault(incident.service, time.monotonic())
            return len(healed) == len(services)

        wait_until(box, all_healed)
    return {
        way: [
            median(at[one] - began for one in services if services[one] == way) for at in (models.first_cured, healed)
        ]
        for way in WAYS
    }


if __name__ == "__main__":
    run_agent(*sys.argv[1:])
