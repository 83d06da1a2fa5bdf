"""Generated worlds: simulated users, models and tools, with the real guard and the real supervisor between them.

`choices.draw` makes a world from a seed, `play.play` plays it, `truth` says what its cure really did, and `table`
compares that with Reknit's verdicts. Nothing here reads the supervisor's statistics.
"""
