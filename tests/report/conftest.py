import csv
import io
import shutil

import pytest

# Without these, Chromium makes background network requests.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def open_page():
    """Opens a file in Chromium. A console message, dialog or network request fails the test."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    console_errors, requests, handles = [], [], []

    def open_file(path, **options):
        if not handles:  # Start lazily: its event loop would conflict with in-process runs.
            playwright = sync_playwright().start()
            handles.extend(
                [
                    playwright,
                    playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS),
                ]
            )
        page = handles[1].new_page(**options)
        page.on("console", lambda message: console_errors.append(message.text))
        page.on("pageerror", console_errors.append)
        page.on("dialog", console_errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_file
    if handles:
        handles[1].close()
        handles[0].stop()
    assert console_errors == []
    assert [url for url in requests if not url.startswith("file:")] == []


@pytest.fixture
def write_rows(project):
    def write(rows, name="data.csv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        return project.write_file(name, text.getvalue())

    return write


@pytest.fixture
def read_rows(project):
    def read(name):
        with (project.path / "out" / name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return read
