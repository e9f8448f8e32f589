import json
import os
import subprocess

import pytest


@pytest.mark.long
def test_every_hooks_target_is_found_and_a_forbidding_allow_list_is_a_problem():
    env = {**os.environ, "SGLANG_PLUGINS": "lab"}
    done = subprocess.run(["infersan", "doctor", "--json"], capture_output=True, env=env)
    found = json.loads(done.stdout)
    assert (found["engine"]["name"], found["engine"]["supported"]) == ("sglang", True)
    assert {hook["found"] for hook in found["hooks"]["targets"]} == {True}
    assert [(fix["fix"], fix["present"]) for fix in found["defects"]["fixes"]] == [
        ("layer-gate", True),
        ("salt-tag", True),
    ]
    assert (done.returncode, found["plugin"]["loads"]) == (1, False)
