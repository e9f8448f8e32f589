"""Defects that only the device's tensors show. They work on a CPU and on a GPU, without a sync.

Most strike in the step in which the victim is at `POSITION`.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from lab.engines.versions import VLLM
from lab.faults import named, patch, strikes
from lab.faults.worker import V1, V2, Rows

POSITION = 104
TOP_K = 16


class Step(Rows):
    """The step that a runner is at, with the block tables that each request came with."""

    def __init__(self, runner: Any, tables: dict[str, list[list[int]]], victim: str) -> None:
        super().__init__(runner)
        self.tables, self.victim = tables, victim
        self.row = 0  # the victim's, which is also its token while all rows decode
        self.rows = 0
        self.slots: Any = None  # of the last cache group
        self.lengths: Any = None

    def block_of(self, name: str, entry: int, group: int = -1) -> int:
        return self.tables[named(self.tables, name)][group][entry]

    def slot_of(self, name: str, position: int) -> int:
        size = self.runner.cache_config.block_size
        return self.block_of(name, position // size) * size + position % size


def _inject(
    name: str,
    early: Callable[[Step], None] | None = None,
    late: Callable[[Step], None] | None = None,
    pads: bool = False,
) -> None:
    """`early` runs once the runner has taken the step in, and `late` once it has mapped slots."""
    tables: dict[str, list[list[int]]] = {}
    struck: list[Step] = []

    def on_update(update: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        result, cached = update(*args, **kwargs), args[0].scheduled_cached_reqs
        struck.clear()
        for new in args[0].scheduled_new_reqs:
            tables[new.req_id] = [list(table) for table in new.block_ids]
        for request in args[0].finished_req_ids:
            tables.pop(request, None)
        victim = named(cached.req_ids)
        there = victim and cached.num_computed_tokens[cached.req_ids.index(victim)] == POSITION
        if victim and there and strikes(name):
            struck.append(Step(runner, tables, victim))
            if early:
                early(struck[0])
        return result

    def padded(shape: Any, rows: int) -> Any:
        """Graphs pad a batch of three to four. Without them, this does."""
        if not (pads and struck) or shape.num_tokens > rows:
            return shape
        return dataclasses.replace(shape, num_tokens=rows + 1, num_reqs=rows + 1)

    def strike(requests: list[str], slots: Any, lengths: Any) -> None:
        if late and struck:
            step = struck.pop()
            step.row, step.rows = requests.index(step.victim), len(requests)
            step.slots, step.lengths = slots, lengths
            late(step)

    patch(f"{V2}.update_requests")(on_update)

    @patch("vllm.v1.worker.gpu.model_runner:dispatch_cg_and_sync_dp")
    def _(dispatch: Any, _: Any, args: Any, kwargs: Any) -> Any:
        shape, *rest = dispatch(*args, **kwargs)
        return padded(shape, args[1]), *rest

    @patch(f"{V2}.prepare_attn")
    def _(prepare: Any, _: Any, args: Any, kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        strike(args[0].req_ids, prepared[1][-1], args[0].seq_lens)
        return prepared

    if VLLM > (0, 32):
        return
    patch(f"{V1}._update_states")(on_update)

    @patch(f"{V1}._determine_batch_execution_and_padding")
    def _(decide: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        mode, shape, *rest = decide(*args, **kwargs)
        return mode, padded(shape, runner.input_batch.num_reqs), *rest

    @patch(f"{V1}._get_slot_mappings")
    def _(map_slots: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        slots = map_slots(*args, **kwargs)
        strike(runner.input_batch.req_ids, [*slots[0].values()][-1], runner.seq_lens)
        return slots


def padding_write() -> None:
    """A padding row's slot is one of the victim's prompt."""

    def damage(step: Step) -> None:
        step.slots[step.rows : step.rows + 1].fill_(step.slot_of("victim", 99))

    _inject("padding_write", late=damage, pads=True)


def negative_length() -> None:
    """A padding row has the length -1."""

    def damage(step: Step) -> None:
        step.lengths[step.rows : step.rows + 1].fill_(-1)

    _inject("negative_length", late=damage, pads=True)


def dummy_write(slot: int) -> None:
    """The next dummy batch, as an idle data-parallel rank runs it, ends with a real slot."""

    def on_dummy(dummy_run: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        result = dummy_run(*args, **kwargs)
        if strikes("dummy_write"):
            if Rows(runner).v2:
                runner.block_tables.slot_mappings[-1, :1].fill_(slot)
            else:
                runner.input_batch.block_table[-1].slot_mapping.gpu[:1].fill_(slot)
        return result

    patch(f"{V2}._dummy_run")(on_dummy)
    if VLLM <= (0, 32):
        patch(f"{V1}._dummy_run")(on_dummy)


def stale_dummy_tables() -> None:
    """A dummy batch keeps the block tables of the last real one, and so writes its recurrent state.
    This undoes a fix in the V2 runner."""

    @patch("vllm.v1.worker.gpu.block_table:BlockTables.get_dummy_block_tables")
    def _(clear: Any, tables: Any, args: Any, kwargs: Any) -> Any:
        if not strikes("stale_dummy_tables"):
            return clear(*args, **kwargs)
        return tuple(table[: args[0]] for table in tables.input_block_tables)


def stale_padding_table() -> None:
    """A row that becomes padding keeps its block tables. The V2 runner zeroes them."""

    @patch("vllm.v1.worker.gpu.block_table:BlockTables.gather_block_tables")
    def _(gather: Any, tables: Any, args: Any, kwargs: Any) -> Any:
        before, rows = [table.clone() for table in tables.input_block_tables], len(args[0])
        gathered = gather(*args, **kwargs)
        if len(gathered[0]) > rows and strikes("stale_padding_table"):
            for table, old in zip(gathered, before, strict=True):
                table[rows:] = old[rows : len(table)]
        return gathered


def stale_draft_tables() -> None:
    """In a dummy batch, the drafter maps its slots by the tables of requests that have left. This
    undoes a fix in the V2 runner."""

    @patch("vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator._copy_request_inputs")
    def _(copy: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("dummy_run") and strikes("stale_draft_tables"):
            kwargs = {**kwargs, "dummy_run": False}
        return copy(*args, **kwargs)


def dead_check(after: int) -> None:
    """No defect of the engine's: after so many launches, self-tests included, infersan's own check
    does nothing."""
    launches = itertools.count()

    def on_launch(launch: Any, _: Any, args: Any, kwargs: Any) -> None:
        if next(launches) < after:
            launch(*args, **kwargs)

    patch("infersan.instrument.kernels.step_check_reference:Reference.launch")(on_launch)
    patch("infersan.instrument.kernels.step_check_kernel:Kernel.launch")(on_launch)


def wrong_slot() -> None:
    """The victim's token is written into its neighbour's prompt."""

    def damage(step: Step) -> None:
        step.slots[step.row : step.row + 1].fill_(step.slot_of("neighbour", 40))

    _inject("wrong_slot", late=damage)


def device_position() -> None:
    """The device's count of the victim's tokens falls behind, and no host value shows it."""

    def rewind(step: Step) -> None:
        if step.v2:
            row = step.of("victim")
            step.runner.req_states.num_computed_tokens.gpu[row : row + 1].sub_(3)

    def shift(step: Step) -> None:
        if not step.v2:  # which sends the host's count again on every step
            for values in (step.runner.positions, step.lengths, step.slots):
                values[step.row : step.row + 1].sub_(3)

    _inject("device_position", rewind, shift)


def nan_in_cache(entry: int = 3) -> None:
    """One of the victim's blocks in the last cache group turns to NaN, in one layer."""

    def damage(step: Step) -> None:
        runner = step.runner
        name = runner.kv_cache_config.kv_cache_groups[-1].layer_names[0]
        cache = runner.compilation_config.static_forward_context[name].kv_cache
        table = step.tables[step.victim][-1]
        for part in cache if isinstance(cache, tuple | list) else [cache]:
            blocks = part.unflatten(0, (runner.kv_cache_config.num_blocks, -1))
            blocks[table[min(entry, len(table) - 1)]].fill_(torch.nan)

    _inject("nan_in_cache", damage)


