"""Public reports of corruption and hangs whose cause is known. The summaries are model-written."""

from typing import NamedTuple


class Report(NamedTuple):
    url: str  # empty for a kind of fault that has no one report
    defect: str
    obstacle: str = ""  # why it has no case


_VLLM = "https://github.com/vllm-project/vllm"
_ASCEND, _AFD = f"{_VLLM}-ascend", "https://github.com/vllm-project/afd-plugin"
_SGLANG = "https://github.com/sgl-project/sglang"

REPORTS = {
    1: Report(f"{_VLLM}/pull/32118", "A new Mamba row runs as a decode"),
    2: Report(f"{_VLLM}/issues/51562", "A new GDN row runs as a decode"),
    3: Report(f"{_VLLM}/pull/55178", "Draft placeholders enter a state"),
    5: Report(f"{_VLLM}/pull/51113", "A mid-block state is cached as a block's"),
    6: Report(f"{_VLLM}/pull/54076", "Chunks follow the wrong group's block size"),
    9: Report(f"{_VLLM}/issues/57580", "Preemption leaves unwritten blocks cached"),
    10: Report(f"{_VLLM}/issues/44701", "A salt hashes like an adapter's name"),
    11: Report(f"{_VLLM}/issues/30931", "A reloaded adapter hits its old KV"),
    12: Report(f"{_VLLM}/issues/56655", "The embedding mask is not hashed"),
    15: Report(f"{_SGLANG}/issues/24638", "A cache key collides with an adapter's"),
    16: Report(f"{_VLLM}/pull/39444", "A dummy step writes the null block"),
    18: Report(
        f"{_VLLM}/pull/56734",
        "Dummy drafts overwrite the drafter's KV",
        "It needs two GPUs and a trained drafter, and changes no token.",
    ),
    19: Report(f"{_ASCEND}/pull/15417", "Dummy slots are cleared too late"),
    21: Report(f"{_VLLM}/pull/35219", "A reused block's old bytes read as NaN"),
    22: Report(f"{_VLLM}/pull/57158", "Capture leaves NaN in the null block"),
    23: Report(
        f"{_VLLM}/pull/38148",
        "An FP4 scale's padding leaks NaN",
        "Its FP4 kernels need a Blackwell GPU.",
    ),
    24: Report(f"{_VLLM}/issues/49918", "A short prompt replays a decode graph"),
    26: Report(f"{_VLLM}/pull/52492", "A host branch is frozen at capture"),
    27: Report(f"{_VLLM}/issues/55336", "The workspace moves after capture"),
    28: Report(f"{_VLLM}/issues/48312", "A reload moves tensors under a graph"),
    29: Report(f"{_SGLANG}/pull/32555", "A graph reads a buffer's stale end"),
    30: Report(f"{_VLLM}/pull/53919", "Accepted counts land in moved rows"),
    32: Report(f"{_VLLM}/issues/52234", "A failed receive counts as done"),
    33: Report(f"{_VLLM}/issues/52234", "The producer recycles offered blocks"),
    35: Report(f"{_VLLM}/pull/45357", "A load lands where a step still writes"),
    36: Report(f"{_VLLM}/pull/48481", "Zeroing wipes a finished load"),
    37: Report(f"{_VLLM}/pull/46278", "An offload does not wait for compute"),
    38: Report(f"{_VLLM}/issues/49250", "A rejected load rewinds only the host"),
    40: Report(f"{_SGLANG}/pull/22811", "An accessor skips its layer's wait"),
    41: Report(f"{_SGLANG}/issues/17085", "A side buffer is not restored"),
    42: Report(f"{_SGLANG}/pull/35049", "An abort frees pages under a write"),
    43: Report(f"{_AFD}/issues/428", "Unequal stages are cut in halves"),
    45: Report(f"{_AFD}/issues/261", "The FFN side replays a graph for a prefill"),
    46: Report(f"{_VLLM}/pull/50685", "Shards of different tokens are summed"),
    47: Report(f"{_VLLM}/pull/44954", "One rank skips the drafter's collectives"),
    48: Report(f"{_SGLANG}/pull/26923", "Local cache state skips an all-reduce"),
    49: Report(f"{_VLLM}/pull/57104", "Parked loads block the queue for ever"),
    51: Report(f"{_VLLM}/pull/25279", "A pinned buffer changes before its copy"),
    52: Report(f"{_VLLM}/issues/43894", "An allowed-token mask stays in its row"),
    54: Report(f"{_VLLM}/issues/47724", "Routing points at a rotated adapter slot"),
    56: Report(f"{_VLLM}/pull/28783", "Sleep discards tensors that no reload restores"),
    57: Report(f"{_VLLM}/pull/48762", "The cache outlives a weight update"),
    70: Report(f"{_SGLANG}/pull/22549", "A streamed delta is sliced twice"),
    71: Report("https://github.com/flagos-ai/vllm-plugin-FL/pull/382", "No KV is ever stored"),
    80: Report("", "Attention reads a neighbour's block"),
    81: Report("", "A row is fed a neighbour's token"),
    82: Report("", "A row gets a neighbour's sample"),
    83: Report(f"{_VLLM}-metal/pull/629", "Noise of zero lets a masked token win"),
    84: Report("", "Drafts are verified without their grammar's mask"),
    85: Report("", "A weight that is never loaded goes unnoticed"),
    100: Report(f"{_VLLM}/pull/16311", "Queries and keys are normalised across heads"),
    101: Report(f"{_VLLM}/issues/51063", "A checkpoint's own output head is discarded"),
    102: Report("https://github.com/HabanaAI/vllm-fork/pull/1175", "A prefill is not causal"),
    110: Report(f"{_VLLM}/pull/941", "Rotary pairs are formed in the wrong style"),
    111: Report(f"{_VLLM}/pull/9503", "`rope_theta` is not read"),
    112: Report(f"{_VLLM}/pull/48623", "YaRN ignores `mscale` and `mscale_all_dim`"),
    113: Report(f"{_VLLM}/pull/21863", "Full layers get the sliding window"),
    114: Report(f"{_VLLM}/pull/36637", "`scale_attn_weights` is ignored"),
    115: Report(f"{_VLLM}/pull/23178", "The embedding loses its scale"),
    116: Report(f"{_VLLM}/pull/52158", "`logits_scaling` is not applied"),
    117: Report(f"{_VLLM}/issues/3411", "GELU is exact where it should be approximate"),
    118: Report("https://github.com/intel/ipex-llm/pull/9529", "A norm's epsilon is fixed"),
    119: Report(f"{_VLLM}/pull/24132", "`routed_scaling_factor` is applied twice"),
    120: Report(f"{_VLLM}/pull/12002", "The router's bias enters the experts' weights"),
    121: Report(f"{_VLLM}/pull/13474", "A group of experts is ranked by its best one"),
    122: Report(f"{_VLLM}/pull/28942", "The shared expert reads an overwritten input"),
    123: Report(f"{_VLLM}/pull/39666", "Biases are not loaded"),
    124: Report(f"{_VLLM}/pull/6909", "`use_rslora` is ignored"),
}
