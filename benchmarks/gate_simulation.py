"""How often the gate is wrong, on real systems' transcripts.

    python benchmarks/gate_simulation.py TRANSCRIPTS_DIR [TRIALS]

Each trial samples speakers, and deals two real systems' transcripts between baseline and candidate,
by speaker or by utterance. A fair deal makes the two equally good. A biased deal makes the
candidate worse by exactly the default margin, in expectation. Every group column, the length
slices, the guards and ten keywords are on. It uses the public API alone, so it runs on any release.

Targets: an equal model fails, and a worse one passes, in at most 5% of trials.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import pytest_asrdiff as ad

KEYWORD_COUNT = 10


class Scenario(NamedTuple):
    file: str
    better: str
    worse: str
    groups: tuple[str, ...]
    speaker_count: int
    utterances_per_speaker: int


LIBRISPEECH, ARTIE = "librispeech-test-clean.csv", "artie.csv"
ARTIE_GROUPS = ("accent", "age", "gender")
SCENARIOS = (
    Scenario(LIBRISPEECH, "b2", "b1", ("gender",), 5, 60),
    Scenario(LIBRISPEECH, "b2", "b1", ("gender",), 10, 60),
    Scenario(LIBRISPEECH, "b2", "b1", ("gender",), 30, 10),
    Scenario(LIBRISPEECH, "s5", "b2", ("gender",), 40, 200),
    Scenario(ARTIE, "ds_0_7_3", "ds_0_5_1", ARTIE_GROUPS, 30, 200),
    Scenario(ARTIE, "ds_0_7_3", "ds_0_5_1", ARTIE_GROUPS, 100, 200),
    Scenario(ARTIE, "ds_0_7_3", "ds_0_5_1", ARTIE_GROUPS, 300, 200),
    Scenario(ARTIE, "ds_0_7_3", "ds_0_5_1", ARTIE_GROUPS, 970, 200),
)


def compute_biased_probability(better_wer: float, worse_wer: float) -> float:
    """The probability of dealing the candidate the worse system, for a loss of one margin."""
    gap = worse_wer - better_wer
    # The loss is (2p - 1) * gap, and the baseline's WER is worse_wer - p * gap.
    return max((1 + 0.005 / gap) / 2, (gap + 0.1 * worse_wer) / (2.1 * gap))


def choose_keywords(utterances: list[ad.Utterance]) -> list[str]:
    words = (word for u in utterances for word in ad.score(u.text, "").reference_words)
    counts = Counter(word for word in words if len(word) > 6)
    return [word for word, _ in counts.most_common(KEYWORD_COUNT)]


def run_scenario(directory: Path, scenario: Scenario, trials: int) -> list[Counter[str]]:
    """Count the verdicts on an equal model, and on a worse one."""
    utterances = list(ad.load_recordings(directory / scenario.file))
    systems = scenario.better, scenario.worse
    wers = [ad.measure_heard(ad.load_asr(f"column:{s}"), utterances).wer for s in systems]
    keywords = choose_keywords(utterances)
    baseline, candidate = ad.load_asr("column:baseline"), ad.load_asr("column:candidate")

    def deal(utterance: ad.Utterance, baseline: str, candidate: str) -> ad.Utterance:
        cells = utterance.metadata
        dealt = {"baseline": cells[baseline], "candidate": cells[candidate]}
        return utterance.replace(metadata={**cells, **dealt})

    deals = [(deal(u, *systems[::-1]), deal(u, *systems)) for u in utterances]
    has_keyword = np.array(
        [not set(keywords).isdisjoint(u.text.lower().split()) for u in utterances]
    )
    speakers = np.unique([u.speaker for u in utterances], return_inverse=True)[1]
    by_speaker = [np.flatnonzero(speakers == speaker) for speaker in range(speakers.max() + 1)]
    rng = np.random.default_rng(scenario.speaker_count)

    def run_trial(probability: float, deal_by_speaker: bool) -> str:
        sample = rng.permutation(len(by_speaker))[: scenario.speaker_count]
        size = scenario.utterances_per_speaker
        indices = np.concatenate([rng.permutation(by_speaker[s])[:size] for s in sample])
        draws = rng.random(len(utterances))
        is_worse = (draws[speakers] if deal_by_speaker else draws) < probability
        return ad.measure_regression(
            candidate,
            [deals[index][int(is_worse[index])] for index in indices],
            baseline=baseline,
            by=scenario.groups,
            keywords=keywords if has_keyword[indices].any() else [],
        ).verdict

    return [
        Counter(run_trial(probability, trial % 2 == 0) for trial in range(trials))
        for probability in (0.5, compute_biased_probability(*wers))
    ]


def main() -> None:
    directory, trials = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1000
    print("| Systems | Speakers | Equal: fail | Equal: pass | Worse: pass | Worse: fail |")
    print("|---|---|---|---|---|---|")
    for scenario in SCENARIOS:
        equal, worse = run_scenario(directory, scenario, trials)
        counts = equal["fail"], equal["pass"], worse["pass"], worse["fail"]
        rates = " | ".join(f"{count / trials:.1%}" for count in counts)
        name = f"{scenario.better}, {scenario.worse}"
        print(f"| {name} | {scenario.speaker_count} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
