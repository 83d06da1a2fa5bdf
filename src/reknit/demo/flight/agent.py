"""A travel agent, written as a user would write it. Its process books one flight, and reports back."""

import json
import sys
import threading
from typing import Any

import httpx2
import openai

import reknit

PLAN = reknit.Plan(
    goal="Book a flight under $400",
    steps=[reknit.Step("hold_seat", times=1), reknit.Step("book_flight", times=1, require="args.price <= 400")],
    ordered=True,
    ask=True,
)


def main(url: str) -> None:
    """Book one flight with the airline and the model at this address."""
    reknit.init(service="travel")
    airline = httpx2.Client(base_url=url, trust_env=False, timeout=60)
    client = openai.OpenAI(
        base_url=f"{url}/v1", api_key="simulated", http_client=openai.DefaultHttpxClient(trust_env=False)
    )

    def post(path: str, **body: Any) -> Any:
        return airline.post(path, json=body).raise_for_status().json()

    @reknit.tool(read_only=True)
    def search_flights() -> Any:
        return post("/search")

    @reknit.tool(compensate=lambda result: post("/release", hold=result["hold"]))
    def hold_seat(flight: str) -> Any:
        return post("/hold", flight=flight)

    @reknit.tool
    def book_flight(flight: str, price: int) -> Any:
        return post("/book", flight=flight, price=price)

    @reknit.run("book a flight", plan=PLAN, key=lambda trip: trip)
    def book(trip: str) -> Any:
        flights = reknit.restore()
        if flights is None:
            flights = search_flights()
            reknit.checkpoint("flights found", flights)
        request = f"{PLAN.goal}. Answer with one of these, as JSON:\n{json.dumps(flights)}"
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": request}])
        chosen = json.loads(reply.choices[0].message.content or "")
        hold_seat(chosen["flight"])
        return book_flight(chosen["flight"], chosen["price"])

    book("lisbon-1")
    reknit.shutdown()
    post("/done")
    threading.Event().wait()  # the demo takes an exit for a crash


if __name__ == "__main__":
    main(sys.argv[1])
