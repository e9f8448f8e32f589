import os

import pytest

from lab.engines.versions import Runner, runners

# Each pass imports torch anew. The tests of `model.reference` turn it on.
os.environ.setdefault("INFERSAN_REFERENCE", "off")


@pytest.fixture(params=runners(), ids=lambda runner: runner.name)
def runner(request: pytest.FixtureRequest) -> Runner:
    """Each model runner of the installed vLLM. Pass its `env` to `isolated` or `serve`."""
    return request.param


def pytest_itemcollected(item: pytest.Item) -> None:
    """Marks the tests of the V1 runner, of known defects, and of some releases only."""
    chosen = getattr(item, "callspec", None) and item.callspec.params.get("runner")
    if (
        getattr(chosen, "name", "") == "v1"
        or item.get_closest_marker("skipif")
        or any(word in item.path.name for word in ("fix", "defect", "doctor", "values"))
    ):
        item.add_marker("by_release")
