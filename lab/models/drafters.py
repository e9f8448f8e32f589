"""A tiny draft model, and the V1 runner's defect that gives it another cache group's blocks."""

from pathlib import Path
from typing import Any

import torch
import transformers

from lab import models
from lab.faults.source import rewrite
from lab.faults.worker import V1
from lab.scenarios.recurrent_state import FEW


def draft_model(path: Path, drafts: int) -> dict[str, Any]:
    """Saves one there and returns its `speculative_config`. It guesses among `FEW`, and has one
    layer, since a drafter must fit one cache group."""
    config = transformers.AutoConfig.from_pretrained(models.tiny("llama"), num_hidden_layers=1)
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config)
    head = network.lm_head.weight.data
    direction = head[0].clone()
    head.zero_()
    head[FEW[0]], head[FEW[1]] = direction, -direction
    network.save_pretrained(path)
    return {"method": "draft_model", "model": str(path), "num_speculative_tokens": drafts}


def give_own_group() -> None:
    """Has the V1 runner treat a draft model as it does EAGLE. Otherwise it gets the first group."""
    own_group = "EagleProposer,", "EagleProposer, DraftModelProposer,"
    rewrite(f"{V1}._build_attention_metadata", own_group)
