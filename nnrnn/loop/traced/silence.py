"""Mutes a step's `print` and `breakpoint` while it is checked, so that only real steps run them."""

import sys
import threading
from typing import Any


class Silence:
    """Inside a `with` block, it takes the place of standard output and of `breakpoint`.

    It mutes one thread, unless a debugger has stopped that thread. Threads may overlap: a `Silence`
    that another one has covered stays where it is, and lets everything through.
    """

    def __enter__(self) -> None:
        self._stream, self._hook = sys.stdout, sys.breakpointhook
        self._thread, self._debugger = threading.get_ident(), sys.gettrace()
        sys.stdout = sys.breakpointhook = self

    def __exit__(self, *exception: object) -> None:
        self._thread = 0
        if sys.stdout is self:
            sys.stdout = self._stream
        if sys.breakpointhook is self:
            sys.breakpointhook = self._hook

    def _is_muted(self) -> bool:
        return threading.get_ident() == self._thread and sys.gettrace() is self._debugger

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._is_muted() else self._hook(*args, **kwargs)

    def write(self, text: str) -> int:
        return len(text) if self._is_muted() or not self._stream else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
