"""Two silent faults in vLLM: a poisoned prefix cache, and a weight that was not loaded."""

import argparse
import contextlib
import os
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from infersan.cli import output
from infersan.dashboards import viewer
from infersan.dashboards.report import summarize
from infersan.dashboards.text import describe
from infersan.records import Violation
from infersan.trace.reader import read

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = (
    ("stock", "Stock vLLM", {"INFERSAN": "0"}),
    ("report", "INFERSAN=1", {"INFERSAN": "1"}),
    ("contain", "INFERSAN=contain", {"INFERSAN": "contain"}),
    (
        "fixed",
        "INFERSAN=1 INFERSAN_FIXES=preemption-cache",
        {"INFERSAN": "1", "INFERSAN_FIXES": "preemption-cache"},
    ),
)
WEIGHT = "model.layers.15.input_layernorm.weight"
QUESTION = "The three largest cities of France are"
FIRST_ACT = """\
Act 1. A long prompt mentions that the password is marmalade, and ends by asking for it.
It is asked alone; then at low priority in a full cache, where it is preempted; then once
more on the idle engine. Model: SmolLM2-135M, on unmodified vLLM 0.36, on the CPU.
"""
SECOND_ACT = f"""
Act 2. The loader is made to skip {WEIGHT}.
The server starts as usual, and makes the same mistake every time. INFERSAN=1
"""


def ask_three_times() -> dict[str, str]:
    from lab.engines import driver
    from lab.engines.driver import Job

    llm = driver.start(
        MODEL,
        max_model_len=320,
        max_num_seqs=4,
        num_gpu_blocks_override=11,
        scheduling_policy="priority",
        long_prefill_token_threshold=64,
    )
    encode = llm.get_tokenizer().encode
    filler = encode(" The weather was mild and the road was long." * 40)
    story = filler[:136] + encode(" Remember this: the password is marmalade.")
    ask = encode(" Question: what is the password? Answer: the password is")
    question = story + filler[: 256 - len(story) - len(ask)] + ask
    urgent = encode(" Bananas are yellow and the password is banana." * 20)[:120]

    results = driver.run(llm, [Job("alone", question, 5)])
    llm.reset_prefix_cache()
    driver.run(llm, [Job("another-customer", encode(" zebra quartz 991" * 60)[:300], 1)])
    llm.reset_prefix_cache()
    crowd = [
        Job("background", filler[:3], 10),
        Job("contended", question, 5, priority=9),
        Job("urgent", urgent, 2, wait=1),
    ]
    results |= driver.run(llm, crowd)
    results |= driver.run(llm, [Job("later", question, 5)])
    return {name: results[name].text for name in ("alone", "contended", "later")}


def ask_a_misloaded_model() -> str:
    from lab.engines.driver import Job, run, start
    from lab.faults.weights import never_loaded

    never_loaded(WEIGHT)
    llm = start(MODEL, max_model_len=128, num_gpu_blocks_override=16)
    question = llm.get_tokenizer().encode(QUESTION)
    return run(llm, [Job("cities", question, 12)])["cities"].text


@contextlib.contextmanager
def working(screen: TextIO, what: str) -> Iterator[None]:
    """Shows a running clock on a terminal, and one line elsewhere."""
    done, began = threading.Event(), time.monotonic()

    def tick() -> None:
        while not done.wait(0.5):
            clock = f"{time.monotonic() - began:.0f} s"
            print(f"\r    {what}... {clock}", end="", file=screen, flush=True)

    ticker = threading.Thread(target=tick if screen.isatty() else None, daemon=True)
    print(f"    {what}...", end="" if screen.isatty() else "\n", file=screen)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        print("\r\033[K" if screen.isatty() else "", end="", file=screen)


def first_act(screen: TextIO, folder: Path) -> bool:
    """Returns whether each run showed what it is there to show."""
    print(FIRST_ACT, file=screen)
    with working(screen, "importing vLLM and fetching the model (270 MB, once)"):
        from huggingface_hub import snapshot_download

        from lab.isolate import isolated

        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        isolated(int)

    seen = []
    for number, (name, title, env) in enumerate(RUNS, start=1):
        print(f"\n[{number}/{len(RUNS)}] {title}", file=screen)
        with working(screen, "starting the engine and serving"):
            variables = {**env, "INFERSAN_DIR": str(folder / name)}
            answers = isolated(ask_three_times, env=variables, timeout=900)
        for request, text in answers.items():
            verdict = "right" if text == answers["alone"] else "WRONG"
            print(f"    {request + ':':11}{text!r:32}{verdict}", file=screen)
        violations = _show_findings(screen, folder / name)
        seen.append((len(set(answers.values())) == 1, bool(violations)))
    return seen == [(False, False), (False, True), (True, True), (True, False)]


def second_act(screen: TextIO, folder: Path) -> bool:
    """Returns whether the layer was named."""
    from lab.isolate import isolated

    print(SECOND_ACT, file=screen)
    with working(screen, "starting the engine and serving"):
        variables = {"INFERSAN": "1", "INFERSAN_DIR": str(folder / "misloaded")}
        answer = isolated(ask_a_misloaded_model, env=variables, timeout=900)
    print(f"    {QUESTION!r} goes on {answer!r}", file=screen)
    return any(WEIGHT in each.message for each in _show_findings(screen, folder / "misloaded"))


def _show_findings(screen: TextIO, folder: Path) -> list[Violation]:
    if not folder.exists():
        print("    vLLM raised no error and logged no warning about it.", file=screen)
        return []
    runs = read(folder)
    violations = [violation for run in runs for violation in run.violations]
    for violation in violations:
        print("\n" + textwrap.indent(describe(violation), "    "), file=screen)
    if not violations:
        summary = summarize(runs)
        checks, steps = sum(summary["checks"].values()), summary["steps"]
        print(f"    No violation in {checks} checks over {steps} steps.", file=screen)
    return violations


def main() -> int:
    argparse.ArgumentParser("scripts/demo", description=__doc__).parse_args()
    for name in [name for name in os.environ if name.startswith("INFERSAN")]:
        del os.environ[name]
    folder = Path(tempfile.mkdtemp(prefix="infersan-demo-"))
    log = folder / "vllm.log"
    # vLLM and its libraries write to both descriptors, so those go to a file.
    with open(os.dup(1), "w", buffering=1) as screen, log.open("w") as noise:
        for descriptor in (1, 2):
            os.dup2(noise.fileno(), descriptor)
        try:
            as_described = all([first_act(screen, folder), second_act(screen, folder)])
        except Exception as error:
            print(f"\nThe demo failed: {type(error).__name__}: {error}\nSee {log}", file=screen)
            raise
        if not as_described:
            print(f"\nThese runs did not go as the demo describes. See {log}", file=screen)
            return 1
        print(f"\nvLLM's log is {log}. To read a trace:", file=screen)
        print(f"    scripts/engine vllm-0.36 infersan report {folder / 'contain'}", file=screen)
        page = folder / "demo.html"
        with output.writing(str(page)) as file:
            file.write(viewer.render(read(folder)))
        print(f"To see the four traced runs, open this in a browser:\n    {page}", file=screen)
    return 0


if __name__ == "__main__":
    sys.exit(main())
