"""Takes infersan's hooks out of a running engine, and puts them back."""

from infersan import patches


class Switch:
    def __init__(self) -> None:
        # Each with its hook, which nothing else holds while it is off.
        self._hooks = {patch: patch.hook() for patch in patches.applied()}

    def turn(self, on: bool) -> None:
        patches.undo([patch for patch in self._hooks if patch.is_applied])
        for patch in self._hooks if on else ():
            patch.apply()
