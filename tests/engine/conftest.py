import pytest

from lab.engines.versions import Runner, runners


@pytest.fixture(params=runners(), ids=lambda runner: runner.name)
def runner(request: pytest.FixtureRequest) -> Runner:
    """Each model runner of the installed vLLM. Pass its `env` to `isolated` or `serve`."""
    return request.param
