"""Runs several things such that one failure does not hide the others."""

import traceback


def attempt_all(actions):
    """Calls each of these, which are given by name. It fails at the end if any has."""
    failed = []
    for name, action in actions.items():
        try:
            action()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    assert not failed, "; ".join(failed)
