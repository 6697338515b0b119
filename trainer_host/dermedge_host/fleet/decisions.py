"""What only the operator decides: which classes spread, what they are called, and which modalities are admitted."""

from collections.abc import Sequence

from dermedge import names
from dermedge_host.errors import FleetError
from dermedge_host.fleet.state import HostState


def approve(state: HostState, name: str) -> None:
    with state.db.transaction():
        name = _pick(name, state.proposed(), "no new class {} waits for approval (waiting: {})")
        state.db.insert("approved_classes", name=name)
        state.note_change()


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
        for alias, name in state.aliases.items():
            if names.identity(name) == names.identity(old):
                state.db.insert("aliases", identity=alias, name=new)
        state.db.insert("aliases", identity=names.identity(old), name=new)
        state.base()  # fails, and so undoes all this, if too few classes are left
        state.note_change(restart=True)


def admit(state: HostState, modality: str) -> None:
    with state.db.transaction():
        head = state.base().scope.modality
        name = _pick(modality, head.classes if head else [], "the bundle knows no modality {} (it knows: {})")
        state.db.insert("admitted_modalities", name=name)
        state.note_change()


def _pick(name: str, choices: Sequence[str], complaint: str) -> str:
    (position,) = names.positions([name], choices)
    if position < 0:
        raise FleetError(complaint.format(repr(name), ", ".join(choices) or "none"))
    return choices[position]
