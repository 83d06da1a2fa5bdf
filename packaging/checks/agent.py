"""An agent that uses a budget, a plan from a file, a cure and the export, with no model client."""

import sys
from pathlib import Path

import reknit
import reknit.testing

reknit.init(service="installed")


@reknit.tool(fallback=lambda price: "held")
def book(price):
    return "booked"


def refusal(**limits):
    try:
        with reknit.run("book", **limits):
            book(300)
            book(900)
    except reknit.ReknitError as error:
        return type(error).__name__
    return None


Path("plan.yaml").write_text("goal: Book\nsteps:\n  - {tool: book, times: 2, require: args.price <= 400}\n")
print(refusal(budget=reknit.Budget(steps=1)), refusal(plan=reknit.Plan.load("plan.yaml"), key=sys.argv[1]), refusal())
reknit.flush()
with reknit.testing.cure("break_circuit", tool="book"):
    print(book(300))
