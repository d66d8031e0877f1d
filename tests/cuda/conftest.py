"""What only torch's CUDA backend can show. `make test-cuda` runs these tests on drycuda, with computed operators."""

import tests.drycuda.compute  # noqa: F401 - importing installs it
