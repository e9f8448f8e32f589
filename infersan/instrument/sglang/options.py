"""SGLang's options under which a rule is off or partly blind. See also `coverage`."""

from typing import Any

from infersan.catalog import COLLECTIVE_RULES, TRANSFER_RULES
from infersan.instrument import options
from infersan.instrument.options import Option, above_one
from infersan.instrument.recorder import Recorder

# They rest on the shadow state of token slots.
SLOT_RULES = ["kv.written", "kv.identity", "kv.ownership", "step.inputs", "device.slots"]
_CALLS, _AGREEMENT = ["collective.sequence", "collective.stall"], ["collective.agreement"]
_WEIGHTS = ["weights.content"]
_SCATTERED = "each rank holds other tokens"
_KERNEL = "collectives inside a kernel that runs whole layers"

TABLE = [
    Option(
        "exec.features.enable_encoder_swa_bounded_replay",
        "the model replays the end of each prefix hit",
        off=SLOT_RULES,
    ),
    Option(
        "exec.features.enable_decoder_swa_bounded_replay",
        "the positions that the last layers leave out of a prefill",
        blind=["kv.written"],
    ),
    Option(
        "parallel.enable_kv_cache_sharding", "each rank holds a part of the cache", off=SLOT_RULES
    ),
    Option("schedule.prefill_only_disable_kv_cache", "no step writes the cache", off=SLOT_RULES),
    Option(
        "exec.features.enable_mis", "the items of one request share their positions", off=SLOT_RULES
    ),
    Option(
        "disagg.enable_pd_role_switch",
        "the server changes between prefill and decode while it runs",
        off=SLOT_RULES + TRANSFER_RULES,
    ),
    Option(
        "exec.overlap.enable_two_batch_overlap",
        "steps are split into micro-batches",
        off=_AGREEMENT,
    ),
    Option("parallel.enable_layernorm_sp", _SCATTERED, off=_AGREEMENT),
    Option("parallel.enable_attn_tp_input_scattered", _SCATTERED, off=_AGREEMENT),
    Option(
        "exec.comm.enable_quant_communications",
        "a quantized all-reduce may round differently on each rank",
        off=_AGREEMENT,
    ),
    Option("exec.moe.enable_eplb", "transfers of experts' weights", blind=[*_CALLS, *_WEIGHTS]),
    Option("exec.moe.elastic_ep_backend", "experts that move between ranks", blind=_WEIGHTS),
    *(
        Option(name, "weights are brought to the device as needed", off=_WEIGHTS, when=when)
        for name, when in (
            ("exec.offload.offload_group_size", lambda size, _: size > 0),
            ("parallel.dwdp_size", above_one),
            ("parallel.dense_dwdp_size", above_one),
            ("parallel.shared_experts_dwdp_size", above_one),
        )
    ),
    Option(
        "model.weight_cache_mode",
        "the weights belong to another process",
        off=_WEIGHTS,
        when=lambda mode, _: mode != "off",
    ),
    Option(
        "parallel.dwdp_size",
        "weights that ranks fetch from each other",
        blind=_CALLS,
        when=above_one,
    ),
    Option("exec.kernel.enable_nvidia_megakernel", _KERNEL, blind=_CALLS),
    Option("exec.kernel.enable_amd_monokernel", _KERNEL, blind=_CALLS),
]


def in_force() -> list[Option]:
    return options.in_force(TABLE, None, read)


def read(name: str) -> Any:
    """The resolved value. `ServerArgs` keeps only what the operator gave."""
    from sglang.srt import runtime_context

    part, _, path = name.partition(".")
    return options.lookup(getattr(runtime_context, f"get_{part}")(), path)


def review(recorder: Recorder) -> list[str]:
    """Reports this server's gaps, and returns the rules that are off."""
    from sglang.srt.runtime_context import get_parallel

    place, idle = get_parallel(), [] if recorder.settings.deep else _AGREEMENT
    idle = idle if place.tp_size * place.pp_size > 1 else COLLECTIVE_RULES
    return options.report(recorder, in_force(), idle)
