from tests.runtime.conftest import *  # noqa: F403  (the stand-in for ROCm)
