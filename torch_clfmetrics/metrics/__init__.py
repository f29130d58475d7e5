"""The public metric classes, by family."""
