"""The pytest plugin, as its users run it. Each run holds many cases, since a start is slow."""

import pytest

from infersan.cli import main
from infersan.trace.reader import read
from tests.unit.pytest_project import run

FREED = "kv.ownership: the pool freed block"
FAILS, ERRS = ["failure"], ["error"]


def test_unasked_it_imports_one_module_and_changes_nothing(tmp_path):
    tests = """
        import sys

        @pytest.mark.infersan_expect("kv.written")
        def test_inert():
            ours = sorted(name for name in sys.modules if name.startswith("infersan"))
            assert ours == ["infersan", "infersan.pytest_plugin"]
            assert [name for name in os.environ if "INFERSAN" in name] == ["INFERSAN_DIR"]
    """
    for options, ini in ((), ""), (["--no-infersan"], "infersan = true"):
        done = run(tmp_path, tests, *options, ini=ini)
        assert (done.code, done.verdicts) == (0, {"test_inert": []}), done.output
        assert "= infersan =" not in done.output


def test_under_strict_a_violation_fails_its_own_test_and_the_run_goes_on(tmp_path):
    tests = """
        @pytest.fixture
        def bad_setup():
            Engine().corrupt()

        @pytest.fixture
        def bad_teardown():
            yield
            Engine().corrupt()

        def test_first_engine(): Engine().corrupt()
        def test_healthy(): Engine().serve()
        def test_setup(bad_setup): pass
        def test_teardown(bad_teardown): pass

        def test_own_failure():
            Engine().corrupt()
            assert "wrong" == "answer"

        @pytest.mark.xfail
        def test_xfail():
            Engine().corrupt()
            raise ValueError

        def test_subtest(subtests):
            with subtests.test():
                Engine().corrupt()

        @pytest.mark.infersan_expect("kv.ownership")
        def test_expected(): Engine().corrupt()

        @pytest.mark.infersan_expect("kv")
        def test_family(): Engine().corrupt()

        @pytest.mark.infersan_expect
        def test_any(bad_setup): pass

        @pytest.mark.infersan_expect
        def test_none_came(): Engine().serve()

        @pytest.mark.infersan_expect("step.inputs")
        def test_another_came(): Engine().corrupt()

        @pytest.mark.infersan_expect("kv.writen")
        def test_misspelt(): pass

        def test_hazard(): Engine().announce("transfer.order", "hazard")
        def test_missed(): Engine().recorder.missed(["kv.written"], "its hook was bypassed")
        def test_gap(): Engine().recorder.not_covered(["kv.content"], "it is so by design")
        def test_last(): Engine().serve()
    """
    done = run(tmp_path, tests, "--infersan", INFERSAN="strict")
    failed = "first_engine own_failure xfail subtest none_came another_came missed"
    passed = "healthy expected family any hazard gap last"
    expected = {name: [] for name in passed.split()}
    expected |= dict.fromkeys(failed.split(), FAILS)
    expected |= dict.fromkeys(("setup", "teardown", "misspelt"), ERRS)
    assert done.verdicts == {f"test_{name}": its for name, its in expected.items()}, done.output
    assert done.code == 1
    for name in "first_engine", "setup", "teardown", "own_failure", "xfail", "another_came":
        assert done.text(f"test_{name}").count(FREED) == 1
    assert "assert 'wrong' == 'answer'" in done.text("test_own_failure")
    assert "expects a violation, and infersan found none" in done.text("test_none_came")
    assert "expects a violation of step.inputs" in done.text("test_another_came")
    assert "did you mean kv.written?" in done.text("test_misspelt")
    assert "Not fully checked: kv.written: its hook was bypassed" in done.text("test_missed")
    summary = done.output.partition("= infersan =")[2]
    assert "In test_it.py::test_hazard, a hazard:\ntransfer.order: it is made up" in summary
    assert "Not covered: kv.content: it is so by design" in summary
    assert "Expected: 3 violations" in summary
    assert main(["report", str(tmp_path / "traces")]) == 1


