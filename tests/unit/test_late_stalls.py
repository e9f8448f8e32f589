"""A load may be found stalled just as a step's output passes without a gate."""

import pytest

from infersan.events import Finding, Origin
from infersan.invariants.shadow.transit import Transit
from infersan.settings import Mode
from infersan.trace.reader import read
from tests.unit.test_ledger import Engine


@pytest.mark.parametrize(("has_ended", "action"), [(False, "failed"), (True, "reported")])
def test_its_request_is_failed_at_the_next_gate_unless_it_has_ended(tmp_path, has_ended, action):
    engine = Engine(tmp_path, mode=Mode.CONTAIN, has_loads=True)
    engine.prefill()
    replica, load = engine.replica, Transit(1, "load", "b", Origin("b", None, None), "peer", 0, 8)
    engine.actions.are_possible = False
    stall = Finding("step.progress", ["b"], "no end", "", "", severity="stall")
    replica.response.handle_transfer(stall, load, replica.last)
    assert replica.urgency and not engine.actions.failed
    engine.actions.are_possible, load.over = True, has_ended
    replica.act()
    (violation,) = read(tmp_path)[0].violations
    assert (violation.action, engine.actions.failed) == (action, [] if has_ended else ["b"])
    assert not replica.urgency
