"""What afd-plugin's synchronous connectors have in common: ranks, a control plane and an end."""

import weakref
from functools import partial
from typing import Any

from infersan.instrument.hooks import Guard, Row
from infersan.instrument.recorder import Recorder
from infersan.patches import Call, Patch, around

RULES = ["stage.sizes"]


def when_initialised(recorder: Recorder, connector: str, guard: Guard, follow: Call) -> None:
    """`follow` is given each instance of that "module:Class", once."""

    def initialise(call: Call, made: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_initialised = made.is_initialized
        result = call(made, *args, **kwargs)
        if not was_initialised:
            guard(follow, made)
        return result

    Row(connector, "init_afd_connector", RULES).on_import(recorder, around(initialise))


class Connection:
    """One initialised connector. Ranks are those of the AFD world, where FFN ranks come first."""

    def __init__(self, recorder: Recorder, guard: Guard, connector: Any, world: Any) -> None:
        from infersan.instrument.stages import StageLinks

        self.is_attention: bool = connector.afd_config.role == "attention"
        self.is_open = True
        self._role_rank: int = connector.role_rank
        self._senders: int = connector.attn_size
        self._declared: dict[int, int] = {}
        self._live = True
        size = connector.attn_size + connector.ffn_size
        self._links = StageLinks(
            recorder, world.get_group_store(), connector.world_rank, size, name="afd"
        )
        plane = connector.control_plane
        # An FFN rank's runner drops the warm-up flag before it updates the connector.
        name = "update_state_from_dp_metadata" if self.is_attention else "recv_dp_metadata_list"
        Patch(plane, name, guard.after(partial(self._published, weakref.proxy(plane.connector))))
        Patch(connector, "close", guard.before(self._closing))  # the store goes with the groups

    def sent(self, receiver: int, stage: int, tensor: Any) -> None:
        self._links.sent(receiver, stage, tensor, self._declared.get(stage), live=self._live)

    def sliced(self, sender: int, stage: int, rows: int) -> None:
        self._links.sliced(sender, stage, rows, live=self._live)

    def _published(self, connector: Any, received: Any, *_: Any, **__: Any) -> None:
        state = connector if self.is_attention else received
        self._live = not (state.is_warmup or state.is_graph_capturing)
        self._declared = {}
        for stage, metadata in state.dp_metadata_list.items() if self.is_attention else ():
            # There is one count for each data-parallel rank, which its workers share.
            counts = metadata.num_tokens_across_dp_cpu.flatten().tolist()
            if counts and self._senders % len(counts) == 0:
                self._declared[stage] = counts[self._role_rank * len(counts) // self._senders]

    def _closing(self) -> None:
        if self.is_open:
            self.is_open = False
            self._links.close()
