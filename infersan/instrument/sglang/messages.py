"""What a message to SGLang's scheduler may do, going by the name of its type."""

import re
from functools import cache
from typing import NamedTuple

_WORK = "^(Batch)?Tokenized|^AbortReq"
_UPDATES = "UpdateWeight|WeightUpdate|CheckWeights"  # the last can fill the model with noise
_MAY_UPDATE = f"{_UPDATES}|ResumeMemory|Rpc"


class Kind(NamedTuple):
    is_work: bool  # a client's request, or its abort
    is_harmless: bool  # it leaves alone what the model computes, and its memory
    loads: bool  # it loads or discards weights
    may_set: bool  # weights may be set at this time, by ways that are not seen
    may_move: bool  # tensors that a graph reads may get new addresses
    updates: bool  # later answers may come from other weights
    renews: bool  # it usually comes with new weights, which are to be audited at once


_PATTERNS = {
    "is_work": _WORK,
    # SGLang sends itself `FreezeGC` once it is up, while the first requests are being audited.
    "is_harmless": f"{_WORK}|^(Get|List|OpenSession|CloseSession|FreezeGC|ConfigureLogging)",
    "loads": f"{_UPDATES}|MemoryOccupation",
    "may_set": "Flush|Generation|LoRA|Rpc|Elastic|PdRole|SetInternalState",
    "may_move": "Weight",
    "updates": _MAY_UPDATE,
    "renews": f"{_MAY_UPDATE}|^FlushCache|^PauseGeneration",
}


def kind(message: object) -> Kind:
    return _kind(type(message).__name__)


@cache
def _kind(name: str) -> Kind:
    return Kind(**{field: bool(re.search(its, name)) for field, its in _PATTERNS.items()})