def indexer(ratio: int = 1, *, sharded: bool = False) -> None:
    """Gives the model an instance of vLLM's `SparseAttnIndexer` class, and fills its buffer with
    each token's latest entries. Its kernels do not run, and attention does not read the buffer.

    With `sharded`, each tensor-parallel rank keeps its share of the prefill tokens as ShardQ does.
    Call it before the engine starts.
    """
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

    runners = []

    def on_load(load: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        layer = object.__new__(SparseAttnIndexer)
        torch.nn.Module.__init__(layer)
        layer.topk_tokens, layer.compress_ratio = TOP_K, ratio
        size = runner.max_num_tokens, TOP_K
        layer.topk_indices_buffer = torch.full(size, 1 << 30, device=runner.device).int()
        runner.get_model().lab_indexer = layer
        runners.append(runner)
        return result

    patch(f"{V2}.load_model")(on_load)
    if VLLM <= (0, 32):
        patch("vllm.v1.worker.cpu_model_runner:CPUModelRunner.load_model")(on_load)
        patch(f"{V1}.load_model")(on_load)

    @patch("vllm.model_executor.layers.logits_processor:LogitsProcessor.forward")
    def _(forward: Any, _: Any, args: Any, kwargs: Any) -> Any:
        runner = runners[-1]
        positions = getattr(runner, "input_buffers", runner).positions
        buffer = runner.get_model().lab_indexer.topk_indices_buffer
        back = torch.arange(1, TOP_K + 1, device=buffer.device)
        buffer.copy_((((positions + 1) // ratio)[:, None] - back).clamp(min=-1))
        if sharded:
            _keep_share(runner, buffer)
        while _dangling:
            row = _dangling.pop()
            buffer[row, :1].add_(1)
        return forward(*args, **kwargs)


def _keep_share(runner: Any, buffer: Any) -> None:
    from vllm.v1.attention.ops.shardq import ShardQSplit, zigzag_split

    counts = runner.input_buffers.query_start_loc.diff().cpu().numpy()
    decodes, prefills = int((counts == 1).sum()), counts[counts > 1]
    if prefills.sum() >= runner.vllm_config.attention_config.sparse_mla_shard_q_min_tokens:
        shares = zigzag_split(prefills, runner.parallel_config.tensor_parallel_size)
        own = ShardQSplit(decodes, *shares).local_token_ids + decodes
        buffer[decodes : decodes + len(own)] = buffer[torch.from_numpy(own)]


_dangling: list[int] = []


def dangling_index() -> None:
    """With `indexer`: the victim selects the entry just past its own, as of a rejected draft."""
    _inject("dangling_index", late=lambda step: _dangling.append(step.row))


def whole_block_reads() -> None:
    """No defect of the engine's: the lab's attention takes a row's last block whole and gives the
    unused entries a weight of zero, as tiled kernels do. Call it before the engine starts."""

    @patch("vllm.v1.attention.backends.cpu_attn:ops.cpu_attention_with_kv_cache")
    def _(attend: Any, _: Any, args: Any, kwargs: Any) -> Any:
        attend(*args, **kwargs)
        values, edges = kwargs["value_cache"], kwargs["query_start_loc"].tolist()
        for row, length in enumerate(kwargs["seq_lens"].tolist()):
            entry, used = divmod(length - 1, values.shape[2])
            unused = values[kwargs["block_table"][row, entry], :, used + 1 :]
            kwargs["output"][edges[row] : edges[row + 1]] += (0 * unused).sum()
