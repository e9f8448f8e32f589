"""The pytest plugin under pytest-xdist, and with checkers that it must give up waiting for."""

from lab.engines import environments
from tests.unit.pytest_project import run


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
