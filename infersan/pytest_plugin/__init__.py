"""pytest's entry point. Every run of pytest loads it, so until it is asked for, it only declares
its options and its marker."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import pytest

MARKER = "infersan_expect"
_NAME = "infersan-tests"


def pytest_addoption(parser: pytest.Parser) -> None:
    on = "turn infersan on, and fail each test in which it finds a violation"
    hazards = "a hazard fails its test too"
    group = parser.getgroup("infersan")
    group.addoption("--infersan", action="store_true", default=None, help=on)
    group.addoption("--infersan-hazards", action="store_true", help=f"the same, and {hazards}")
    group.addoption(
        "--no-infersan",
        action="store_false",
        dest="infersan",
        default=None,
        help="leave the plugin off, whatever the configuration file says",
    )
    parser.addini("infersan", on, type="bool", default=False)
    parser.addini("infersan_hazards", f"with infersan on, {hazards}", type="bool", default=False)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may start an engine as it is imported."""
    if _is_asked_for(early_config):
        _start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    meaning = "the test must cause a violation of each of these rules, or of any if none is named"
    config.addinivalue_line("markers", f"{MARKER}(*rules): under --infersan, {meaning}")
    if _is_asked_for(config):
        _start(config)


def _is_asked_for(config: pytest.Config) -> bool:
    options = config.known_args_namespace
    if options.infersan is not None:
        return bool(options.infersan)
    return bool(options.infersan_hazards) or _ini(config, "infersan")


def _start(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_NAME):
        from infersan.pytest_plugin.hooks import Hooks

        are_fatal = config.known_args_namespace.infersan_hazards or _ini(config, "infersan_hazards")
        config.pluginmanager.register(Hooks(config, hazards_are_fatal=are_fatal), _NAME)


def _ini(config: pytest.Config, name: str) -> bool:
    try:
        return bool(config.getini(name))
    except Exception as error:  # its type depends on pytest's release, and it names no option
        import pytest

        raise pytest.UsageError(f"{name}: {error}. Use true or false.") from None
