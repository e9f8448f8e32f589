import os
import subprocess
import sys

import pytest

PROBE = """
import sys, threading
before = list(sys.meta_path)
from infersan.plugin import register
register()
heavy = [name for name in ("torch", "numpy", "wrapt", "msgspec") if name in sys.modules]
print(heavy, sys.meta_path == before, threading.active_count())
"""


def register(**variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("INFERSAN")}
    command = [sys.executable, "-c", PROBE]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("flag", [{}, {"INFERSAN": "0"}, {"INFERSAN": " Off "}])
def test_off_imports_nothing_heavy_and_hooks_nothing(flag):
    assert register(**flag).stdout == "[] True 1\n"


def test_on_waits_for_an_engine_before_it_starts_a_thread_or_a_file(tmp_path):
    done = register(INFERSAN="1", INFERSAN_DIR=str(tmp_path))
    assert done.stdout == "['numpy', 'wrapt', 'msgspec'] False 1\n"
    assert list(tmp_path.iterdir()) == []


def test_a_misspelt_variable_gets_a_warning_with_the_nearest_name(tmp_path):
    done = register(INFERSAN="1", INFERSAN_DIR=str(tmp_path), INFERSAN_FIX="auto")
    assert "INFERSAN_FIXES" in done.stderr
