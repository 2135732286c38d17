"""Keeps objects usable in a forked child, which has its parent's memory but none of its threads."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

T = TypeVar("T")

_resets: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_locks: WeakSet[threading.Lock] = WeakSet()
_locks_guard = threading.Lock()
_held: list[threading.Lock] = []
_has_hooks = False


def reset_in_child(owner: T, reset: Callable[[T], object]) -> None:
    """Have `reset(owner)` called in every forked child, for as long as `owner` exists."""
    _register_hooks()
    _resets[owner] = reset


def hold_during_fork(lock: threading.Lock) -> None:
    """Make every fork wait for `lock`, so that no child is made in the middle of its work."""
    _register_hooks()
    with _locks_guard:
        _locks.add(lock)


def _register_hooks() -> None:
    """Register with the interpreter on first use, because an import must change nothing."""
    global _has_hooks
    if _has_hooks:
        return
    with _locks_guard:
        if not _has_hooks and hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_reset_child
            )
        _has_hooks = True


def _acquire_locks() -> None:
    _locks_guard.acquire()
    _held.append(_locks_guard)
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _release_locks() -> None:
    held = _held.copy()
    _held.clear()
    for lock in reversed(held):
        lock.release()


def _reset_child() -> None:
    _release_locks()
    for owner, reset in list(_resets.items()):
        reset(owner)
