"""From an image to a verdict."""
