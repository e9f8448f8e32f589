"""What afd-plugin's synchronous connectors have in common: ranks, a control plane and an end."""

import weakref
from typing import Any

from infersan.instrument.hooks import Guard, original
from infersan.instrument.recorder import Recorder

RULES = ["stage.sizes"]


class Connection:
    """One initialised connector. Ranks are those of the AFD world, where FFN ranks come first."""

    def __init__(self, monitor: Recorder, guard: Guard, connector: Any, world: Any) -> None:
        from infersan.instrument.stages import StageLinks

        self.is_attention: bool = connector.afd_config.role == "attention"
        self.is_open = True
        self._guard = guard
        self._role_rank: int = connector.role_rank
        self._senders: int = connector.attn_size
        self._declared: dict[int, int] = {}
        self._live = True
        size = connector.attn_size + connector.ffn_size
        self._links = StageLinks(
            monitor, world.get_group_store(), connector.world_rank, size, name="afd"
        )
        self._watch_control_plane(connector.control_plane)
        self._watch_close(connector)

    def sent(self, receiver: int, stage: int, tensor: Any) -> None:
        self._links.sent(receiver, stage, tensor, self._declared.get(stage), live=self._live)

    def sliced(self, sender: int, stage: int, rows: int) -> None:
        self._links.sliced(sender, stage, rows, live=self._live)

    def _watch_control_plane(self, plane: Any) -> None:
        # An FFN rank's runner drops the warm-up flag before it updates the connector.
        name = "update_state_from_dp_metadata" if self.is_attention else "recv_dp_metadata_list"
        method, connector = original(plane, name), weakref.proxy(plane.connector)

        def hook(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            self._guard(self._published, connector if self.is_attention else result)
            return result

        setattr(plane, name, hook)

    def _published(self, state: Any) -> None:
        self._live = not (state.is_warmup or state.is_graph_capturing)
        self._declared = {}
        for stage, metadata in state.dp_metadata_list.items() if self.is_attention else ():
            # There is one count for each data-parallel rank, which its workers share.
            counts = metadata.num_tokens_across_dp_cpu.flatten().tolist()
            if counts and self._senders % len(counts) == 0:
                self._declared[stage] = counts[self._role_rank * len(counts) // self._senders]

    def _watch_close(self, connector: Any) -> None:
        close = original(connector, "close")

        def hook() -> Any:
            if self.is_open:
                self.is_open = False
                self._guard(self._links.close)  # first, since the store goes with the groups
            return close()

        connector.close = hook
