"""The rules of graphs on a real server, with a stand-in for the graphs."""

import time

from lab.models import prompt
from lab.sglang import graph_standin
from lab.sglang.server import ADMIN, serve

STAND_IN = f"{graph_standin.__name__}:install,{graph_standin.__name__}:captured"
ENV = {"INFERSAN": "contain", "LAB_FAULT": f"{STAND_IN},lab.sglang.faults.graphs:install"}
TOKENS = prompt(1, 30)


def test_a_graph_of_too_few_rows_and_a_moved_weight_are_named_and_contained(tmp_path):
    def served(name):
        replies = server.together({f"beside-{name[-4:]}": prompt(2, 30), name: TOKENS}, 60)
        may_fail = name in ("victim-moved_weight", "updated")  # a late finding cannot be undone
        assert replies[name].tokens == server.right(TOKENS, 60) or (
            may_fail and replies[name].error
        )
        time.sleep(0.5)
        return server.report()

    with serve(tmp_path, ADMIN, env=ENV) as server:
        healthy = served("healthy")
        served("victim-small_graph")
        served("victim-moved_weight")
        assert server.call("/update_weights_from_disk", {"model_path": server.model})[0] == 200
        report = served("updated")
        later = served("later")
    assert healthy["violations"] == later["errors"] == []
    assert healthy["checks"]["graph.batch"] and healthy["checks"]["graph.addresses"]
    small, moved, *_ = later["violations"]
    assert (small["invariant"], small["actual"]) == ("graph.batch", "2 rows with 2 tokens")
    assert "victim-small_graph" in small["requests"]
    assert moved["invariant"] == "graph.addresses" and "down_proj" in moved["message"]
    assert {"victim-moved_weight", "updated"} & {*moved["requests"]}
    assert later["paths"]["full"] == report["paths"]["full"]  # it runs without graphs now
