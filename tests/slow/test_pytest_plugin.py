"""The pytest plugin with `vllm serve`, pytest-xdist, checkers that fail, and a lasting fault."""

from lab.engines import environments
from tests.unit.pytest_project import fail_only_the_faulty_test, run


def test_a_violation_in_vllm_serve_fails_only_its_test(tmp_path):
    fixture = """
        from lab import models
        from lab.engines.disaggregated import Side
        from lab.engines.server import serve
        from lab.scenarios.defects import prompt

        @pytest.fixture(scope="module")
        def ask(tmp_path_factory):
            def ask(name, seed):
                assert len(client.complete(name, prompt(seed, 100), 12).tokens) == 12

            fault = {"LAB_FAULT": "lab.faults.worker:stale_position"}
            with serve(models.tiny("llama"), env=fault) as server:
                client = Side(server, tmp_path_factory.getbasetemp())
                yield ask
    """
    fail_only_the_faulty_test(tmp_path, fixture, "step.inputs")


def test_workers_do_not_blame_each_other_and_their_checks_are_summed(tmp_path):
    tests = """
        import pathlib
        from tests.unit.server import until

        @pytest.mark.xdist_group("one")
        def test_guilty():
            until(pathlib.Path("began").exists, 60)
            engine = Engine()
            engine.corrupt()
            engine.recorder.sync()
            pathlib.Path("corrupted").touch()

        @pytest.mark.xdist_group("other")
        def test_innocent():
            Engine().serve()
            pathlib.Path("began").touch()
            until(pathlib.Path("corrupted").exists, 60)
    """
    conftest = """
        def pytest_sessionfinish():
            if os.environ.get("PYTEST_XDIST_WORKER") == "gw0":
                Engine().announce("output.text", "corruption")
    """
    options = "--infersan", "-n2", "--dist=loadgroup", "-v"
    done = run(tmp_path, tests, *options, conftest=conftest, path=[environments.xdist()])
    verdicts = {"test_guilty": ["failure"], "test_innocent": [], "session": ["failure"]}
    assert (done.code, done.verdicts) == (1, verdicts), done.output
    assert done.text("session").startswith("After the last test:\noutput.text")
    assert "in 2 runs, during 2 of 2 tests" in done.output


def test_a_checker_that_does_not_catch_up_fails_the_test_and_spares_the_next(tmp_path):
    tests = """
        import signal
        from infersan.pytest_plugin import news
        from infersan.trace.reader import read

        @pytest.fixture(scope="module")
        def server():
            with served(INFERSAN_WAIT_SECONDS="60") as call:
                call("wait")
                yield call, read(os.environ["INFERSAN_DIR"])[-1].processes[0].info["checker"]

        def test_guilty(server):
            news.PATIENCE_SECONDS = 0.2
            os.kill(server[1], signal.SIGSTOP)
            server[0]("corrupt")

        @pytest.fixture
        def woken(server):
            news.PATIENCE_SECONDS = 20
            os.kill(server[1], signal.SIGCONT)
            server[0]("wait")

        def test_innocent(woken): pass
    """
    done = run(tmp_path, tests, "--infersan")
    assert "did not catch up in 0.2 s" in done.text("test_guilty"), done.output
    assert done.verdicts["test_innocent"] == [], done.output
    assert "test_guilty, and found after its end:\nkv.ownership" in done.text("session")


def test_a_checker_that_was_replaced_fails_the_test(tmp_path):
    tests = """
        import signal
        from tests.unit.server import checker_of, until

        def test_killed():
            engine = Engine()
            engine.serve()
            os.kill(checker_of(engine.recorder), signal.SIGKILL)
            until(lambda: engine.recorder.channel.restarts)

        def test_next(): Engine().serve()
    """
    done = run(tmp_path, tests, "--infersan")
    assert done.verdicts == {"test_killed": ["failure"], "test_next": []}, done.output
    assert "Not fully checked: checker: it was replaced" in done.text("test_killed")


def test_a_later_test_fails_only_if_it_reads_what_an_earlier_fault_left_in_the_cache(tmp_path):
    tests = """
        from lab import models
        from lab.engines import driver
        from lab.faults import worker
        from lab.scenarios.defects import prompt

        @pytest.fixture(scope="module")
        def llm():
            return driver.start(models.tiny("llama"), long_prefill_token_threshold=32)

        def ask(llm, name, seed):
            return driver.run(llm, [driver.Job(name, prompt(seed, 100), 4)])[name].cached_tokens

        @pytest.mark.infersan_expect
        def test_fault(llm):
            worker.foreign_prompt()
            driver.run(llm, [driver.Job("neighbour", prompt(11, 90), 4),
                             driver.Job("victim", prompt(12, 100), 4)])

        def test_elsewhere(llm): assert ask(llm, "stranger", 3) == 0
        def test_heir(llm): assert ask(llm, "heir", 12) == 96
        def test_last(llm): assert ask(llm, "last", 3) == 96
    """
    done = run(tmp_path, tests, "--infersan", INFERSAN_REFERENCE="off")
    verdicts = {"test_fault": [], "test_elsewhere": [], "test_heir": ["failure"], "test_last": []}
    assert done.verdicts == verdicts, done.output
    assert done.text("test_heir").startswith("An earlier violation harmed 1 more request.")
