"""Comparison of parsed report.json files."""


def remove_timings(report):
    """Return `report` without `speeds`, which varies between runs."""
    return {key: value for key, value in report.items() if key != "speeds"}
