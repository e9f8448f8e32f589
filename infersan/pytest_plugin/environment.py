"""The variables under which the tests' engines start."""

import os

import pytest

from infersan import plugin, settings
from infersan.settings import Mode


class Environment:
    """Marks the runs that this process and its children start, which tells them from older runs
    and from those of other pytest processes in the same folder."""

    def __init__(self, config: pytest.Config) -> None:
        self.tag = f"-pytest-{os.urandom(3).hex()}"
        self._variables = pytest.MonkeyPatch()
        config.add_cleanup(self._variables.undo)
        self._variables.setenv(plugin.RUN_TAG, self.tag)
        self._variables.setenv("INFERSAN_RUN", "")  # or they would join a run that is not theirs
        self.settle()

    def settle(self) -> None:
        """Turns infersan on, in a mode that ends no process. Call it again after code that may
        have set the variables, such as a conftest.py."""
        try:
            if settings.read().mode in (Mode.OFF, Mode.STRICT):
                self._variables.setenv("INFERSAN", Mode.REPORT.value)
            self.directory = settings.read().directory
        except settings.SettingsError as error:
            raise pytest.UsageError(str(error)) from None
        self._variables.setenv("INFERSAN_DIR", str(self.directory))  # a test may move, or set HOME
