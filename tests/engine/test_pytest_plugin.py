"""The pytest plugin, with a real engine and a real fault."""

import pytest

from tests.unit.pytest_project import fail_only_the_faulty_test


@pytest.mark.long
def test_under_strict_only_the_test_with_the_fault_fails(tmp_path):
    fixture = """
        from lab import models
        from lab.engines import driver
        from lab.faults import worker
        from lab.scenarios.defects import prompt

        @pytest.fixture(scope="module")
        def ask():
            def ask(name, seed):
                answers = driver.run(llm, [driver.Job(name, prompt(seed, 100), 12)])
                assert len(answers[name].tokens) == 12

            worker.stale_position()
            llm = driver.start(models.tiny("llama"))
            return ask
    """
    fail_only_the_faulty_test(tmp_path, fixture, "step.inputs")
