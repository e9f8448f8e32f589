"""Defects of the prefix cache."""

import os

from lab import scenarios
from lab.scorecard.case import Case, Seen, judged, struck


def priority_preemption(defective: bool) -> Seen:
    if not defective:
        os.environ["INFERSAN_FIXES"] = "preemption-cache"
    struck()
    outcome = scenarios.priority_preemption()
    return judged([(outcome, outcome.oracle), (outcome.later, outcome.oracle)])


CASES = [Case(9, "vllm-0.35", "Unmodified, with priority scheduling", priority_preemption)]
