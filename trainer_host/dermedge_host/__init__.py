"""The dermedge host: trains bundles, aggregates updates and signs releases."""

import dermedge  # noqa: F401 - turns onnxruntime's telemetry off before anything can import it
