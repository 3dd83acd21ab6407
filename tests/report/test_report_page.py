import json
from pathlib import Path

import jsonschema
import pytest

from pytest_asrdiff.registry import SECTIONS

ROOT = Path(__file__).parents[2]
CORPUS = """\
Flight 212 has been delayed by fog.
Switch the television to the news channel.
The boy left his toys on the kitchen floor.
"""
VISIBLE_ROWS = "#utterance-table tbody tr:visible"
PHONE = {"viewport": {"width": 400, "height": 800}}


@pytest.mark.models
def test_a_real_run_of_every_check(project, model_cache, transcripts_path, open_page):
    project.write_file("transcripts.csv", transcripts_path.read_bytes())
    project.write_file("test_all.py", Path(__file__).with_name("every_check.py").read_text())
    project.write_file("corpus.txt", CORPUS)
    project.write_file("phrases.txt", CORPUS.splitlines()[2])
    result, report = project.run_with_report(
        "--asr=wav2vec,whisper-tiny",
        "--asr-corpus=corpus.txt",
        "--asr-phrases=phrases.txt",
        "--asr-follow-ups=2",
        "--asr-max-broken=1",
        "--asr-suite=always",
        f"--asr-cache={model_cache}",
        fake_voices=False,
        relations=True,
        subprocess=True,
    )
    jsonschema.validate(report, json.loads((ROOT / "docs" / "report.schema.json").read_text()))
    assert [key for key, value in report.items() if not value] == ["errors"]
    assert report["outcome"]["exit_code"] == result.ret
    out = project.path / "out"
    for row in (*report["findings"], *report["relations"], *report["clips"]):
        assert row["audio"] is None or (out / row["audio"]).is_file()
    assert "% of its occurrences" in (out / "phonemes.svg").read_text()

    page = open_page(out / "index.html")
    assert page.inner_text("h1") == report["outcome"]["sentence"]
    ids = page.locator("section").evaluate_all("sections => sections.map((s) => s.id)")
    assert {section.name for section in SECTIONS} < set(ids)
    assert len(ids) == page.locator("nav a").count() == len(SECTIONS) + 7
    summary = (out / "summary.md").read_text()
    for section, title in (("metrics", "Metrics"), ("speed", "Speed"), ("robustness", "Repeat")):
        assert title in page.inner_text(f"#{section}")
        assert title in summary
    for section in ("wer", "gates", "failures", "robustness", "bias", "probes"):
        assert page.locator(f"#{section} svg").count()
    finding = report["findings"][0]
    row_count = page.locator(VISIBLE_ROWS).count()
    page.get_by_label("Search").fill(finding["clip"].upper())
    assert 0 < page.locator(VISIBLE_ROWS).count() < row_count
    assert page.locator(VISIBLE_ROWS).first.locator("dt").all_inner_texts()[:2] == [
        "REF",
        "wav2vec",
    ]

    play = page.locator(f"{VISIBLE_ROWS} .play").first
    play.focus()
    page.keyboard.press("Enter")
    assert play.get_attribute("aria-pressed") == "true"
    page.wait_for_function("() => document.querySelector('audio').currentTime > 0.2")

    phone = open_page(out / "index.html", color_scheme="dark", **PHONE)
    assert phone.evaluate("document.documentElement.scrollWidth") == 400


def test_sorting_filtering_and_paging(project, write_rows, open_page):
    words = [f"w{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    reference = " ".join(words)
    write_rows(
        [{"text": reference, "a": " ".join(words[n:]), "b": reference} for n in range(1, 21)]
    )
    project.run_with_report("--asr=column:a,column:b", "--asr-data=data.csv")
    page = open_page(project.path / "out" / "index.html")

    def get_error_counts():
        return [int(cell) for cell in page.locator(f"{VISIBLE_ROWS} td.number").all_inner_texts()]

    assert get_error_counts() == list(range(20, 10, -1))
    page.get_by_role("button", name="Show more").click()
    for expected in (range(20, 0, -1), range(1, 21)):
        page.get_by_role("button", name="Errors").press("Enter")
        assert get_error_counts() == list(expected)
    page.get_by_label("Search").fill("nowhere")
    assert (get_error_counts(), page.inner_text("#count")) == (
        [],
        "No utterance in this table matches",
    )
    assert page.locator("#gates, #bias, #probes, #robustness, .play").count() == 0
    page_without_script = open_page(project.path / "out" / "index.html", java_script_enabled=False)
    assert page_without_script.locator(VISIBLE_ROWS).count() == 20


def test_a_gates_table_fits_a_laptop_with_its_remarks(project, transcripts_path, open_page):
    run = [f"--asr-data={transcripts_path}", "--asr-baseline=asr.json", "--asr-group=condition"]
    project.run("--asr=prod=column:wav2vec", *run, "--asr-update")
    assert project.run_with_report("--asr=prod=column:wav2vec_int8", "--asr-margin=0.1pp", *run)[1][
        "gates"
    ][0]["slices"]
    page = open_page(project.path / "out" / "index.html", viewport={"width": 1280, "height": 800})
    assert page.locator("#gates .scroll").evaluate("e => e.scrollWidth - e.clientWidth") == 0


def test_words_line_up_and_right_to_left_text_is_in_order(project, write_rows, open_page):
    write_rows(
        [
            {"text": "אחת שתיים שלוש", "a": "שבע שתיים שמונה", "b": "אחת שתיים שלוש"},
            {"text": "an apple fell", "a": "an enormous apple fill", "b": "an apple fall"},
        ]
    )
    project.run_with_report(
        "--asr=column:a,column:b", "--asr-data=data.csv", "--asr-normalizer=none"
    )
    page = open_page(project.path / "out" / "index.html")

    def get_x(word):
        return page.locator("dd mark", has_text=word).bounding_box()["x"]

    assert get_x("שבע") > get_x("שמונה")
    assert get_x("fill") == pytest.approx(get_x("fall"), abs=1)
    assert page.inner_text("dd ins") == "enormous"
