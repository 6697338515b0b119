"""Requests to typed values, and values to responses."""

from typing import Any, TypeVar

import msgspec
from flask import Response, request

Value = TypeVar("Value")


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


def query(kind: type[Value]) -> Value:
    return msgspec.convert(request.args.to_dict(), kind, strict=False)


def body(kind: type[Value]) -> Value:
    request.max_content_length = 100_000
    return msgspec.json.decode(request.get_data(), type=kind)


def json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value) + b"\n", status, mimetype="application/json")
