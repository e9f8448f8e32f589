"""Two servers' rates, compared only if they were measured under the same conditions."""

from typing import Any

from infersan.probe import statistics

_SAME_LOAD = 0.75  # the lower concurrency, as a share of the higher


def compare(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    sides = (("first", first), ("second", second))
    if dead := [
        f"The {name} server's model is dead: {r['dead']}." for name, r in sides if r["dead"]
    ]:
        return {"obstacles": [], "difference": None, "verdict": "\n".join(dead), "exit_code": 1}
    if obstacles := _obstacles(first, second):
        verdict = f"No verdict: {'; '.join(obstacles)}."
        if first["exit_code"] == 1 or second["exit_code"] == 1:
            verdict += " The findings above stand, but the rates cannot be compared."
        return {"obstacles": obstacles, "difference": None, "verdict": verdict, "exit_code": 3}
    low, high = statistics.difference(*((r["corrupt"], r["judged"]) for r in (first, second)))
    code = max(first["exit_code"], second["exit_code"])
    if low > 0 or high < 0:
        words = f"The {'second' if low > 0 else 'first'} server corrupts more"
    elif code:
        words = "Corruption was found, but the rates are not shown to differ"
    else:
        words = "Both servers are clean"
    verdict = f"{words}: the second's rate less the first's is {low:+.1%} to {high:+.1%}, at 95%."
    return {"obstacles": [], "difference": (low, high), "verdict": verdict, "exit_code": code}


def _obstacles(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    obstacles = []
    for measure in ("reached", "mean"):
        a, b = (result["concurrency"][measure] or 0 for result in (first, second))
        if min(a, b) < _SAME_LOAD * max(a, b):
            obstacles.append(f"the loads differ (concurrency {measure}: {a} against {b})")
            break
    failed = [(sum(result["errors"].values()), result["requests"]) for result in (first, second)]
    if all(requests for _, requests in failed):
        low, high = statistics.difference(*failed)
        if low > 0 or high < 0:
            shares = " against ".join(f"{errors} of {requests}" for errors, requests in failed)
            obstacles.append(f"the shares of errors differ ({shares})")
    for name, result in (("first", first), ("second", second)):
        obstacles += [f"on the {name} server, {doubt}" for doubt in result["doubts"]]
    return obstacles
