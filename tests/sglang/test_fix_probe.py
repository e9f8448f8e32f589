"""SGLang's `layer-gate` is undone if it is installed and does not work."""

from unittest import mock

import pytest

from infersan.fixes import installation
from infersan.fixes.sglang import layer_gate
from lab.isolate import isolated


@pytest.mark.parametrize("broken", ["fetched", "_through", "open", None])
def test_only_a_gate_that_waits_is_applied(broken):
    def install():
        if broken:
            setattr(layer_gate._Gate, broken, mock.Mock(return_value=None))
        states = []
        installation.install(["layer-gate"], states.append, engine="sglang")
        return states

    (state,) = isolated(install)
    assert state.applied == (not broken)
    assert not broken or "the fix did not work" in state.reason
