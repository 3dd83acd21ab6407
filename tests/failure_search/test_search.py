import json
import re
import subprocess
import sys

import fakes
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, read_sentences
from pytest_asrdiff.failure_search import Hunt, check_hunt
from pytest_asrdiff.failure_search.prediction import LogisticModel
from pytest_asrdiff.failure_search.queries import Budget, Candidate, Query, QueryRunner
from pytest_asrdiff.runtime.asr import ASR

SENTENCES = read_sentences(BUILT_IN_CORPUS_PATH)
TEXTS = [
    "Please turn off the lights in the kitchen before you leave.",
    "The mayor opened a bakery near the harbor.",
    "We recieve a parcel from the pharmacy on Monday.",
    "My umbrella is in the garage, so I will take the bus to work if it is still raining at noon.",
]


def make_asr(only_voice=None, **substitutions):
    def transcribe(samples):
        voice, text = fakes.decode_samples(samples)
        for reference, hypothesis in substitutions.items() if only_voice in (None, voice) else ():
            text = text.replace(reference, hypothesis)
        return text

    return transcribe


perfect_asr = make_asr()


class Clock:
    """A simulated clock that only the wrapped ASRs advance."""

    def __init__(self):
        self.now, self.calls = 0, []

    def __call__(self):
        return self.now

    def wrap_asr(self, model, per_utterance=1, per_character=0):
        def transcribe(samples):
            self.calls.append((transcribe, fakes.perfect(samples)))
            self.now += per_utterance + per_character * len(samples)
            return model(samples)

        return transcribe

    def get_calls(self, model):
        return [text for called_model, text in self.calls if called_model is model]


@pytest.fixture
def hunt(make_session):
    def run_hunt(first, second, texts=TEXTS, seconds=60, normalizer="default", **options):
        session = make_session(second_voice="py:fakes:second_voice", normalizer=normalizer)
        asrs = [session.load_asr(first, "a"), session.load_asr(second, "b")]
        return check_hunt(asrs, session.load_tts(fakes.voice), texts, seconds, **options)

    return run_hunt


def test_reports_each_word_once_with_a_short_text(hunt):
    result = hunt(make_asr(kitchen="kitten", bakery="barker"), make_asr(garage="carriage"))
    assert result.words == {"a": ("bakery", "kitchen"), "b": ("garage",)}
    assert set(result.causes) == {
        ("kitchen", "kitten"),
        ("bakery", "barker"),
        ("garage", "carriage"),
    }
    for finding in result.findings:
        assert (finding.confirmed, finding.origin) == (True, "hunt")
        assert len(finding.text.split()) <= 12
        assert any(finding.text in text for text in TEXTS)
    assert (result.verdict, list(result.evaluations)) == ("pass", [])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (make_asr(1, kitchen="kitten"), perfect_asr),
        (make_asr(kitchen="kitten"), make_asr(kitchen="chicken")),
        (make_asr(kitchen="kitten"), make_asr(2, kitchen="chicken")),
        (make_asr(mayor="mare"), perfect_asr),
        (make_asr(recieve="deceive"), perfect_asr),
        (make_asr(harbor="harbour", umbrella="umbrela"), perfect_asr),
    ],
    ids=["one voice", "uncorroborated", "one corroboration", "homophone", "typo", "spelling"],
)
def test_unactionable_error_is_not_a_finding(hunt, first, second):
    assert not hunt(first, second).findings


def test_spelling_variant_of_a_name_is_not_a_finding(hunt):
    texts = ["The court in Luxembourg"]
    assert not hunt(make_asr(Luxembourg="Luxemburg"), perfect_asr, texts).findings
    assert hunt(make_asr(Luxembourg="Lucks and burg"), perfect_asr, texts).findings


def test_asr_with_empty_transcripts_is_inconclusive(hunt):
    assert hunt(perfect_asr, fakes.empty).verdict == "inconclusive"


@pytest.mark.parametrize(("per_utterance", "per_character"), [(1, 0), (0.1, 0.03)])
def test_respects_budget_and_resumes_from_checkpoint(hunt, per_utterance, per_character):
    runs = []
    for _ in range(2):
        clock = Clock()
        models = [clock.wrap_asr(perfect_asr, per_utterance, per_character) for _ in range(2)]
        result = hunt(*models, SENTENCES[:150], 30, clock=clock)
        runs.append((result.rows.select(Hunt)[0], {text for _, text in clock.calls}))
    (first, first_texts), (second, second_texts) = runs
    assert (first.ended, 27 < first.seconds < 33) == ("out of time", True)
    assert second.texts_in_all == first.texts + second.texts
    assert second_texts
    assert second_texts.isdisjoint(first_texts)


