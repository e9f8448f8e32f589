"""Traffic for the layer-wise loader: save a prefix, then answer from it with and without a load."""

import re
from dataclasses import dataclass
from typing import Any
from unittest import mock

from vllm.model_executor.layers.attention import kv_transfer_utils

from lab import models
from lab.connectors import layerwise_loader
from lab.engines import driver
from lab.engines.driver import Job
from lab.models import layerwise
from lab.scenarios.defects import ANSWER, prompt

PREFIX = 128  # whole blocks: a loaded block would overwrite the step's own tokens in it


@dataclass(frozen=True)
class Loaded:
    """What became of the request that loaded its prefix."""

    tokens: list[int]
    computed: list[int]  # the same prompt's answer with nothing loaded
    waits: list[list[str]]  # what the loader was asked to wait for, in each step that loaded


def start(kind: str, loader: Any = None, indexer: Any = None, **options: Any) -> Any:
    """`kind` is one of `models.KINDS`, or "indexed" with `layerwise_model.options(**indexer)`."""
    if kind == "indexed":
        kind, options = "llama", layerwise.options(**indexer or {}) | options
    options = {"enable_prefix_caching": False, **options}
    transfer = loader or layerwise_loader.config()
    return driver.start(models.tiny(kind), kv_transfer_config=transfer, **options)


def ask(llm: Any, name: str, tokens: list[int], answer: int = ANSWER, **transfer: Any) -> list[int]:
    params = {"extra_args": {"kv_transfer_params": transfer}} if transfer else {}
    return driver.run(llm, [Job(name, tokens, answer, params=params)])[name].tokens


def load_prefix(kind: str, loader: Any = None, indexer: Any = None, **options: Any) -> Loaded:
    return answer_from_prefix(start(kind, loader, indexer, **options))


def answer_from_prefix(llm: Any, name: str = "victim") -> Loaded:
    question = prompt(0, PREFIX + 4)
    layerwise_loader.waits.clear()
    computed = ask(llm, "computed", question)
    ask(llm, "saved", question[:PREFIX], 1, save="prefix")
    return Loaded(ask(llm, name, question, load="prefix"), computed, [*layerwise_loader.waits])


def break_waits(how: str) -> Any:
    """A context in which attention's wait is "lost", "late", or for the "previous" layer."""
    real = kv_transfer_utils.get_kv_transfer_group

    class Careless:
        def __getattr__(self, name: str) -> Any:
            return getattr(real(), name)

        def wait_for_layer_load(self, layer: str) -> None:
            if how == "previous":
                earlier = re.sub(r"\d+", lambda number: str(max(0, int(number[0]) - 1)), layer)
                real().wait_for_layer_load(earlier)

        def save_kv_layer(self, layer: str, *args: Any) -> None:
            if how == "late":
                real().wait_for_layer_load(layer)
            real().save_kv_layer(layer, *args)

    return mock.patch.object(kv_transfer_utils, "get_kv_transfer_group", Careless)
