"""A long fuzz of the reading commands. `FUZZ_EXAMPLES` says how long."""

import os
import resource

from hypothesis import HealthCheck, Phase, given, settings

from tests.unit import damage


def test_no_damage_stops_a_command_or_swells_it():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    @settings(
        max_examples=int(os.environ.get("FUZZ_EXAMPLES", "500")),
        deadline=None,
        database=None,
        print_blob=True,
        phases=[Phase.generate],
        suppress_health_check=[*HealthCheck],
    )
    @given(damage.damaged())
    def fuzz(files):
        before = peak()
        damage.read_with_everything(files)
        assert peak() - before < 300 << 20

    fuzz()
