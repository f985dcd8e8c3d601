"""Refuses the host calls that `verify` could neither replace nor undo; see `debug.replaying`."""

from __future__ import annotations

from hotloop._fuse.capture.hints import HostHints
from hotloop._fuse.capture.result import DraftCall, ScriptTrace
from hotloop._fuse.host.rewinding import Bookmark
from hotloop._fuse.refusal import EffectError, RefusalError


def require_verifiable(script: ScriptTrace, hints: HostHints) -> None:
    before = [x for x in script.before if isinstance(x, DraftCall)]
    first = [*before, *script.after][0]
    try:
        if path := Bookmark.at(hints.objects.values()).lasting():
            raise _refusal(f"uses `{path}`, which verify=True would have to do twice", first)
    except EffectError as error:  # it is too large to copy
        raise _refusal(f"{error.what} by verify=True", first) from None
    for at, draft in enumerate(before):
        if draft.advances and draft.call.name == "next":
            raise _refusal("takes an item, which verify=True would have to do twice", draft)
        # What a function has done to a generator or a log isn't repeated, and would be missed.
        functions = (x.call for x in before[:at] if x.call.is_whole and x.call.is_opaque)
        if draft.uses_objects and not draft.call.is_whole and (call := next(functions, None)):
            what = f"uses the host's objects after {call.name}(), which verify=True can't follow"
            raise _refusal(what, draft)
    for draft in script.after:
        if draft.call.is_whole and draft.is_used:
            what = f"uses what {draft.call.name}() returns, which verify=True would need too early"
            raise _refusal(what, draft)


def _refusal(what: str, draft: DraftCall) -> RefusalError:
    remedy = "Move that use into a function that hotloop.host marks."
    return RefusalError(what, remedy, draft.call.place)
