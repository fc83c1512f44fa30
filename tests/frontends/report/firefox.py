"""A client for Marionette, the automation protocol of Firefox.

Playwright drives only its own build of Firefox, and Mozilla's Python client imports `telnetlib`,
which Python 3.13 lacks.
"""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

TIMEOUT_SECONDS = 60


def wait_until(predicate, description):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.05)


class FirefoxSession:
    """A connection on which each message is its length in bytes, a colon, and JSON."""

    def __init__(self, stream):
        self._stream = stream
        self._read_message()  # The greeting.
        self._send_command("NewSession")

    def open_file(self, path):
        self._send_command("Navigate", url=path.as_uri())

    def evaluate(self, expression):
        return self._send_command("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def click(self, selector):
        self._send_command("ElementClick", id=self._find_element(selector))

    def type_text(self, selector, text):
        self._send_command("ElementSendKeys", id=self._find_element(selector), text=text)

    def _find_element(self, selector):
        reference = self._send_command("FindElement", using="css selector", value=selector)["value"]
        (element_id,) = reference.values()
        return element_id

    def _send_command(self, name, **parameters):
        payload = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(payload), payload))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result

    def _read_message(self):
        digits = b""
        while (byte := self._stream.read(1)) != b":":
            assert byte, "Firefox closed the connection"
            digits += byte
        return json.loads(self._stream.read(int(digits)))


@contextmanager
def launch_firefox(executable, directory):
    """Yield a session of a headless Firefox that keeps its profile and downloads in `directory`."""
    profile = directory / "profile"
    profile.mkdir()
    preferences = {
        "marionette.port": 0,  # Firefox chooses a free port, and writes it to `port_path`.
        "browser.download.folderList": 2,
        "browser.download.dir": str(directory),
        "browser.download.alwaysOpenPanel": False,
    }
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    port_path = profile / "MarionetteActivePort"
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: port_path.exists() and port_path.read_text(), "Firefox to start")
            address = "127.0.0.1", int(port_path.read_text())
            with (
                socket.create_connection(address, TIMEOUT_SECONDS) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield FirefoxSession(stream)
        finally:
            process.terminate()
