"""Runs a module with a simulated wall clock, which is ahead by the seconds in the file that CLOCK_FILE names."""

import os
import runpy
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    true, file = time.time_ns, Path(os.environ["CLOCK_FILE"])
    time.time_ns = lambda: true() + int(file.read_text()) * 10**9
    time.time = lambda: time.time_ns() / 1e9
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
