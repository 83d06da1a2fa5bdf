"""Failure modes as data, and the statistics that watch them. No I/O."""
