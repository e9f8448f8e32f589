"""`python -m infersan.fixes` prints the manual's table of fixes as Markdown."""

from infersan.catalog import FIXES
from infersan.fixes.installation import ENGINES

print("| Fix | For | Defect | Cost |\n|---|---|---|---|")
for first in FIXES.values():
    for fix in (first, *first.elsewhere):
        engines = ", ".join(ENGINES[engine] for engine in fix.engines)
        print(f"| `{fix.name}` | {engines} | {fix.defect} | {fix.cost} |")