def test_a_shared_server_is_blamed_on_the_right_test_though_its_checker_lags(tmp_path):
    tests = """
        import signal, threading
        from infersan.trace.reader import read

        @pytest.fixture(scope="module")
        def server():
            with served() as call:
                call("serve")
                yield call

        def test_before(server): server("serve")

        def test_lagging(server):
            checker = read(os.environ["INFERSAN_DIR"])[-1].processes[0].info["checker"]
            os.kill(checker, signal.SIGSTOP)
            server("corrupt")
            threading.Timer(0.5, os.kill, [checker, signal.SIGCONT]).start()

        def test_after(server): pass

        def test_own_server():
            with served() as call:
                call("corrupt")
    """
    done = run(tmp_path, tests, ini="infersan = true")
    verdicts = {"test_before": [], "test_lagging": FAILS, "test_after": []}
    assert done.verdicts == verdicts | {"test_own_server": FAILS}, done.output
    assert FREED in done.text("test_lagging") and FREED in done.text("test_own_server")
    assert "in 2 runs, during 3 of 4 tests" in done.output

    tests = """
        def test_healthy():
            engine = Engine()
            engine.serve()
            assert engine.server.link.contains
    """
    old = read(tmp_path / "traces")[0].id
    done = run(tmp_path, tests, "--infersan", INFERSAN="contain", INFERSAN_RUN=old)
    assert (done.code, done.verdicts) == (0, {"test_healthy": []}), done.output
    assert "steps in 1 run, during 1 of 1 test" in done.output


def test_what_no_running_test_caused_fails_the_session(tmp_path):
    conftest = """
        Engine().corrupt()
        os.environ["INFERSAN"] = "strict"

        def pytest_sessionfinish():
            Engine().announce("output.text", "corruption")
    """
    tests = """
        from infersan.trace.reader import read

        @pytest.fixture(scope="module")
        def engine():
            yield Engine()

        def test_audited(engine):
            assert os.environ["INFERSAN"] == "report"
            engine.server.serve(100)

        def test_innocent(engine):
            (run,) = read(os.environ["INFERSAN_DIR"])
            engine.announce("model.replay", "corruption", [[*run.requests()][-1].request])
    """
    done = run(tmp_path, tests, "--infersan", conftest=conftest, INFERSAN="1")
    verdicts = {"test_audited": [], "test_innocent": [], "session": FAILS}
    assert (done.code, done.verdicts) == (1, verdicts), done.output
    assert f"Before the first test:\n{FREED}" in done.text("session")
    assert "test_audited, and found after its end:\nmodel.replay" in done.text("session")
    assert "After the last test:\noutput.text" in done.output


def test_hazards_can_be_fatal_and_violations_that_a_trace_only_counts_are_told(tmp_path):
    tests = """
        def test_hazard(): Engine().announce("transfer.order", "hazard")

        def test_flood():
            Engine().serve()
            Engine().announce("kv.written", "corruption", times=500)
    """
    done = run(tmp_path, tests, "--infersan-hazards", INFERSAN_MAX_DISK="2MB")
    assert done.verdicts == {"test_hazard": FAILS, "test_flood": FAILS}, done.output
    assert "transfer.order: it is made up" in done.text("test_hazard")
    assert "had no room to keep" in done.text("test_flood")


def test_a_run_that_checked_nothing_fails_unless_no_test_ran(tmp_path):
    done = run(tmp_path, "def test_it(): pass", "--infersan")
    assert (done.code, done.verdicts) == (1, {"test_it": [], "session": FAILS}), done.output
    assert done.text("session").startswith("Nothing was checked")
    assert run(tmp_path, "def test_it(): pytest.skip()", "--infersan").code == 0


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"ini": "infersan = true", "INFERSAN": "strikt"}, "did you mean strict?"),
        ({"ini": "infersan = maybe"}, "Use true or false"),
    ],
)
def test_a_wrong_setting_is_a_usage_error(given, said, tmp_path):
    done = run(tmp_path, "def test_it(): pass", **given)
    assert done.code == pytest.ExitCode.USAGE_ERROR
    assert said in done.output and "Traceback" not in done.output
