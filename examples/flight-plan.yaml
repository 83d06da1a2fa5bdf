# Read it with reknit.Plan.load("flight-plan.yaml")
goal: Book flights to Lisbon and back, for at most $400 in all
totals:
  fares: 400
steps:
  - tool: book_flight
    times: 2
    require: args.to in ['LIS', 'JFK']
    adds:
      fares: args.price
  - tool: send_itinerary
    after: book_flight
ask: true
