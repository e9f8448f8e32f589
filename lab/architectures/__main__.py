"""Prints a line for each architecture, and exits with 1 if one differs.

scripts/engine vllm-0.36 python -m lab.architectures [--dtype bfloat16] [MODEL_TYPE...]
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto
from vllm import ModelRegistry

from lab.architectures.comparison import compare


def architectures() -> dict[str, str]:
    """By model type, the classes that both transformers and vLLM's registry have."""
    served, found = ModelRegistry.get_supported_archs(), {}
    for names in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        for name in filter(served.__contains__, names.values()):
            found[getattr(transformers, name).config_class.model_type] = name
    return dict(sorted(found.items()))


def main() -> int:
    known = architectures()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="the default is all")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints and the logs")
    options = parser.parse_args()
    if unknown := set(options.types) - set(known):
        parser.error(f"not in both vLLM and transformers: {', '.join(sorted(unknown))}")
    kinds = set()
    with tempfile.TemporaryDirectory() as temporary:
        for model_type in options.types or known:
            folder = (options.keep or Path(temporary)) / model_type
            folder.mkdir(parents=True, exist_ok=True)
            with _output_to(folder / "log"):
                outcome = compare(folder, model_type, known[model_type], options.dtype)
            print(f"{model_type:24} {outcome.kind}: {outcome.detail}", flush=True)
            kinds.add(outcome.kind)
    return int(bool(kinds & {"differs", "the runner is wrong"}))


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Also that of the children."""
    saved = {number: os.dup(number) for number in (1, 2)}
    with path.open("w") as log:
        for number in saved:
            os.dup2(log.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)


if __name__ == "__main__":
    sys.exit(main())
