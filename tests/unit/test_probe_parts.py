"""The probe's reading of input, and its arithmetic."""

import pytest

from infersan.errors import UsageError
from infersan.probe import address, counters, drift, judgements, load, prompts, statistics
from infersan.probe.model import Answer, Case, Token, Traffic, Trial


@pytest.mark.parametrize(
    ("typed", "api"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        (" HTTP://Host:1/v1/ ", "http://host:1/v1"),
        ("[::1]:80/v1/chat/completions", "http://[::1]:80/v1"),
        ("host:443/team/v1/models", "https://host:443/team/v1"),
        (":8000", "http://localhost:8000/v1"),
    ],
)
def test_a_url_is_read_as_typed(typed, api):
    assert address.parse(typed).api == api


@pytest.mark.parametrize("typed", ["", "ftp://host", "host:port", "http://me:hunter2@host", "a b"])
def test_a_bad_url_is_refused_without_its_password(typed):
    with pytest.raises(UsageError) as refusal:
        address.parse(typed)
    assert "hunter2" not in str(refusal.value)


def test_paths_are_read_as_typed():
    typed = [
        "Two-stage split,",
        "full",
        "graphs",
        "PIECEWISE_GRAPH",
        "drafter graph",
        "preemptions",
    ]
    names = "two-stage", "full", "piecewise", "drafter-graph", "preemption"
    assert counters.path_names(typed) == names
    with pytest.raises(UsageError, match="did you mean piecewise"):
        counters.path_names(["peicewise"])
    with pytest.raises(UsageError, match="names no path"):
        counters.path_names([""])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "café\r\n\r\n[two]",
        '\n{"prompt": "café"}\r\n \r\n{"Text": "[two]"}\r\n',
        '[\n"café",\n{"body": {"prompt": "[two]"}}]',
    ],
)
def test_prompts_are_read_as_saved(tmp_path, encoding, text):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert [case.prompt for case in prompts.read(str(tmp_path / "file"))] == ["café", "[two]"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" \n", "no prompt"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2: not JSON"),
        (b'{"prompt": "a"}\n{"messages": ["b"]}', "line 2: expected"),
        (b"caf\xe9", "save it as UTF-8"),
        (b"a\n" * 1001, "the limit is 1,000"),
        (b'[\r "a",\r "b"\r "c"\r]', "line 4: not JSON"),
        (b'[\n "a",\n "b",\n]', "comma"),
        (b'{"prompt": "a"}\n# {"prompt": "b"}', "line 2: .*comment"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_file_is_refused_with_the_cause(tmp_path, data, words):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UsageError, match=words):
        prompts.read(str(tmp_path / "file"))


def test_intervals_match_known_values():
    assert statistics.wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert statistics.difference((48, 80), (56, 70)) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert (1 - statistics.ruled_out(50)) ** 50 == pytest.approx(0.05)


def test_requests_that_only_touch_did_not_run_together():
    spans = [[start + n for n in range(24)] for start in (0, 23, 46)]
    assert load.reached([[Trial(Case("a", ""), "", Answer(times=times)) for times in spans]]) == 1


@pytest.mark.parametrize(("lead", "corrupt"), [(0.125, 0), (3.0, 1)])
def test_a_loop_after_a_flip_counts_only_if_the_flip_was_no_near_tie(lead, corrupt):
    case = Case("a", "A prompt that is long enough to have one good answer")

    def trial(first, other, rest):
        tokens = [Token(first, -0.7, {first: -0.7, other: -0.7 - lead})]
        tokens += [Token(char, -0.1, {char: -0.1}) for char in rest]
        return Trial(case, "", Answer(first + rest, tokens=tokens))

    traffic = Traffic({"a": trial("a", "b", "sound words")}, [trial("b", "a", "!" * 11)])
    tally = judgements.judge(traffic, 0.5)
    assert (tally.corrupt, tally.flips) == (corrupt, 1 - corrupt)


@pytest.mark.parametrize(
    ("usual", "of_prefills", "gap", "tolerance"),
    [
        (3e-6, 3e-6, 0.3137, 0.05),
        (9, 3e-6, 0.3137, 0.05),  # float32, with a fault in every decode
        (3e-6, 9, 0.3137, 0.05),  # float32, with a fault in some first tokens
        (3e-6, 3e-6, 0.375, 0.5),
        (0, 0, 0.3137, 0.5),
        (0.125, 0, 0.375, 1),
        (9, 0.125, 0.375, 1),  # half precision, with a fault in every decode
        (0.25, 0.25, 0.375, 2),
        (9, 9, 1, 2.5),
    ],
)
def test_a_fault_cannot_widen_the_tolerance_that_judges_it(usual, of_prefills, gap, tolerance):
    prefilled = [Token("a", -1, {"a": -1, "b": -1 - gap})]
    assert drift.tolerance(usual, of_prefills, prefilled) == tolerance
