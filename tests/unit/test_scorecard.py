"""The scorecard's tallies and table."""

import pytest

from lab.scorecard.reports import REPORTS
from lab.scorecard.rows import Row, Tally, passes, table


def row(report, output="wrong", rule="kv.written", **fields):
    return Row(report, "vllm-0.35", "A fault", output=output, rule=rule, **fields)


def cells(text, report):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| [{report}]"))
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_only_wrong_output_and_hangs_count_as_reproduced():
    rows = [row(1), row(2, "hang"), row(3, "error"), row(5, "right"), row(6, "")]
    assert Tally.of(rows) == Tally(reproduced={1, 2}, missed=set())


def test_a_report_is_missed_if_any_of_its_reproduced_cases_is():
    rows = [row(1), row(1, rule=""), row(2), row(2, "right", rule="")]
    assert str(Tally.of(rows)) == "1 caught of 2 reproduced (missed: 1)"


def test_the_card_passes_with_nine_of_ten_and_not_with_eight_of_nine():
    first, *others = list(REPORTS)[:10]
    rows = [row(first, rule=""), *map(row, others)]
    assert passes(rows)
    assert not passes(rows[:-1])


def test_a_row_with_a_problem_is_not_caught_and_fails_the_card():
    first, *others = REPORTS
    rows = [row(first, problems=["the control was not checked"]), *map(row, others)]
    assert Tally.of(rows).missed == {first}
    assert not passes(rows)
    assert f"- {first}: the control was not checked" in table(rows, REPORTS)


def test_reports_that_were_missed_harmless_unfinished_or_not_run_stay_in_the_table():
    rows = [row(1, rule="", note="No rule sees it."), row(2, "right", ""), row(3, "", "")]
    text = table(rows, [1, 2, 3, 23])
    shown = {n: (cells(text, n)[4], cells(text, n)[6]) for n in (1, 2, 3, 23)}
    assert shown == {
        1: ("wrong", "**missed**"),
        2: ("right", ""),
        3: ("did not finish", ""),
        23: ("not run", ""),
    }
    assert {"- 1: No rule sees it.", f"- 23: {REPORTS[23].obstacle}", "- Not run: 23"} <= set(
        text.splitlines()
    )


def test_a_report_counts_as_needing_a_stand_in_only_if_nothing_else_reproduces_it():
    rows = [row(1), row(1, stand_in="streams"), row(2, "right"), row(2, stand_in="streams")]
    assert table(rows, [1, 2]).splitlines()[-5:-2] == [
        "- Reports, in all: 2 caught of 2 reproduced",
        "- With no stand-in: 1 caught of 1 reproduced",
        "- Only with a stand-in: 1 caught of 1 reproduced",
    ]


@pytest.mark.parametrize(
    ("named", "verdict"),
    [
        ("layers.1.mlp", "yes"),
        ("layers.1.mlp.down_proj", "yes"),
        ("layers.1", "the layer only"),
        ("layers.10.mlp", "**no**"),
        ("the output head", "**no**"),
    ],
)
def test_a_wrong_model_is_judged_by_the_module_that_is_named(named, verdict):
    shown = cells(table([row(100, expected="layers.1.mlp", module=named)], [100]), 100)
    assert shown[5:] == [f"`{named}`", verdict, "", "**missed**"]
