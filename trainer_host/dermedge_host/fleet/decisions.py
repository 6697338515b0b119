"""What only the operator decides: which classes spread, their names and marks, what is admitted, and the key."""

from collections.abc import Sequence

from dermedge import names
from dermedge_host.errors import FleetError
from dermedge_host.fleet import audit, keys
from dermedge_host.fleet.state import HostState


def approve(state: HostState, name: str) -> None:
    with state.db.transaction():
        name = _pick(name, state.proposed(), "no new class {} waits for approval (waiting: {})")
        state.db.insert("approved_classes", name=name)
        audit.note(state.db, "approve", name=name)
        state.note_change()


def mark(state: HostState, name: str, benign: bool) -> None:
    with state.db.transaction():
        name = _pick(name, [*state.classes(), *state.proposed()], "there is no class {} (there are: {})")
        state.db.insert("marks", identity=names.identity(name), name=name, benign=benign)
        audit.note(state.db, "mark", name=name, benign=benign)
        state.note_change(restart=True)


def retire(state: HostState, name: str) -> None:
    """Let the upcoming base serve without a class."""
    with state.db.transaction():
        missing = (state.upcoming() or {}).get("missing", [])
        name = _pick(name, missing, "no published bundle waits for a class {} (missing: {})")
        state.db.insert("retired_classes", name=name)
        audit.note(state.db, "retire", name=name)
        state.note_change()


def rotate(state: HostState) -> str:
    """The new public key."""
    old = state.public_key
    keys.rotate(state.folder)
    audit.note(state.db, "rotate", old=old, new=state.public_key)
    return state.public_key


def rename(state: HostState, old: str, new: str, merge: bool = False) -> None:
    """From now on, `old` means `new` on every device. With `merge`, both may be classes."""
    with state.db.transaction():
        old, new, classes = names.checked(old), names.checked(new), [*state.classes(), *state.proposed()]
        if names.positions([old, new], classes) == [-1, -1] and names.identity(old) not in state.aliases:
            raise FleetError(f"neither {old!r} nor {new!r} is a class ({', '.join(classes) or 'there are none yet'})")
        if names.identity(old) != names.identity(new):
            if names.identity(names.resolve(new, state.aliases)) != names.identity(old):  # else it undoes a renaming
                new = names.resolve(new, state.aliases)
            new = next((name for name in classes if names.identity(name) == names.identity(new)), new)
            if not merge and -1 not in names.positions([old, new], state.classes()):
                raise FleetError(f"{old!r} and {new!r} are both classes; to make them one, repeat with --merge")
        merged = [name for name in (old, new) if names.among(name, state.classes())] or [old]
        benign = all(names.among(name, state.base().head.benign) for name in merged)
        for alias, name in state.aliases.items():
            if names.identity(name) == names.identity(old):
                state.db.insert("aliases", identity=alias, name=new)
        state.db.insert("aliases", identity=names.identity(old), name=new)
        state.base()  # fails, and so undoes all this, if too few classes are left
        if names.identity(old) != names.identity(new):
            _carry_mark(state, old, new, benign)
        audit.note(state.db, "rename", old=old, new=new)
        state.note_change(restart=True)


def admit(state: HostState, modality: str) -> None:
    with state.db.transaction():
        head = state.base().scope.modality
        name = _pick(modality, head.classes if head else [], "the bundle knows no modality {} (it knows: {})")
        state.db.insert("admitted_modalities", name=name)
        audit.note(state.db, "admit", modality=name)
        state.note_change()


def _carry_mark(state: HostState, old: str, new: str, benign: bool) -> None:
    identities = names.identity(old), names.identity(new)
    marked = state.db.one("SELECT 1 FROM marks WHERE identity IN (?, ?)", *identities)
    state.db.query("DELETE FROM marks WHERE identity IN (?, ?)", *identities)
    if marked or (not benign and names.among(new, state.base().head.benign)):
        state.db.insert("marks", identity=identities[1], name=new, benign=benign)


def _pick(name: str, choices: Sequence[str], complaint: str) -> str:
    (position,) = names.positions([name], choices)
    if position < 0:
        raise FleetError(complaint.format(repr(name), ", ".join(choices) or "none"))
    return choices[position]
