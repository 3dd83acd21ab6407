"""Injection of a candidate's hypotheses into a dataset."""


def add_candidate_column(utterances, transcribe):
    """Return `utterances` with a column `new`, which holds `transcribe(utterance)`."""
    return [
        utterance.replace(metadata={**utterance.metadata, "new": transcribe(utterance)})
        for utterance in utterances
    ]
