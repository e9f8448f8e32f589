"""Reads what the recurrent kernels are told, from the metadata that the model is given.

Which kernel takes a row is known on the host. Slots, flags and accepted counts are on the device:
they are copied out behind the step's own work, and read when its output has arrived.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from infersan.events import Checkpoint, Kernel, Prepared, RequestId, StateCall, StateCalls
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm.worker import state_copies

RULES = ["state.continuity"]
# Host copies of a metadata object's device tensors, by name; None where it has none.
Copies = Mapping[str, Any]


class _Family(NamedTuple):
    tensors: tuple[str, ...]
    read: Callable[["_Layers", Copies, int], StateCall]
    saving: tuple[Kernel, ...] = ("prefill",)  # the rows that its checkpoints have an entry for


class _Layers(NamedTuple):
    """The layers of one cache group that share a metadata object, in one step."""

    group: int
    decodes: int
    prefills: int
    splits: bool  # in a mixed batch, the decode rows still take the decode kernel


def _mamba(layers: _Layers, copies: Copies, rows: int) -> StateCall:
    """Mamba 1 and 2 and short convolution: decodes first, then prefills."""
    decodes, accepted = min(layers.decodes, rows), copies["num_accepted_tokens"]
    prefills = rows - decodes
    first: list[Kernel] = ["decode" if accepted is None else "verify"]
    slots = _slots(copies["state_indices_tensor_d"], decodes)
    slots += _slots(copies["state_indices_tensor_p"], prefills)
    resumes = [None] * decodes + (copies["has_initial_states_p"] or [None] * prefills)[:prefills]
    counts = (accepted or [1] * decodes)[:decodes] + [1] * prefills
    return StateCall(layers.group, first * decodes + _PREFILL * prefills, slots, resumes, counts)


def _linear(layers: _Layers, copies: Copies, rows: int) -> StateCall:
    """As Mamba, but a prefill works out for itself whether its row has a state."""
    slots, decodes = copies["state_indices_tensor"], layers.decodes
    as_mamba = {
        "state_indices_tensor_d": copies["state_indices_tensor_d"] or slots[:decodes],
        "state_indices_tensor_p": slots[decodes:],
        "num_accepted_tokens": copies["num_accepted_tokens"],
        "has_initial_states_p": None,
    }
    return _mamba(layers, as_mamba, rows)


def _gdn(layers: _Layers, copies: Copies, rows: int) -> StateCall:
    """A mask picks the rows to verify; the others are numbered among themselves."""
    decodes = layers.decodes if layers.splits or not layers.prefills else 0
    verified = zip(
        copies["spec_state_indices_tensor"] or (), copies["num_accepted_tokens"] or (), strict=False
    )
    plain = enumerate(copies["non_spec_state_indices_tensor"] or ())
    told: list[tuple[Kernel, list[int], bool | None, int]] = []
    for masked in (copies["spec_sequence_masks"] or [False] * rows)[:rows]:
        if masked:
            slots, accepted = next(verified)
            told.append(("verify", slots, None, accepted))
            continue
        index, slot = next(plain)
        if index < decodes:
            told.append(("decode", [slot], None, 1))
        else:
            told.append(("prefill", [slot], copies["has_initial_state"][index], 1))
    kernels, tables, resumes, counts = map(list, zip(*told, strict=True))
    return StateCall(layers.group, kernels, tables, resumes, counts)


def _slots(values: list[Any] | None, rows: int) -> list[list[int]]:
    return [row if isinstance(row, list) else [row] for row in (values or ())[:rows]]


def _checkpoints(
    family: _Family, call: StateCall, copies: Copies, requests: list[RequestId]
) -> dict[RequestId, Checkpoint]:
    if "offsets" not in copies:
        return {}
    saving = (
        r for r, kernel in zip(requests, call.kernels, strict=True) if kernel in family.saving
    )
    saved = zip(saving, copies["offsets"], copies["blocks"], strict=False)
    return {request: (offset, block) for request, offset, block in saved if offset and block > 0}


_PREFILL: list[Kernel] = ["prefill"]
_SHARED = "state_indices_tensor_d", "num_accepted_tokens"
_MAMBA = _Family((*_SHARED, "state_indices_tensor_p", "has_initial_states_p"), _mamba)
_LINEAR = _Family((*_SHARED, "state_indices_tensor"), _linear)
_GDN = _Family(
    (
        "spec_sequence_masks",
        "spec_state_indices_tensor",
        "non_spec_state_indices_tensor",
        "num_accepted_tokens",
        "has_initial_state",
    ),
    _gdn,
    ("prefill", "decode"),
)
# By exact class: a subclass may give its kernels other things to go by.
_FAMILIES = {
    "Mamba1AttentionMetadata": _MAMBA,
    "Mamba2AttentionMetadata": _MAMBA,
    "ShortConvAttentionMetadata": _MAMBA,
    "LinearAttentionMetadata": _LINEAR,
    "BailingLinearAttentionMetadata": _LINEAR,
    "GDNAttentionMetadata": _GDN,
}


class StateReader:
    def __init__(self, recorder: Recorder, runner: Any, guard: Guard) -> None:
        self._recorder = recorder
        layers = runner.compilation_config.static_forward_context
        # One layer stands for those that share its metadata.
        self.layers = [
            (g, name, "qwen" in type(layers[name]).__module__)
            for g, builders in enumerate(runner.attn_groups)
            for builder in builders
            if type(builder.kv_cache_spec).__name__ == "MambaSpec"
            for name in builder.layer_names[:1]
        ]
        cache = runner.cache_config
        unusual = ("use_replayssm", "use_kda_recoverssm")
        self._values = not any(getattr(cache, option, False) for option in unusual)
        self._values &= getattr(runner, "adaptive_verification", None) is None
        if getattr(cache, "mamba_cache_mode", None) == "all":
            self.layers = []
        if self.layers and not self._values:
            reason = "state slots and accepted counts, with replayed state or adaptive verification"
            recorder.not_covered(RULES, reason)
        self.copies: state_copies.CopyReader | None = None
        moves = cache.enable_prefix_caching and getattr(cache, "mamba_cache_mode", None) != "none"
        if self.layers and self._values and moves:
            if state_copies.is_followed(runner):
                self.copies = state_copies.CopyReader(runner, guard)
            else:
                recorder.not_covered(RULES, "this runner's copies of state between blocks")

    def capture(
        self, metadata: Any, batch: Prepared, decode_graph: bool
    ) -> Callable[[], StateCalls | None]:
        """Call before the model runs. Call the result once the step's output has arrived."""
        import torch

        requests, counts = [*batch.requests], batch.counts
        made = self.copies.take(batch) if self.copies else None
        pending, on_device, sees_checkpoints = [], False, True
        for group, name, splits in self.layers:
            built = metadata[name]
            family = _FAMILIES.get(type(built).__name__)
            if family is None:
                self._recorder.not_covered(RULES, f"layers that take {type(built).__name__}")
                sees_checkpoints = False
                continue
            tensors = {field: getattr(built, field, None) for field in family.tensors}
            if saved := getattr(built, "checkpoint", None) or getattr(
                built, "checkpoint_meta", None
            ):
                tensors |= {"offsets": saved.checkpoint_offsets, "blocks": saved.state_indices}
                sees_checkpoints &= hasattr(saved, "request_rows") or hasattr(saved, "query_lens")
            for field, tensor in tensors.items():
                if tensor is not None:
                    on_device |= not tensor.is_cpu
                    tensors[field] = tensor.to("cpu", non_blocking=True, copy=True)
            layers = _Layers(group, built.num_decodes, built.num_prefills, splits)
            pending.append((family, layers, tensors))
        copied = torch.Event() if on_device else None
        if copied is not None:
            copied.record()

        def read() -> StateCalls | None:
            if copied is not None and not copied.query():
                self._recorder.not_covered(
                    RULES, "pipeline stages that answer before they have run"
                )
                return None
            calls = []
            for family, layers, tensors in pending:
                copies = {name: t if t is None else t.tolist() for name, t in tensors.items()}
                call = family.read(layers, copies, len(requests))
                if sees_checkpoints:
                    call.checkpoints = _checkpoints(family, call, copies, requests)
                calls.append(call if self._values else StateCall(call.group, call.kernels))
            moved, ended = made() if made and calls else (None, None)
            return StateCalls(requests, counts, decode_graph, calls, moved, ended)

        return read
