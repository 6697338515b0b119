"""Classes by their full names."""

from collections.abc import Iterable, Mapping

from dermedge import names

# The codes of ISIC's challenges, HAM10000 and PAD-UFES-20.
_CODES = {
    "ack": "Actinic keratosis",
    "ak": "Actinic keratosis",
    "akiec": "Actinic keratosis or intraepithelial carcinoma",
    "bcc": "Basal cell carcinoma",
    "bkl": "Benign keratosis",
    "df": "Dermatofibroma",
    "mel": "Melanoma",
    "nev": "Nevus",
    "nv": "Melanocytic nevus",
    "scc": "Squamous cell carcinoma",
    "sek": "Seborrheic keratosis",
    "unk": "None of the others",
    "vasc": "Vascular lesion",
}


def full_names(classes: Iterable[str], own: Mapping[str, str]) -> dict[str, str]:
    """For each class, the name that `own` gives it, else that of its code, else itself."""
    known = _CODES | names.by_identity(own)
    return {name: names.resolve(name, known) for name in classes}


def by_full_name(typed: str, classes: Iterable[str], own: Mapping[str, str]) -> str | None:
    return next((name for name, full in full_names(classes, own).items() if names.among(typed, [full])), None)
