"""Readers for manifests, data set layouts, transcript files, text corpora and baseline files."""
