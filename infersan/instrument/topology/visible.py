"""Which GPUs CUDA_VISIBLE_DEVICES leaves to a process, and in what order."""

from infersan.instrument.topology.links import Topology, TopologyError, bare_uuid


def visible(topology: Topology, value: str | None) -> list[int]:
    """Takes CUDA's numbers for nvidia-smi's, which holds under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    if value is None:
        return list(topology.gpus)
    gpus = [_gpu(topology, word.strip()) for word in value.split(",") if word.strip()]
    if not gpus:
        raise TopologyError("CUDA_VISIBLE_DEVICES is empty, which hides every GPU")
    if len(set(gpus)) < len(gpus):
        raise TopologyError("CUDA_VISIBLE_DEVICES names a GPU twice")
    return gpus


def _gpu(topology: Topology, word: str) -> int:
    if word.startswith("GPU-"):  # CUDA accepts any unique start of a UUID
        found = [gpu for uuid, gpu in topology.uuids.items() if uuid.startswith(bare_uuid(word))]
    else:
        found = [gpu for gpu in topology.gpus if str(gpu) == word]
    if len(found) != 1 or found[0] not in topology.gpus:
        raise TopologyError(f"CUDA_VISIBLE_DEVICES has {word!r}, which is no GPU of the matrix")
    return found[0]
