"""`python -m reknit.demo.harness.child FOLDER MODULE [ARGUMENT...]` runs a module for only as long as its parent lives.

The parent holds the other end of standard input, which the system closes however the parent ends, `kill -9` included.
"""

import os
import runpy
import shutil
import sys
import threading


def _end_with_parent(folder: str) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    _, scratch, *sys.argv = sys.argv
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
