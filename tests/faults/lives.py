"""Runs `reknit` again for each line that it reads, and prints the process id. Forking spares each life the imports."""

import os
import sys

import reknit.server.runtime.run
from reknit.cli import main

if __name__ == "__main__":
    assert reknit.server.runtime.run
    for _ in sys.stdin:
        if (pid := os.fork()) == 0:
            os.dup2(2, 1)
            main()
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
