"""An error of infersan's own while SGLang obeys `infersan control`."""

from infersan.cli import main
from infersan.trace.reader import read
from lab.models import prompt
from lab.sglang.server import serve
from lab.waiting import eventually


def test_an_error_in_passing_on_a_mode_does_not_reach_the_scheduler(tmp_path):
    env = {"INFERSAN": "1", "LAB_FAULT": "lab.faults.mishaps:broken_spread"}
    with serve(tmp_path, env=env) as server:
        assert main(["control", "mode", "contain", str(server.trace)]) == 0
        tokens = prompt(1, 40)
        assert server.generate("later", tokens, 4).tokens == server.right(tokens, 4)
        [error] = eventually(lambda: read(server.trace)[0].errors)
        assert error.where == "the passing on of a new mode"
        assert eventually(lambda: server.report()["checks"]["kv.written"])
