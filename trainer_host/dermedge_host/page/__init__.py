"""The read-only fleet page, with /metrics and /healthz."""
