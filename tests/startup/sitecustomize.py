"""Python imports this first in each process that `tests.helpers.start` starts, and in their children."""

import atexit

from tests import deprecations, gloo_threads

atexit.register(gloo_threads.wait_until_idle)  # the first to be registered is the last to run
deprecations.print_from_now_on()
