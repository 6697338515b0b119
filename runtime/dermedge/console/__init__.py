"""The clinician's console: its page, the HTTP API behind it, and that API's client."""
