"""In a sampled step, fingerprints what all ranks of a tensor-parallel group should hold alike."""

from functools import partial
from typing import Any

from infersan.events.collectives import Fingerprint
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch.results import RULE, Results
from infersan.instrument.vllm import table
from infersan.patches import around


class Agreement:
    """A graph replay runs no hook on a collective. A wrong sum still shows at its end, in the
    hidden states from which each rank computes its part of the logits."""

    def __init__(self, recorder: Recorder, runner: Any) -> None:
        self._recorder = recorder
        self._runner = runner
        self._results = Results(recorder)
        self._hooked = False

    def begin(self, step: int, tokens: int) -> None:
        if self._results.begin(step, tokens > 0) and not self._hooked:
            self._hooked = True
            self._results.guard(self._hook)

    def end(self) -> list[Fingerprint]:
        results = self._results
        done = results.guard(self._finish) if results.taken else None
        results.taken = None
        return done or []

    def _finish(self) -> list[Fingerprint]:
        from vllm.utils.gpu_sync_debug import gpu_sync_allowed

        with gpu_sync_allowed():
            return self._results.end(self._group)

    def _hook(self) -> None:
        from vllm.distributed import get_tp_group

        group, config, results = get_tp_group(), self._runner.vllm_config, self._results
        self._group = group.ranks[0]
        if group.world_size < 2:
            self._recorder.not_covered([RULE], "groups other than the tensor-parallel one")
            return
        for op in ("all_reduce", "all_gather"):
            # Compiled code calls the inner method. The outer one also sees a call that is skipped.
            name = f"_{op}_out_place" if config.compilation_config.mode else op
            if group.use_custom_op_call or not config.compilation_config.mode:
                wrapper = around(results.on_collective, op, group.unique_name)
                table.RESULTS.patch(group, **{name: wrapper})
        model = self._runner.get_model()
        if not config.compilation_config.mode:
            for name, layer in _split_layers(model, group.world_size):
                layer.register_forward_pre_hook(partial(results.split_layer, name))
        table.LOGITS.patch(model, results.guard.before(results.hidden))


def _split_layers(model: Any, ranks: int) -> list[tuple[str, Any]]:
    """The first projections of attention and of an MLP. A sum over ranks that gave them different
    tokens is the same on every rank, and wrong. Other column-parallel layers, and subclasses, may
    take an input of each rank's own."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear

    kinds = MergedColumnParallelLinear, QKVParallelLinear
    layers = model.named_modules()
    return [(name, each) for name, each in layers if type(each) in kinds and each.tp_size == ranks]
