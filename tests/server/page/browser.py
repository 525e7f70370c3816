"""Headless Chromium, through chromedriver. It can reach nothing but loopback."""

import base64
import contextlib
import json
import shutil
import subprocess

from bench.serving import HOST, free_port, request, stop
from tests.server.conftest import eventually

FLAGS = [
    "--headless",
    "--no-sandbox",  # Tests often run as root, in a container.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
    "--window-size=1280,760",
]
INSTALLED = bool(shutil.which("chromium") and shutil.which("chromedriver"))


class Browser:
    def __init__(self, port, flags):
        self._port, self._session = port, ""
        options = {"binary": shutil.which("chromium"), "args": [*FLAGS, *flags]}
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}}
        self._session = "/" + self.call("", {"capabilities": {"alwaysMatch": wanted}})["sessionId"]

    def call(self, path, body=None):
        status, data = request(self._port, f"/session{self._session}{path}", body, 300)
        assert status == 200, data
        return json.loads(data)["value"]

    def open(self, url):
        self.call("/url", {"url": url})

    def run(self, script):
        return self.call("/execute/sync", {"script": script, "args": []})

    def texts(self, selector):
        return self.run(
            f"return [...document.querySelectorAll({selector!r})].map(e => e.textContent)"
        )

    def _element(self, selector):
        (name,) = self.call("/element", {"using": "css selector", "value": selector}).values()
        return f"/element/{name}"

    def type(self, selector, text):
        self.call(self._element(selector) + "/value", {"text": text.replace("\n", "\ue007")})

    def click(self, selector):
        self.call(self._element(selector) + "/click", {})

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 800}
        self.call(
            "/goog/cdp/execute", {"cmd": "Emulation.setDeviceMetricsOverride", "params": metrics}
        )

    def complaints(self):
        """What the console has shown since the last call."""
        return [entry["message"] for entry in self.call("/se/log", {"type": "browser"})]

    def screenshot(self):
        return base64.b64decode(self.call("/screenshot"))


@contextlib.contextmanager
def chromium(*flags):
    port = free_port()
    driver = subprocess.Popen(
        ["chromedriver", f"--port={port}", "--silent"], start_new_session=True
    )

    def listens():
        with contextlib.suppress(ConnectionError):
            return request(port, "/status", None, 300)

    try:
        eventually(listens)
        yield Browser(port, flags)
    finally:
        stop(driver)
