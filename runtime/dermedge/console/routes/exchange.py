"""Cases out, and pathology results in."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from flask import Flask, Response, request

from dermedge.console.wire import Strict, json, query
from dermedge.errors import UnknownCaseError
from dermedge.store.case import Case

if TYPE_CHECKING:
    from dermedge.daemon import Daemon


class _Export(Strict):
    dicom: bool = False
    identified: bool = False


def add_to(app: Flask, daemon: "Daemon") -> None:
    device = daemon.device

    def with_images() -> Iterator[tuple[Case, bytes]]:
        for case in device.cases.every():
            with suppress(UnknownCaseError):  # erased meanwhile
                label = case.label and device.model and device.model.head.resolve(case.label)
                yield msgspec.structs.replace(case, label=label or case.label), device.cases.image(case.number)

    @app.get("/v1/export")
    def export_cases() -> Response:
        from dermedge import export

        wanted = query(_Export)
        archive = export.archive(with_images(), export.secret(device.db), wanted.dicom, wanted.identified)
        saved_as = f'attachment; filename="dermedge-{"dicom" if wanted.dicom else "cases"}.tar"'
        return Response(archive, mimetype="application/x-tar", headers={"Content-Disposition": saved_as})

    @app.post("/v1/pathology")
    def import_pathology() -> Response:
        from dermedge import pathology

        request.max_content_length = pathology.MAX_BYTES
        results = pathology.read(request.get_data())
        pairs = pathology.match(results, device.cases.every(), lambda typed: device.class_name(typed, False))
        with device.db.transaction():
            for number, result in pairs:
                device.label(number, result.label, basis="histopathology", labeller=result.labeller or "")
        return json({"labelled": [number for number, _ in pairs]})
