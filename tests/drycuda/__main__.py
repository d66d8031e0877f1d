"""`python -m tests.drycuda ARGS...` is `python ARGS...` on drycuda."""

import os
import sys

from tests import drycuda

if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | drycuda.environment())
