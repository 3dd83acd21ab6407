"""The report: its model, its builder, and a renderer for each output format."""
