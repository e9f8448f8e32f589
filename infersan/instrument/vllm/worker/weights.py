"""Samples a model's weights, so that two servers can tell whether they run the same ones."""

import zlib
from typing import Any

import torch

from infersan.instrument.vllm.scheduler.requests import host_bytes

_EMBEDDING_ROWS = 16


def sample(model: Any, config: Any) -> dict[str, str]:
    """Digests of rows that the first rank holds under any tensor-parallel size, each named for
    the settings under which two servers can compare it. Reads the device, so only for start-up."""
    if str(config.load_config.load_format) == "dummy":
        return {}
    digests = {}
    if embeddings := _weights(model, "VocabParallelEmbedding"):
        # Quantized versions of a model share its embedding, and signs survive a change of dtype.
        name, embedding = next(iter(embeddings.items()))
        digests[f"signs of {name}"] = _digest([torch.signbit(embedding[:_EMBEDDING_ROWS])])
    projections = [*_weights(model, "QKVParallelLinear").values()]
    parallel = config.parallel_config
    if (
        projections
        and not config.model_config.quantization
        and parallel.pipeline_parallel_size == 1
    ):
        first = projections[0]
        way = f"{len(projections)} projections, {first.dtype}, {first.device.type}"
        digests[way] = _digest([weight[0] for weight in projections])
    return digests


def _weights(model: Any, base: str) -> dict[str, Any]:
    found = {
        name: getattr(module, "weight", None)
        for name, module in model.named_modules()
        if any(cls.__name__ == base for cls in type(module).__mro__)
    }
    return {
        name.removesuffix(".base_layer"): weight  # under an adapter's wrapper
        for name, weight in found.items()
        if weight is not None and weight.ndim == 2 and weight.element_size() > 1 and len(weight)
    }


def _digest(tensors: list[Any]) -> str:
    return f"{zlib.crc32(host_bytes(torch.cat(tensors).cpu())):08x}"
