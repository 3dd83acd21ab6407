"""Write and open the report of 100,000 utterances. Targets: 10 s, a page of 10 MB, open in 2 s.

Usage: python benchmarks/report.py TRANSCRIPTS.csv COLUMN COLUMN [COLUMN...]

Writing is all that follows scoring: encoding and decoding the payload, merging, and every file.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from large_manifest import write_rows
from playwright.sync_api import sync_playwright

from pytest_asrdiff.checks.differential import check_agreement
from pytest_asrdiff.config.redaction import Redactor
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.report.builder import ReportBuilder
from pytest_asrdiff.report.directory import render_files, write_directory
from pytest_asrdiff.report.payload import PayloadEncoder, decode_payload
from pytest_asrdiff.runtime.session import Session

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def write_report(directory: Path, columns: list[str]) -> Path:
    flags = {"--asr": [f"column:{c}" for c in columns], "--asr-data": "rows.csv", "report": "out"}
    settings = load_settings(flags, working_directory=directory, root_directory=directory)
    session = Session(settings)
    result = check_agreement(
        session.asrs.values(), session.recordings, max_failure_rate=None, confirm=False
    )
    start, cpu = time.perf_counter(), time.process_time()
    payload = decode_payload(PayloadEncoder(session).encode_results("test", [result]))
    builder = ReportBuilder([payload], settings, Redactor(settings, [], os.environ), None)
    report = builder.build_report([], command="", notes=[], errors=[], exit_code=0, complete=True)
    write_directory(directory / "out", render_files(report, builder))
    print(
        f"written in {time.perf_counter() - start:.1f} s, {time.process_time() - cpu:.1f} s of CPU"
    )
    return directory / "out" / "index.html"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        write_rows(Path(sys.argv[1]), Path(directory, "rows.csv"), 100_000)
        path = write_report(Path(directory), sys.argv[2:])
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        ).new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("#count:has-text('Showing')")
        seconds = time.perf_counter() - start
        print(f"a page of {path.stat().st_size / 1e6:.1f} MB, open in {seconds:.2f} s")


if __name__ == "__main__":
    main()
