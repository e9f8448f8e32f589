"""Defects in how rows are routed to LoRA slots."""

from lab.faults.source import rewrite


def stale_routing() -> None:
    """The routing is kept for as long as the batch is, even if adapters have changed slots."""
    rewrite(
        "vllm.lora.model_manager:LoRAModelManager.set_adapter_mapping",
        (" or self._last_slot_layout != slot_layout", ""),
    )
