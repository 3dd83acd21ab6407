"""Put this in a conftest.py to add each run's WERs to a database that a dashboard can read."""

import os
import sqlite3
from contextlib import closing


def pytest_asrdiff_report(report, config):
    if not report.complete:
        return  # After an error or an early stop, a WER is of a sample and would mislead.
    run = report.provenance.date, os.environ.get("GITHUB_SHA"), report.outcome.verdict
    rows = [(*run, score.asr, score.set, score.wer, *score.interval) for score in report.scores]
    with closing(sqlite3.connect(config.rootpath / "asr-history.db")) as connection, connection:
        connection.execute(
            "create table if not exists scores (date, sha, verdict, asr, data, wer, low, high)"
        )
        connection.executemany("insert into scores values (?, ?, ?, ?, ?, ?, ?, ?)", rows)
