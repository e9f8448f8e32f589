"""Takes infersan's hooks out of a running engine, and puts them back."""

from infersan import patches


class Switch:
    def __init__(self) -> None:
        self._off: dict[patches.Patch, object] = {}  # each with its hook, which nothing else holds

    def turn(self, on: bool) -> None:
        if on:
            for patch in self._off:
                patch.apply()
            self._off = {}
        elif not self._off:
            self._off = {patch: patch.hook() for patch in patches.applied()}
            patches.undo([*self._off])
