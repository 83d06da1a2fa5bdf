"""A simulated service, on a simulated clock, for driving the production supervisor."""