def test_finding_is_dropped_after_the_model_is_fixed(hunt):
    substitutions = {"kitchen": "kitten"}

    def transcribe(samples):
        return make_asr(**substitutions)(samples)

    assert hunt(transcribe, perfect_asr).words["a"] == ("kitchen",)
    resumed = hunt(transcribe, perfect_asr)
    assert resumed.words["a"] == ("kitchen",)
    substitutions.clear()
    assert not hunt(transcribe, perfect_asr).findings


def test_checkpoint_of_an_unfingerprinted_model_hides_no_new_error(hunt):
    assert not hunt(make_asr(), perfect_asr).findings
    assert hunt(make_asr(kitchen="kitten"), perfect_asr).words["a"] == ("kitchen",)


def test_predictor_learns_systematic_errors(hunt, monkeypatch):
    def count_words(sentences):
        clock, th_fronting_asr = Clock(), make_asr(th="f", **{" fe ": " the "})
        models = [clock.wrap_asr(model, 0, 0.03) for model in (th_fronting_asr, perfect_asr)]
        return len(hunt(*models, sentences, 300, clock=clock).words["a"])

    count_with_learning = count_words(SENTENCES)
    monkeypatch.setattr(LogisticModel, "_fit_weights", lambda self: None)
    # Another order gives another checkpoint key.
    assert count_with_learning > 2 * count_words(SENTENCES[::-1])


def test_ranking_tries_the_text_with_a_rare_word_first(hunt):
    clock = Clock()
    models = [clock.wrap_asr(perfect_asr) for _ in range(2)]
    common = [f"We like the {word}" for word in ("house", "water", "music", "school", "family")]
    hunt(*models, [*common, "We like the pagoda"], clock=clock)
    assert clock.get_calls(models[0])[0] == "We like the pagoda"


def test_batch_size_is_a_multiple_of_the_concurrency(make_session, monkeypatch):
    monkeypatch.setattr(ASR, "get_concurrency", lambda self: 4)
    session = make_session()
    voices = session.load_tts(fakes.voice), session.load_tts(fakes.second_voice)
    runner = QueryRunner([session.load_asr(perfect_asr, "a")], voices, Budget(60, Clock()))
    # The first batch may have 120 characters, which is 10 of these.
    queue = [(Candidate("Turn it down", []), Query("a", 0)) for _ in range(20)]
    assert runner.fill_batch(queue, seconds=60) == (queue[:8], True)
    assert runner.fill_batch(queue[:3], seconds=60) == (queue[:3], False)


def test_queries_cheapest_asr_first(hunt):
    clock = Clock()
    cheap = clock.wrap_asr(make_asr(ing="ank"), 0, 0.005)
    expensive = clock.wrap_asr(perfect_asr, 0, 0.1)
    result = hunt(cheap, expensive, SENTENCES, 200, clock=clock)
    assert len(result.words["a"]) > 10
    assert len(clock.get_calls(cheap)) > 2 * len(clock.get_calls(expensive))


def test_reports_findings_for_the_stronger_asr(hunt):
    clock = Clock()
    weak = clock.wrap_asr(make_asr(er="op", ing="ank"), 0, 0.01)
    strong = clock.wrap_asr(make_asr(oo="ee"), 1.5, 0.005)
    result = hunt(weak, strong, SENTENCES, 200, clock=clock)
    assert len(result.words["a"]) > len(result.words["b"]) > 0


def test_one_of_two_corroborating_asrs_is_sufficient(make_session):
    session = make_session(second_voice="py:fakes:second_voice")
    models = [make_asr(kitchen="kitten"), make_asr(kitchen="chicken"), perfect_asr]
    asrs = [session.load_asr(model, label) for model, label in zip(models, "abc", strict=True)]
    result = check_hunt(asrs, session.load_tts(fakes.voice), TEXTS, 60)
    assert result.words == {"a": ("kitchen",), "b": ("kitchen",), "c": ()}


