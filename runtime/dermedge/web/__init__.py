"""Serving a Flask app safely: what the device's console and the host's page share."""
