"""Computes a prompt in place of loading it, if it arrives too late to keep the producer's lease.

NIXL's producer frees its blocks when the lease runs out, and through vLLM 0.34 tells nobody. The
decode server then reads whatever they hold. Once a request has arrived, heartbeats renew the lease.
"""

import time
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import pull_scheduler
from vllm.v1.request import RequestStatus

from infersan.catalog import Fix
from infersan.fixes import interventions
from infersan.fixes.patching import Hook
from infersan.fixes.vllm.support import probing

FIX = Fix(
    name="lapsed-lease",
    defect="A decode server reads blocks that NIXL's producer freed when its lease ran out",
    cost="A fallback: a prompt that arrives after two thirds of its lease is computed, not loaded",
    after_import=("vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler",),
    cures=(("transfer.lease", "a lease that runs out before the read, on both servers"),),
)
_SCHEDULER = pull_scheduler.NixlPullConnectorScheduler
_ARRIVE_BY, _IS_LATE = "infersan_arrive_by", "_infersan_is_late"
# A heartbeat is due every sixth of a lease, and the first may only start the handshake.
_SHARE_OF_LEASE = 2 / 3


def present() -> bool:
    """Whether a producer's offer says nothing of how long it holds."""
    producer = mock.MagicMock(_kv_lease_duration=30, _reqs_need_send={})
    request = mock.Mock(status=RequestStatus.FINISHED_LENGTH_CAPPED)
    request.kv_transfer_params = {"do_remote_decode": True}
    with mock.patch.object(pull_scheduler, "logger"):
        is_held, offer = _SCHEDULER.request_finished(producer, request, ([1],))
    probing.require(is_held, "was offered no blocks")
    return offer.get("remote_blocks_expiry_time") is None and _ARRIVE_BY not in offer


def hooks() -> list[Hook]:
    return [
        Hook(_SCHEDULER, "request_finished", after=_date),
        Hook(_SCHEDULER, "on_new_request", before=_note_arrival),
        Hook(_SCHEDULER, "get_num_new_matched_tokens", after=_decline),
    ]


def _date(result: tuple[bool, Any], producer: Any, *_: Any, **__: Any) -> None:
    is_held, offer = result
    if is_held and offer and offer.get("do_remote_prefill"):
        offer[_ARRIVE_BY] = time.time() + _SHARE_OF_LEASE * producer._kv_lease_duration


def _note_arrival(_consumer: Any, request: Any) -> None:
    deadline = (request.kv_transfer_params or {}).get(_ARRIVE_BY)
    if isinstance(deadline, int | float) and time.time() > deadline:  # a client can send anything
        setattr(request, _IS_LATE, True)


def _decline(offer: Any, _consumer: Any, request: Any, *_: Any, **__: Any) -> Any:
    """As after a local hit of the whole prompt, the producer is still told to free its blocks."""
    if not getattr(request, _IS_LATE, False):
        return None
    interventions.count(FIX, when=lambda: offer[0], per=request)
    return 0, False
