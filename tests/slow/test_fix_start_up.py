"""Applying every fix imports none of the code that can initialise CUDA."""

import subprocess
import sys

INDEXER = "vllm.model_executor.layers.sparse_attn_indexer"
START_UP = f"""
import sys
from infersan.catalog import FIXES
from infersan.fixes import installation

states = []
installation.install(list(FIXES), states.append)
awaited = {{module for fix in FIXES.values() for module in fix.after_import}}
assert not awaited & sys.modules.keys(), awaited & sys.modules.keys()
assert [state.name for state in states] == list(FIXES)
assert states[list(FIXES).index("sparse-indices")].is_deferred

import torch
with torch.device("meta"):  # as vLLM imports a model, with another default device
    import {INDEXER}
(state,) = states[len(FIXES) :]
assert (state.name, state.applied) == ("sparse-indices", True), state
"""


def test_start_up_imports_no_worker_code_and_its_fix_is_probed_when_the_engine_does():
    # This process has imported some of that code for other tests.
    done = subprocess.run([sys.executable, "-c", START_UP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
