"""What the installed vLLM offers, found without importing it."""

from dataclasses import dataclass
from importlib import metadata

try:
    VLLM = tuple(int(part) for part in metadata.version("vllm").split(".")[:2])
except metadata.PackageNotFoundError:  # SGLang's environment
    VLLM = ()


@dataclass(frozen=True)
class Runner:
    """One of vLLM's model runners, and the environment variables that select it."""

    name: str
    env: dict[str, str]
    has_ngram: bool = True


def runners() -> list[Runner]:
    if VLLM >= (0, 34):
        return [Runner("v2", {})]
    return [
        Runner("v2", {"VLLM_USE_V2_MODEL_RUNNER": "1"}, has_ngram=VLLM >= (0, 32)),
        Runner("v1", {"VLLM_USE_V2_MODEL_RUNNER": "0"}),
    ]
