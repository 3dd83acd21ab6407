"""Flags and `[tool.asrdiff]`, parsed and merged into one `Settings`."""
