"""The concurrency tests again, with DeepSeek-V4 and Flash-Next on two devices in each mode."""

import shlex

import pytest
from test_concurrency import *  # noqa: F403

MODELS = ["tiny-deepseek4", "tiny-qwen4exp"]


@pytest.fixture(params=["layer", "expert"])
def command(request, tessera, device_pair):
    if request.config.option.server:
        pytest.skip("needs tessera's own flags")
    flags = "-m {model} --port {port} -c {ctx} -np {slots} -ts 1,1"
    return f"{shlex.quote(str(tessera))} serve {flags} --device {device_pair} -sm {request.param}"
