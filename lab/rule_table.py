"""Prints the manual's table of rules as Markdown: python -m lab.rule_table"""

from infersan import catalog
from infersan.catalog import CURES


def table() -> str:
    rows = ["| Rule | Holds when | Fixes for known defects |", "|---|---|---|"]
    for name, rule in catalog.RULES.items():
        cures = (fixes.split(",") for (cured, _), fixes in CURES.items() if cured == name)
        named = dict.fromkeys(f"`{fix}`" for fixes in cures for fix in fixes)
        rows.append(f"| `{name}` | {rule.holds_when} | {', '.join(named)} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
