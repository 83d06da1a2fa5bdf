"""An agent that tries to book a flight over its plan's price, and prints what came of it."""

import reknit

reknit.init(service="travel")


@reknit.tool(read_only=True)
def search_flights(to):
    return [450, 1200]


@reknit.tool
def book_flight(to, price):
    print(f"booked at {price}", flush=True)


steps = [reknit.Step("search_flights"), reknit.Step("book_flight", require="args.price <= 400")]
plan = reknit.Plan(goal="Book a flight under $400", steps=steps, ask=True, thresholds={"roll_back": 1, "stop": 1})
with reknit.run("book a trip", plan=plan):
    book_flight(to="Lisbon", price=search_flights("Lisbon")[0])
