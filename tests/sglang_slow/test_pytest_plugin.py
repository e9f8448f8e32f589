"""The pytest plugin, with an SGLang server that the tests start."""

from tests.sglang.test_scheduler import CASES, FAULTS
from tests.unit.pytest_project import fail_only_the_faulty_test


def test_a_violation_in_the_server_fails_only_its_test(tmp_path):
    fixture = """
        from lab.models import prompt
        from lab.sglang.server import serve

        @pytest.fixture(scope="module")
        def ask(tmp_path_factory):
            def ask(name, seed):
                answer = server.generate(f"{name}-stale_position", prompt(seed, 60), 12)
                assert len(answer.tokens) == 12

            inherited = {"INFERSAN_DIR": os.environ["INFERSAN_DIR"]}
            with serve(tmp_path_factory.mktemp("server"), env=inherited) as server:
                yield ask
    """
    fail_only_the_faulty_test(tmp_path, fixture, CASES["stale_position"], **FAULTS)