def test_short_hunts_accumulate_to_a_finding(tmp_path, make_session):
    """Each hunt resumes the pending candidates of the previous one."""
    tables = ["asr.kitten", "asr.perfect", "tts.voice", "tts.second_voice"]
    (tmp_path / "pyproject.toml").write_text(
        "".join(
            f'[tool.asrdiff.{table}]\nspec = "py:fakes:{table[4:]}"\nversion = 1\n'
            for table in tables
        )
    )

    def run_short_hunt():
        session = make_session(second_voice="second_voice")
        asrs, tts = map(session.load_asr, ("kitten", "perfect")), session.load_tts("voice")
        return check_hunt(asrs, tts, ["In the kitchen"], 2, lambda: len(session.log.calls))

    first, _, last = (run_short_hunt() for _ in range(3))
    assert (first.rows.select(Hunt)[0].ended, first.findings) == ("out of time", [])
    assert (last.rows.select(Hunt)[0].ended, last.words["kitten"]) == ("out of texts", ("kitchen",))


@pytest.mark.parametrize("texts", [[], ["zzxq qqzx"]])
def test_texts_without_valid_words_are_inconclusive(hunt, texts):
    result = hunt(perfect_asr, perfect_asr, texts)
    assert (result.verdict, result.rows.select(Hunt)[0].ended) == ("inconclusive", "out of texts")


def test_unqueried_asr_is_inconclusive(hunt):
    clock = Clock()
    result = hunt(clock.wrap_asr(perfect_asr, 5), perfect_asr, TEXTS, 4, clock=clock)
    assert (result.verdict, "no time to ask b" in result.message) == ("inconclusive", True)


def test_checkpoint_does_not_hide_newly_empty_transcripts(hunt):
    for model, seconds, verdict in ((perfect_asr, 150, "pass"), (fakes.empty, 12, "inconclusive")):
        clock = Clock()
        models = [clock.wrap_asr(model) for _ in range(2)]
        assert hunt(*models, SENTENCES[:60], seconds, clock=clock).verdict == verdict


def test_unrecognized_second_voice_is_inconclusive(hunt):
    def mute_second_voice(model):
        return lambda samples: model(samples) if fakes.decode_samples(samples)[0] == 1 else ""

    result = hunt(*map(mute_second_voice, (make_asr(kitchen="kitten"), perfect_asr)))
    assert (result.verdict, "second voice's words" in result.message) == ("inconclusive", True)


def test_searches_every_chunk_of_the_corpus(hunt, monkeypatch):
    monkeypatch.setattr("pytest_asrdiff.failure_search.search._MAX_CHUNK_CHARACTERS", 1)
    result = hunt(make_asr(kitchen="kitten", bakery="barker", garage="carriage"), perfect_asr)
    assert result.words["a"] == ("bakery", "garage", "kitchen")


def test_distinct_word_is_not_a_spelling_variant(hunt):
    model = make_asr(feed="fed", good="god", expensive="expansive")
    result = hunt(
        model, perfect_asr, ["They feed the cat", "A very good film", "An expensive meal"]
    )
    assert result.words["a"] == ("expensive", "feed", "good")


def test_normalizer_that_keeps_punctuation_and_case(hunt):
    model = make_asr(kitchen="kitten", Come="come")
    result = hunt(model, perfect_asr, ["Come into the kitchen."], normalizer="none")
    assert result.words["a"] == ("kitchen.",)


def test_long_text_with_every_word_missed_is_inconclusive(hunt):
    texts = [f"We paid {n},234,567 dollars and 7,654,321 pounds for 9,876,543 apples" for n in "12"]
    assert hunt(fakes.empty, perfect_asr, texts).verdict == "inconclusive"


def test_recheck_leaves_time_for_new_texts_and_reports_the_remainder(hunt):
    def run_hunt(seconds):
        clock = Clock()
        models = [clock.wrap_asr(model, 0, 0.03) for model in (make_asr(e="o", a="u"), perfect_asr)]
        return hunt(*models, SENTENCES[:60], seconds, clock=clock)

    assert len({finding.text for finding in run_hunt(100).findings}) > 10
    second, third = run_hunt(20), run_hunt(20)
    assert "no time to recheck" in second.message
    assert second.rows.select(Hunt)[0].texts > 0
    assert second.findings[0].text != third.findings[0].text


