"""Published bundles, with the features of their validation images."""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dermedge import names
from dermedge.arrays import Array
from dermedge.bundle import Bundle
from dermedge.learning.calibration import recalibrated
from dermedge.learning.examples import Examples
from dermedge.store.database import Database
from dermedge_host.errors import FleetError
from dermedge_host.fleet.renaming import renamed


class Bases:
    def __init__(self, db: Database) -> None:
        self._db = db

    @property
    def aliases(self) -> Mapping[str, str]:
        return dict(self._db.query("SELECT identity, name FROM aliases ORDER BY identity"))

    def put(self, bundle: Bundle, validation: Examples, former_features: Array | None = None) -> str:
        self._db.insert(
            "bases",
            manifest=(manifest := self._db.put_bundle(bundle)),
            shape=json.dumps([bundle.trunks, bundle.width, len(bundle.members)]),
            labels=json.dumps(validation.labels),
            lesions=json.dumps([*validation.lesions]),
            features=validation.features.astype("<f4").tobytes(),
            former_features=None if former_features is None else former_features.astype("<f4").tobytes(),
        )
        return manifest

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Features and members, by trunks."""
        found = (json.loads(shape) for (shape,) in self._db.query("SELECT shape FROM bases"))
        return {trunks: (features, members) for trunks, features, members in found}

    def trunks(self, manifest: str | None) -> str | None:
        return json.loads(self._db.one("SELECT shape FROM bases WHERE manifest = ?", manifest) or "[null]")[0]

    def bundle(self, manifest: str) -> Bundle:
        """With the operator's names, marks and admissions."""
        bundle = self._db.bundle(manifest)
        more = [name for (name,) in self._db.query("SELECT name FROM admitted_modalities ORDER BY name")]
        scope = replace(bundle.scope, admitted=names.distinct([*bundle.scope.admitted, *more]))
        head = renamed(bundle.space, bundle.head, self.aliases)
        if len(head.classes) < 2:
            raise FleetError("that would merge all of the bundle's classes into one")
        marks = dict(self._db.query("SELECT name, benign FROM marks ORDER BY identity"))
        malignant = [name for name in marks if not marks[name] and names.among(name, head.benign)]
        benign = names.distinct(
            name for name in [*head.benign, *filter(marks.get, marks)] if not names.among(name, malignant)
        )
        if benign != head.benign:
            # The bundle's threshold was not set on a class that it took for benign.
            head = replace(head, benign=benign, unproven=names.distinct([*head.unproven, *malignant]))
            head = recalibrated(bundle.space, head, self.validation(manifest, bundle.width))
        return replace(bundle, head=head, scope=scope)

    def validation(self, manifest: str, width: int, former: bool = False) -> Examples:
        column, aliases = "former_features" if former else "features", self.aliases
        ((labels, lesions, data),) = self._db.query(
            f"SELECT labels, lesions, {column} FROM bases WHERE manifest = ?", manifest
        )
        labels = [names.resolve(label, aliases) for label in json.loads(labels)]
        return Examples(np.frombuffer(data, "<f4").reshape(-1, width), labels, json.loads(lesions))
