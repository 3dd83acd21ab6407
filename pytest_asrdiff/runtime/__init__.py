"""Synthesis and transcription: handles over backends, with a cache and workers between."""
