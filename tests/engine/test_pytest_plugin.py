"""The pytest plugin, with a real engine and a real fault."""

from tests.unit.pytest_project import run

TESTS = """
    from lab import models
    from lab.engines import driver
    from lab.faults import worker
    from lab.scenarios.defects import prompt

    @pytest.fixture(scope="module")
    def llm():
        return driver.start(models.tiny("llama"))

    def ask(llm, name, seed):
        assert len(driver.run(llm, [driver.Job(name, prompt(seed, 100), 12)])[name].tokens) == 12

    def test_before(llm): ask(llm, "before", 1)

    def test_fault(llm):
        worker.stale_position()
        ask(llm, "victim", 2)

    def test_after(llm): ask(llm, "after", 3)
"""


def test_under_strict_only_the_test_with_the_fault_fails(tmp_path):
    done = run(tmp_path, TESTS, "--infersan", INFERSAN="strict", INFERSAN_REFERENCE="off")
    verdicts = {"test_before": [], "test_fault": ["failure"], "test_after": []}
    assert (done.code, done.verdicts) == (1, verdicts), done.output
    assert done.text("test_fault").startswith("step.inputs: ")
    assert '"victim"' in done.text("test_fault")
    assert "during 3 of 3 tests" in done.output
