import fakes
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.errors import DataError, SettingError


@pytest.fixture
def compare(make_session):
    def compare(texts, *functions, **options):
        session = make_session(second_voice="py:fakes:second_voice")
        asrs = [session.load_asr(f, label) for label, f in zip("abc", functions, strict=False)]
        return ad.measure_agreement(asrs, session.load_tts(fakes.voice).speak_all(texts), **options)

    return compare


def create_constant_asr(text):
    return lambda samples: text


def summarize_findings(result):
    return [(f.asr, f.kind, f.words, f.confirmed) for f in result.findings]


def test_errors_are_attributed_by_word_when_no_asr_matches_the_sentence(compare):
    result = compare(
        ["big red barn door"],
        create_constant_asr("pig red bar door"),
        create_constant_asr("big red born dot"),
    )
    assert summarize_findings(result) == [
        ("a", "misheard", ("big",), True),
        ("b", "misheard", ("door",), True),
    ]
    row = result.by_asr["a"]
    assert (row.witnessed_errors, row.indeterminable_errors) == (1, 1)
    assert (row.failed_sentences, row.indeterminable_sentences) == (0, 1)
    assert result.failure_rates == {"a": 0.25, "b": 0.25}


def test_sentence_verdicts(compare):
    both_wrong = fakes.make_replacing_asr("bed", "bad")
    result = compare(
        ["the door", "the kitchen", "the bed"],
        lambda samples: both_wrong(samples).replace("kitchen", "kitten"),
        both_wrong,
    )
    assert [
        (row.passed_sentences, row.failed_sentences, row.indeterminable_sentences)
        for row in result.by_asr.values()
    ] == [(1, 1, 1), (2, 0, 1)]


def test_an_error_in_one_voice_only_is_not_confirmed(compare):
    result = compare(
        ["the kitchen"], fakes.make_replacing_asr("kitchen", "kitten", 1), fakes.perfect
    )
    assert summarize_findings(result) == [("a", "misheard", ("kitchen",), False)]


def test_confirmation_needs_corroboration_in_the_second_voice_too(compare):
    result = compare(
        ["the kitchen"], fakes.kitten, fakes.make_replacing_asr("kitchen", "chicken", 2)
    )
    assert summarize_findings(result) == [("a", "misheard", ("kitchen",), False)]


def test_a_homophone_is_reported_and_not_confirmed(compare):
    (finding,) = compare(
        ["the mayor ran"], fakes.make_replacing_asr("mayor", "mare"), fakes.perfect
    ).findings
    assert (finding.sound_alike, finding.confirmed, finding.heard_as) == (True, False, ("mare",))


def test_an_insertion_is_corroborated_only_with_both_adjacent_words(compare):
    assert summarize_findings(compare(["open the door"], fakes.append_phrase, fakes.perfect)) == [
        ("a", "inserted", ("thanks", "for", "watching"), True)
    ]
    assert summarize_findings(compare(["open the door"], fakes.append_phrase, fakes.empty)) == [
        ("b", "dropped", ("open", "the", "door"), True)
    ]


def test_one_corroborating_asr_of_several_is_enough(compare):
    result = compare(["the kitchen"], fakes.kitten, fakes.kitten, fakes.perfect)
    assert [(f.asr, f.witnesses) for f in result.findings] == [("a", ("c",)), ("b", ("c",))]


def test_the_limit_is_on_each_asrs_rate(compare):
    texts = ["the kitchen door is open"]
    assert (
        compare(texts, fakes.kitten, fakes.perfect, max_failure_rate=0.2).reason == "within_limit"
    )
    assert compare(texts, fakes.kitten, fakes.perfect, max_failure_rate=0.19).reason == "over_limit"


def test_empty_hypotheses_from_every_asr_are_inconclusive(compare):
    result = compare(["open the door"], fakes.empty, fakes.empty)
    assert (result.verdict, result.reason) == ("inconclusive", "unrecognized_speech")


def test_invalid_arguments_are_rejected(compare):
    with pytest.raises(SettingError, match="--asr="):
        compare(["open"], fakes.perfect)
    with pytest.raises(DataError, match="no utterances"):
        compare([], fakes.perfect, fakes.perfect)
    with pytest.raises(DataError, match="0 words"):
        compare(["um"], fakes.empty, fakes.empty)
    for limit in (10, float("nan"), -1):
        with pytest.raises(SettingError, match=f"max_failure_rate={limit}"):
            compare(["open"], fakes.perfect, fakes.perfect, max_failure_rate=limit)


def test_an_asr_cannot_corroborate_itself(make_session):
    session = make_session()
    asr = session.load_asr(fakes.kitten)
    with pytest.raises(SettingError, match="label="):
        ad.assert_agree([asr, asr], session.load_tts(fakes.voice)("the kitchen"))


def test_a_recording_is_confirmed_by_another_speaker_with_the_same_reference(tmp_path):
    errors = [("ann", "door"), ("bob", "door"), ("ann", "hall"), ("ann", "hall"), ("", "door")]
    rows = [f"{speaker},open the {word},open the cat" for speaker, word in errors]
    (path := tmp_path / "data.csv").write_text(
        "\n".join(["speaker,text,bad,good", *(f"{row},{row.split(',')[1]}" for row in rows)])
    )
    asrs = [ad.load_asr("column:bad"), ad.load_asr("column:good")]
    result = ad.measure_agreement(asrs, ad.load_recordings(path))
    assert [finding.confirmed for finding in result.findings] == [True, True, False, False, False]


def check_findings_match_counts(path, columns, min_errors):
    asrs = [ad.load_asr(f"column:{column}") for column in columns]
    result = ad.measure_agreement(asrs, ad.load_recordings(path, limit=300))
    for asr, row in result.by_asr.items():
        findings = [finding for finding in result.findings if finding.asr == asr]
        error_count = sum(max(len(finding.words), len(finding.heard_as)) for finding in findings)
        assert error_count == row.witnessed_errors > min_errors


def test_findings_list_the_counted_errors(transcripts_path):
    check_findings_match_counts(transcripts_path, ["wav2vec", "wav2vec_int8"], 20)


def test_findings_list_the_counted_errors_on_public_data(shared):
    columns = ["ds_0_5_1", "ds_0_6_0", "ds_0_7_3"]
    check_findings_match_counts(shared / "transcripts" / "artie.csv", columns, 100)
