"""output.text on single answers, and the choice of its sample."""

import pytest

from infersan.events.output import UNKNOWN, Answer, Served
from infersan.instrument.values.text_sample import MOST_AT_ONCE, SHARE, Sample
from infersan.invariants.output.text import OutputText

TOKENS = [7001, 7002, 7003, 7004]
BROKEN = f"one {UNKNOWN * 2} three"


def judged(text, decoded="one two three", sent=TOKENS, **more):
    counts = []
    findings = OutputText(counts.append).check(Answer("a", 0, TOKENS, sent, decoded, text, **more))
    assert counts == [1]
    return findings


@pytest.mark.parametrize(
    ("text", "more"),
    [
        ("one two three", {}),
        ("one t", {"is_whole": False, "sent": TOKENS[:2]}),
        ("one ", {"stop": "tw", "sent": TOKENS[:2], "last_step": 3}),
        ("one tw", {"stop": "tw", "includes_stop": True, "last_step": 1}),
        ("one", {"decoded": f"one {UNKNOWN}", "held": 2}),
        (BROKEN, {"decoded": BROKEN}),
        ("one éthree", {"decoded": BROKEN}),
        ("the prompt's € one two three", {"has_open_start": True}),
        ("", {"decoded": ""}),
        ("anything", {"decoded": None}),
    ],
)
def test_a_right_answer_is_silent(text, more):
    assert not judged(text, **more)


@pytest.mark.parametrize(
    ("text", "more", "position"),
    [
        ("one three", {}, 5),
        ("one two two three", {}, 9),
        ("two one three", {}, 0),
        ("one two", {}, 7),
        ("one two three four", {}, 13),
        ("onetwo", {"is_whole": False}, 3),
        (f"one tw{UNKNOWN} three", {}, 6),
        ("one", {"stop": "tw", "last_step": 1}, 3),
        ("one tw", {"stop": "tw", "last_step": 1}, 6),
        ("one ", {"stop": "tw", "includes_stop": True, "last_step": 1}, 4),
        ("on", {"decoded": f"one {UNKNOWN}", "held": 2}, 2),
        ("one and then a great deal more three", {"decoded": BROKEN}, 10),
        ("€ one three", {"has_open_start": True}, 0),
        ("one", {"decoded": ""}, 0),
        ("one two three", {"retracted": 4}, 4),
    ],
)
def test_wrong_text_is_named_with_its_position(text, more, position):
    (finding,) = judged(text, **more)
    assert finding.requests == ["a"]
    assert finding.message.endswith(f"from character {position}")
    assert not any(secret in str(finding) for secret in ("one ", "two", "three", "700"))


@pytest.mark.parametrize(
    ("sent", "more", "position"),
    [
        ([7001, 7003, 7002, 7004], {}, 1),
        (TOKENS[:3], {}, 3),
        ([*TOKENS, 7004], {}, 4),
        ([7001, 7009], {"is_whole": False}, 1),
        (TOKENS[:2], {"stop": "three", "includes_stop": True, "last_step": 2}, 2),
    ],
)
def test_wrong_token_ids_are_named_whatever_the_tokenizer(sent, more, position):
    (finding,) = judged("one two three", None, sent, **more)
    assert finding.message.endswith(f"from token {position}")
    assert "700" not in str(finding)


@pytest.mark.parametrize(
    ("text", "is_whole", "positions"),
    [("one two", True, []), ("one", False, []), ("one", True, [3]), ("one one", False, [4])],
)
def test_a_route_passes_the_text_on_unchanged(text, is_whole, positions):
    findings = OutputText(lambda _: None).check(Served("a", 0, "one two", text, is_whole))
    assert [int(each.message.split()[-1]) for each in findings] == positions


def test_tokens_escape_from_the_first_wrong_output_on():
    (finding,) = judged("one two free", marks=[(3, 1), (7, 2), (10, 3), (12, 4)])
    assert finding.already_sent == 2


@pytest.mark.parametrize(("gap", "is_quiet"), [(1.0, True), (0.01, False)])
def test_a_quiet_server_is_checked_whole_and_a_busy_one_pays_its_share(gap, is_quiet):
    now, taken, cost = 0.0, 0, 0.001
    sample = Sample(lambda: now)
    for _ in range(50_000):
        now += gap
        if sample.takes(followed=1):
            taken += 1
            sample.credit -= cost
    assert taken == 50_000 if is_quiet else taken * cost / now == pytest.approx(SHARE, rel=0.05)


def test_a_burst_is_thinned_out_to_its_end():
    sample, taken = Sample(), []
    for number in range(1000):
        taken += [number] * sample.takes(followed=len(taken))
    assert taken[:MOST_AT_ONCE] == [*range(MOST_AT_ONCE)]
    assert len(taken) < 100 and taken[-1] > 950
