"""The routes of the HTTP API, by the view that they serve."""
