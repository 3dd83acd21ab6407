"""User text is escaped, and secrets are redacted."""

import re
import shlex
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pytest_asrdiff.config.redaction import Redactor
from pytest_asrdiff.config.settings import load_settings

SPECIAL_TEXTS = [
    "<script>alert(1)</script>",
    "</script><b>bold",
    "=1+1",
    "a|b",
    "a\\|b",
    "[x](y)",
    "@name",
    "``` `tick`",
    "$\\frac$",
    "{{ 7 * 7 }}",
    "\x1b[2Jgone",
]
KEY = "q7Zx81LmWp03KdVb55Rt"


@pytest.fixture
def special_text_run(project, write_rows):
    """Each is a transcript, a reference, a group and a speaker, and two are labels."""
    write_rows(
        [
            {
                "text": f"{t} said",
                "<b>|@a": f"{t} {t}",
                "=b": f"{t} said",
                "g": t,
                "speaker": f"{t}{n}",
            }
            for t in SPECIAL_TEXTS
            for n in range(5)
        ]
    )
    project.write_file(
        "test_mine.py",
        "import pytest_asrdiff as ad\n"
        "def test_gate(asrs, recordings):\n"
        "    ad.assert_no_regression(asrs[0], recordings, baseline=asrs[1], by='g')\n",
    )
    flags = ["--asr-data=data.csv", "--asr-normalizer=none", "--asr-group=g", "--asr-suite=always"]
    result, report = project.run_with_report(
        "--asr=column:<b>|@a,column:=b", *flags, "--junitxml=j.xml"
    )
    assert report["findings"] and report["gates"][0]["slices"] and report["bias"]
    return result


def test_special_text_is_escaped_in_html(project, special_text_run, open_page):
    page = open_page(project.path / "out" / "index.html")
    assert page.locator("script").count() == 1
    assert page.locator("b:not(:has(bdi))").count() == 0
    for selector in ("#utterance-table", "#bias table", "#gates table"):
        text = page.locator(selector).first.text_content()
        assert all(special.replace("\x1b", "\\x1b") in text for special in SPECIAL_TEXTS)
    assert "$\\frac$" in page.locator("#bias svg").first.text_content()


def test_special_text_is_escaped_in_other_outputs(project, special_text_run, read_rows):
    out = project.path / "out"
    assert "\x1b" not in special_text_run.stdout.str()
    assert not [path for path in out.iterdir() if b"\x1b" in path.read_bytes()]
    ElementTree.parse(project.path / "j.xml")

    html = MarkdownIt("commonmark").enable("table").render((out / "summary.md").read_text())
    assert "<td><code>a|b</code></td>" in html
    assert "<td><code>column:&lt;b&gt;|@a</code></td>" in html
    prose = re.sub(r"(?s)<code.*?</code>", "", html)
    assert not re.search(r"@|<script|<b>|<a |\||`|=1", prose)

    for name in ("per-utterance.csv", "per-text.csv", "per-asr.csv", "per-group.csv"):
        cells = {cell for row in read_rows(name) for cell in row.values()}
        assert not [cell for cell in cells if re.match(r"[=@+]|-\D", cell)]
    assert {"'=1+1", "'@name", "a|b"} < {row["group"] for row in read_rows("per-group.csv")}


def test_no_file_contains_a_secret(project, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", f"env-{KEY[::-1]}")
    project.write_file(
        "hear.py",
        "import os, sys\n"
        "if 'fail' in sys.argv: sys.exit(f'refused {sys.argv} {os.environ[\"SERVICE_TOKEN\"]}')\n"
        "print('hello')\n",
    )
    program = f"cmd:{shlex.quote(sys.executable)} hear.py"
    specs = [f"--asr={program} --api-key {KEY}", f"--asr=b={program} fail --password=hunter2x"]
    _, report = project.run_with_report(*specs, "--asr-limit=2")
    assert report["scores"][0]["asr"].endswith("--api-key [hidden]")
    assert "--api-key [hidden]" in report["provenance"]["command"]
    assert any("refused" in test["message"] for test in report["tests"])
    secrets = f"{KEY[:8]}|{KEY[::-1][:8]}|hunter2x".encode()
    for path in (project.path / "out").rglob("*.*"):
        assert not re.search(secrets, path.read_bytes()), path


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        ("--token abc", "abc"),
        ("--token=abc", "abc"),
        ("--apiKey 'two words'", "two words"),
        ("--hf_token letmein", "letmein"),
        ("env DEEPGRAM_API_KEY=abc123 run", "abc123"),
        ("env PGPASSWORD=abc123 run", "abc123"),
        ("-H 'Authorization: Bearer abc.def-1'", "abc.def-1"),
        ('-H "xi-api-key: 12ab34"', "12ab34"),
        ("-u me:opensesame", "opensesame"),
        ("https://me:opensesame@asr.example/v1", "opensesame"),
        ("'https://asr.example/v1?a=1&access_token=t0k3n'", "t0k3n"),
        ("""-d '{"api_key": "t0k3n"}'""", "t0k3n"),
        ("--password ab&cd;ef", "cd;ef"),
        (KEY, KEY),
        ("-k sk-proj-4bCdEfGh1jKlMnOpQ", "4bCdEfGh"),
    ],
)
def test_a_secret_in_a_command_is_redacted(tmp_path, arguments, secret):
    spec = f"cmd:hear {arguments} {{audio}}"
    settings = load_settings({"--asr": [spec]}, working_directory=tmp_path, root_directory=tmp_path)
    redact = Redactor(settings, [f"--asr={spec}"], {})
    assert secret not in redact(spec)
    assert secret not in redact.redact_message(shlex.join(["pytest", f"--asr={spec}"]))
    assert redact(spec).endswith("{audio}")


def test_ordinary_text_is_not_redacted(tmp_path):
    arguments = ["--asr=cmd:hear --max-tokens 200", "--asr-keywords=terms.txt", "-k", "pass"]
    arguments += ["tests/test_key.py::test_token", "--asr-data=keys/auth.csv"]
    environment = {"GIT_AUTHOR_NAME": "Some One", "API_KEY": "EMPTY", "PWD": "/gone/directory"}
    redact = Redactor(
        load_settings({}, working_directory=tmp_path, root_directory=tmp_path),
        arguments,
        environment,
    )
    assert redact.redact_command(arguments) == arguments
    message = "Some One said the key: EMPTY is the password in /gone/directory"
    assert redact.redact_message(message) == message
