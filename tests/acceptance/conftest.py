"""Command-line options, markers and fixtures."""

import itertools
import os
import shlex
import signal

import pytest

from tests.models.model_io import convert_to_gguf

pytest.register_assert_rewrite("harness")

from harness import Server  # noqa: E402
from modelfile import MARKUP, ModelFile  # noqa: E402

MARKERS = {
    "service": "health, model list, metrics, tokenizer and HTTP transport",
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "errors": "bad and unusual input",
    "concurrency": "scheduling, the shared KV pool, cancellation and shutdown",
    "tools": "tool calls and structured output",
    "real_model": "needs a trained instruct model",
}


def pytest_addoption(parser):
    add = parser.getgroup("acceptance").addoption
    add("--server", help="server command, with {model} {port} {ctx} {slots} (default: tessera)")
    add("--model", help="path of a GGUF model (default: tiny ones, then SmolLM2)")
    add("--real-model", action="store_true", help="the model is a trained instruct model")
    add("--patience", type=float, default=300, help="seconds after which a wait counts as a hang")
    add("--tie-margin", type=float, default=0.1, help="logit gap within which greedy may differ")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_generate_tests(metafunc):
    if "model" not in metafunc.fixturenames:
        return
    given = metafunc.config.option.model
    usual = getattr(
        metafunc.module, "MODELS", ["tiny-llama", "tiny-gemma4", "tiny-qwen4exp", "smollm2"]
    )
    names = ["given"] if given else usual
    metafunc.parametrize("model", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def smollm2_q8_0(smollm2_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("acceptance") / "SmolLM2-135M-Instruct-Q8_0.gguf"
    yield convert_to_gguf(smollm2_folder, path, "Q8_0")
    path.unlink()


@pytest.fixture(scope="session")
def model(request, synth_model):
    if request.param == "given":
        return ModelFile(request.config.option.model)
    if request.param == "smollm2":
        return ModelFile(request.getfixturevalue("smollm2_q8_0"))
    return ModelFile(synth_model(request.param))


@pytest.fixture(scope="session")
def command(request):
    """What starts the server: by default tessera, on this machine's best device."""
    if request.config.option.server:
        return request.config.option.server
    program, best = request.getfixturevalue("tessera"), request.getfixturevalue("targets")[0]
    flags = "-m {model} --port {port} -c {ctx} -np {slots}"
    return f"{shlex.quote(str(program))} serve {flags} --device {best.device}"


@pytest.fixture(scope="session")
def running_servers():
    servers = {}
    yield servers
    for server in servers.values():
        server.close()


@pytest.fixture
def launch(pytestconfig, command, model, running_servers, tmp_path):
    """Returns a server with the given settings, reusing the last test's if they match."""
    live, used, serial = running_servers, {}, itertools.count()

    def get(ctx, slots, api_key=None, model=model, flags=""):
        key = (command + flags, ctx, slots, api_key, model.path)
        if key not in live:
            for other in set(live) - set(used):  # one model in memory at a time
                live.pop(other).close()
            log = tmp_path / f"server-{next(serial)}.log"
            live[key] = Server(
                pytestconfig.option, command + flags, model, ctx, slots, log, api_key
            )
        used[key] = live[key]
        return used[key]

    get.used = used
    yield get
    for key, server in used.items():
        if server.process.child.poll() is not None:
            live.pop(key).close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails a test that leaves its server unable to generate; no server outlives a failure."""
    launcher = item.funcargs.get("launch")
    servers = launcher.used.values() if launcher else ()
    try:
        result = yield
        for server in servers:
            if server.process.child.returncode != 0:  # 0: the test saw it shut down cleanly
                server.complete("Alive?", max_tokens=1, logit_bias={str(server.model.eos): 100})
        return result
    except (Exception, pytest.fail.Exception):
        for server in servers:
            server.process.kill()
            status = server.process.child.returncode
            ending = "" if status == -signal.SIGKILL else f"\nThe server exited with {status}."
            item.add_report_section("call", "server log", server.process.log_tail() + ending)
        raise


@pytest.fixture
def server(launch):
    return launch(ctx=4096, slots=4)


@pytest.fixture
def small_pool(launch):
    """Four slots that share too few tokens for four large requests."""
    return launch(ctx=1024, slots=4)


@pytest.fixture
def two_slots(launch, model):
    """Two slots with room for two long requests at once."""
    server = launch(ctx=2 * min(model.trained_ctx, 4096), slots=2)
    server.long = server.ctx // 2 - 64
    return server


@pytest.fixture
def real(pytestconfig, model, launch):
    label = f"{model.name} {model.path}".lower()
    if not (pytestconfig.option.real_model or ("smollm2" in label and "instruct" in label)):
        pytest.skip("needs SmolLM2-135M-Instruct, or --real-model")
    return launch(ctx=4096, slots=4)


@pytest.fixture(scope="session")
def markup_model(model, tmp_path_factory):
    """The model itself if it has Qwen3's tool and reasoning markup, or else a copy that does."""
    if all(tag in model.template and tag in model.vocab for tag in MARKUP):
        return model
    if os.path.getsize(model.path) > 1 << 30:
        pytest.skip("the model lacks <tool_call> or <think> markup and is too large to copy")
    return model.with_markup(tmp_path_factory.mktemp("model") / "markup.gguf")


@pytest.fixture
def agent(launch, markup_model):
    """A server whose model can call tools and reason."""
    return launch(ctx=4096, slots=4, model=markup_model)
