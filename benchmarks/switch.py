"""Takes infersan's hooks out of a running engine, and puts them back."""

from collections.abc import Collection

from infersan import patches


class Switch:
    def __init__(self) -> None:
        # Each with its hook, which nothing else holds while it is off.
        self._hooks = {patch: patch.hook() for patch in patches.applied()}

    def turn(self, on: bool, owners: Collection[object] = ()) -> None:
        """With `owners`, only the hooks on these go on."""
        patches.undo([patch for patch in self._hooks if patch.is_applied])
        for patch in self._hooks if on else ():
            if not owners or any(patch.owner() is owner for owner in owners):
                patch.apply()
