"""Makes each weight of a real engine wrong in turn, and asks which module is to blame."""

import re
from pathlib import Path
from types import SimpleNamespace

from safetensors.torch import load_file

from infersan.instrument.vllm.replay.modules import ModuleLook
from infersan.invariants.model.departure import compare_modules
from infersan.reference import runner
from infersan.reference.projections import project
from infersan.reference.settings import Choices, Passage
from lab import models
from lab.engines import driver
from lab.isolate import isolated
from lab.models import families

_TOKENS, _ROWS = models.prompt(1, 65), slice(48, 64)


def _blames(folder: str, impl: str, dtype: str) -> dict[str, str]:
    """By the checkpoint's name of the weight, in the first layer, the third, and outside them."""
    sizes = {}

    def reduce(rows):
        projections = project(rows).numpy()
        sizes[id(projections)] = projections, rows.shape[1]
        return projections

    passage = Passage(_TOKENS, _ROWS.start)
    [scores] = runner.score(Path(folder), [passage], Choices(dtype), reduce=reduce)
    widths = {name: sizes[id(its)][1] for name, its in scores.exact.modules.items()}
    llm = driver.start(folder, model_impl=impl, dtype=dtype, enable_prefix_caching=False)
    model = llm.llm_engine.model_executor.driver_worker.worker.get_model()

    def blamed():
        look = ModuleLook(model, lambda hook, *args: hook(*args), _ROWS, _ROWS.stop)
        with look.hooked(reads=True, jitters=False):
            driver.run(llm, [driver.Job("one", _TOKENS[:-1], 1)])
        seen = SimpleNamespace(modules=look.projections(), widths=look.widths)
        return compare_modules(seen, scores.exact.modules, scores.rounded.modules, widths).blamed

    # No hidden state shows a wrong head, so it is to blame while all of them agree.
    found, weights = {"lm_head.weight": blamed()}, load_file(Path(folder, "model.safetensors"))
    for name in weights:
        if name.endswith(".weight") and not re.search(r"\.[13]\.|experts\.[1-9]|lm_head", name):
            # An expert alone would move too few of the tokens.
            names = {name.replace(".experts.0.", f".experts.{n}.") for n in range(8)} & {*weights}
            model.load_weights((each, weights[each].roll(1, 0) * 1.5) for each in names)
            found[name] = blamed()
            model.load_weights((each, weights[each]) for each in names)
    return found


def _module_of(weight: str) -> str:
    name = weight.removesuffix(".weight").partition(".")[2]
    return "".join(name.partition(".experts")[:2]) or "the output head"


def misplaced(family: str, impl: str, dtype: str) -> tuple[dict[str, str], int]:
    """The weights that were blamed on a module other than their own, and how many were tried."""
    found = isolated(_blames, families.tiny(family), impl, dtype, env={"INFERSAN": "0"})
    named = {weight: text.partition(";")[0] for weight, text in found.items()}
    return {weight: its for weight, its in named.items() if its != _module_of(weight)}, len(named)