def test_export_loads_as_dataset_recordings_and_phrases(hunt, project):
    import datasets

    result = hunt(make_asr(kitchen="kitten", bakery="barker"), fakes.perfect)
    result.export(directory := project.path / "export")
    # Streamed, since `datasets` needs torchcodec to go any further.
    data = datasets.load_dataset("audiofolder", data_dir=directory, streaming=True)["train"]
    assert {"audio", "transcription"} < set(data.features)
    _, report = project.run_with_report("--asr=py:fakes:kitten", "--asr-data=export")
    assert (report["scores"][0]["utterances"], report["scores"][0]["errors"]) == (2, 1)
    pinned = project.run(
        "--asr=py:fakes:kitten", "--asr-phrases=export/phrases.txt", "-k", "phrase"
    )
    pinned.assert_outcomes(passed=1, failed=1)
    with pytest.raises(ad.AsrdiffError, match=re.escape(str(directory))):
        result.export(directory)


TWO_ASRS = "--asr=good=py:fakes:perfect,kitten=py:fakes:kitten"


def test_hunt_flag_adds_findings_and_leaves_scores_unchanged(project):
    project.write_file("corpus.txt", "\n".join(TEXTS))
    flags = [TWO_ASRS, "--asr-corpus=corpus.txt"]
    _, plain = project.run_with_report(*flags)
    result, report = project.run_with_report(*flags, "--asr-hunt=1m")
    result.assert_outcomes(passed=4)
    assert report["scores"] == plain["scores"]
    assert [f["words"] for f in report["findings"] if f["origin"] == "hunt"] == [["kitchen"]]
    assert [row["words"] for row in report["hunts"]] == [[], ["kitchen"]]
    assert "kitchen" in (project.path / "out" / "hunt" / "phrases.txt").read_text()


def test_keyboard_interrupt_keeps_the_findings(project):
    project.write_file(
        "interrupting.py",
        "import fakes\nqueries, later_texts = set(), []\n"
        "def transcribe(samples, model=fakes.perfect):\n"
        "    voice, text = fakes.decode_samples(samples)\n"
        "    if len(queries) == 4: later_texts.append(text)\n"
        "    # By then, the batch with the finding has ended.\n"
        "    if len(later_texts) > 64: raise KeyboardInterrupt\n"
        "    if 'kitchen' in text: queries.add((model, voice))\n"
        "    return model(samples)\n"
        "def kitten(samples): return transcribe(samples, fakes.kitten)\n",
    )
    project.write_file("corpus.txt", "\n".join(["The kitchen pantry.", *SENTENCES[:40]]))
    flags = [
        "--asr=py:interrupting:transcribe,py:interrupting:kitten",
        "--asr-corpus=corpus.txt",
        "--asr-hunt=600",
    ]
    result = project.run(*flags, "-k", "hunt", "--asr-report=out", subprocess=True)
    report = json.loads((project.path / "out" / "report.json").read_text())
    assert (result.ret, report["complete"]) == (pytest.ExitCode.INTERRUPTED, False)
    assert [finding["words"] for finding in report["findings"]] == [["kitchen"]]
    assert report["hunts"][0]["ended"] == "interrupted"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--asr=py:fakes:perfect", "--asr-hunt=5"], "needs a corroborating ASR"),
        ([TWO_ASRS, "--asr-hunt=5", "--asr-second-voice=off"], "second voice confirms"),
        ([TWO_ASRS, "--asr-hunt=5", "-k", "accuracy"], "--asr-hunt asks for a check"),
        ([TWO_ASRS, "--asr-hunt=0"], "a positive duration"),
    ],
)
def test_invalid_configuration_fails(project, flags, reason):
    result = project.run(*flags)
    assert result.ret != 0
    assert reason in result.stdout.str() + result.stderr.str()


@pytest.mark.models
def test_real_findings_reproduce_from_their_audio(make_session, model_cache):
    session, uncached = make_session(cache=str(model_cache)), make_session(cache="off")
    asrs = [session.load_asr(name) for name in ("wav2vec", "whisper")]
    texts = ["The crisis in Kosovo", "The Nobel peace prize", "Switch off the television"]
    result = check_hunt(asrs, session.load_tts("piper"), texts, 120)
    assert result.findings
    uncached_asrs = {finding.asr: uncached.load_asr(finding.asr) for finding in result.findings}
    for finding in result.findings:
        assert uncached_asrs[finding.asr](finding.audio) == finding.heard


def test_import_loads_no_slow_library():
    code = "import sys, pytest_asrdiff.failure_search; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy.optimize", "scipy.sparse", "wordfreq", "lemminflect", "torch"} & {*modules}
