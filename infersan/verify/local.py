"""The checkpoint on this machine, and whether this machine can run it."""

import importlib.util
import json
import math
import os
import re
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infersan.dashboards.text import printable
from infersan.errors import UsageError
from infersan.reference import checkpoint, differences
from infersan.reference.settings import NotCoveredError
from infersan.verify.model import NoVerdict, Options
from infersan.verify.served import Listing
from infersan.verify.tokens import Vocabulary

_WINDOWS = "sliding_window", "attention_chunk_size", "original_max_position_embeddings"


@dataclass(frozen=True)
class Local:
    folder: Path
    config: dict[str, Any]  # of the text model, with the overrides
    vocabulary: Vocabulary
    flops: float  # a second, on the device
    free_bytes: float
    reach: differences.Reach | None

    @property
    def windows(self) -> dict[str, int]:
        """The lengths beyond which the model computes in another way."""
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        sizes = {name: self.config.get(name) or rope.get(name) for name in _WINDOWS}
        if self.config.get("use_sliding_window") is False:
            del sizes["sliding_window"]
        return {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}

    def seconds(self, tokens: int) -> float:
        """Roughly how long the reference computes over so many tokens."""
        return checkpoint.cost(self.folder, tokens).flops / self.flops

    def fits(self, tokens: int) -> bool:
        return checkpoint.cost(self.folder, tokens).peak_bytes <= self.free_bytes


def locate(listing: Listing, options: Options) -> Path:
    name = options.checkpoint or listing.path
    try:
        return checkpoint.locate(name, options.revision)
    except (NotCoveredError, OSError, RuntimeError) as error:  # such as another user's home
        whose = "" if options.checkpoint else ", which the server says that it serves"
        revision = f" --revision {shlex.quote(options.revision)}" if options.revision else ""
        raise UsageError(
            f"no checkpoint for '{printable(name, 150)}'{whose}. verify downloads nothing: give "
            f"its folder with --model, or first run `hf download ORG/NAME{revision}` ({error})"
        ) from None


def adapter(listing: Listing, options: Options) -> str:
    name = options.adapter or listing.adapter
    if not name:
        return ""
    folder = os.path.expanduser(name)
    if not os.path.isfile(os.path.join(folder, "adapter_config.json")):
        raise UsageError(
            f"no LoRA adapter in {name!r}. verify downloads nothing: give the folder that holds "
            "its adapter_config.json with --adapter"
        )
    return folder


def load(folder: Path, options: Options) -> Local:
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if missing:
        raise UsageError(
            f"verify runs the checkpoint, and this environment lacks {' and '.join(missing)}. Run "
            "it where the engine is installed, or install infersan's `reference` extra"
        )
    import transformers

    transformers.logging.set_verbosity_error()
    flops = _speed(options.device)
    where = {"local_files_only": True, "trust_remote_code": options.choices.trust_remote_code}
    try:
        config: dict[str, Any] = {}
        for part in json.loads((folder / "config.json").read_bytes()), options.choices.overrides:
            config |= part | (part.get("text_config") or {})
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot read {folder / 'config.json'}: {error}") from None
    source = str(Path(options.tokenizer or folder).expanduser())
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
    except Exception as error:  # of any kind: each tokenizer has a library of its own
        if "trust_remote_code" in str(error):
            raise NoVerdict(
                "the checkpoint has code of its own; give --trust-remote-code if the server has it"
            ) from None
        why = str(error).strip().partition("\n")[0]
        raise UsageError(f"no tokenizer in {source}; give one with --tokenizer ({why})") from None
    size = max(config.get("vocab_size") or 0, len(tokenizer))
    vocabulary = Vocabulary(tokenizer, size, options.chat_template, options.template_arguments)
    # Where the files are missing, transformers may make a tokenizer with an empty vocabulary.
    if len(vocabulary.encode("one, two, three")) < 2:
        raise UsageError(f"no tokenizer in {source}; give one with --tokenizer")
    free = _free_bytes(options.device)
    return Local(folder, config, vocabulary, flops, free, _reach(folder, options))


def _reach(folder: Path, options: Options) -> differences.Reach | None:
    from infersan.reference.network import configure

    try:
        return differences.reach(configure(folder, options.choices))
    except NotCoveredError:  # which the scoring will report
        return None


def _free_bytes(device: str) -> float:
    import torch

    if device.startswith("cuda"):
        return float(torch.cuda.mem_get_info(device)[0])
    status = Path("/proc/meminfo")
    found = status.exists() and re.search(r"MemAvailable: +(\d+) kB", status.read_text())
    return int(found[1]) * 1024 if found else math.inf


def _speed(device: str) -> float:
    import torch

    side = 768 if device == "cpu" else 4096
    times = []
    try:
        matrix = torch.ones(side, side, device=device)
        for _ in range(3):
            start = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            times.append(time.perf_counter() - start)
    except (RuntimeError, AssertionError, ImportError) as error:
        why = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot use --device {device}: {why}") from None
    return 2 * side**3 / min(times)
