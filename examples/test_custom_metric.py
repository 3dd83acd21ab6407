"""A metric of your own, in accuracy, the gate and the bias test.

Run with: pytest examples/test_custom_metric.py --asr=whisper --asr-data=test.csv
"""

import pytest_asrdiff as ad


def count_sentence_errors(utterance, transcript):
    return int(transcript.score.errors > 0), 1


SENTENCE_ERROR_RATE = ad.Metric("ser", count_sentence_errors)


def test_most_sentences_are_exact(asr, recordings):
    ad.assert_heard(asr, recordings, metric=SENTENCE_ERROR_RATE, max_rate=0.5)


def test_no_more_sentences_are_wrong_than_before(asr, recordings):
    baseline = ad.load_asr("whisper-tiny")
    ad.assert_no_regression(asr, recordings, baseline=baseline, metric=SENTENCE_ERROR_RATE)


def test_accents_have_similar_rates(asr, recordings):
    ad.assert_no_bias(asr, recordings, by="accent", metric=SENTENCE_ERROR_RATE, max_gap=0.2)
