"""The hunt's yield, and an ablation of its mechanisms. docs/hunt.md has the method.

    python benchmarks/hunt.py compare TEXT_FILE           every arm and seed, a process on each core
    python benchmarks/hunt.py run TEXT_FILE ARM SEED      one arm: order, ranking or hunt
    python benchmarks/hunt.py record TEXT_FILE TRACE      store real transcripts and timings
    python benchmarks/hunt.py ablate TRACE                replay them with each mechanism disabled

Set OMP_NUM_THREADS=1 for the last three.
"""

import json
import os
import random
import subprocess
import sys
import time
from bisect import bisect_right
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.optimize import nnls

from pytest_asrdiff.audio.perturbation import PAUSE_SECONDS, JoinedAudio
from pytest_asrdiff.checks.evaluation import evaluate_source
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.datasets.corpus import read_sentences
from pytest_asrdiff.failure_search import (
    Hunt,
    check_hunt,
    planning,
    prediction,
    prepare_models,
    queries,
    search,
)
from pytest_asrdiff.failure_search.prediction import Checkpoint, ErrorPredictor, Objective, Ranker
from pytest_asrdiff.failure_search.queries import Candidate, Cost, Query, QueryRunner, Response
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.stats.sampling import shuffle_indices
from pytest_asrdiff.types import SAMPLE_RATE

SECONDS = 300
SEEDS = ("1", "2", "3")
ARMS = ("order", "ranking", "hunt")
ASRS = ("wav2vec", "whisper")
# The hunt was tuned on this many of Europarl's first sentences, which are excluded.
TUNING_SENTENCE_COUNT = 2_000
# Of synthesis and both ASRs. Only the ratio matters.
SENTENCE_COST = Cost(per_utterance=1.7, per_character=0.028)

RECORDED_BATCHES, RECORDED_BATCH_SIZE = 2, 60
# Whisper costs about the same for any audio in its 30 s window, so spans are recorded in packs.
MAX_PACK_SECONDS, PAUSE_CHARACTERS = 29, 13
REPLAY_SECONDS, REPLAY_SEEDS = 120, range(40)


def create_session(seed):
    flags = {"cache": "off", "seed": str(seed), "asr": [",".join(ASRS)]}
    return Session(load_settings(flags, working_directory=Path.cwd(), root_directory=Path.cwd()))


def read_held_out_sentences(text_file):
    sentences = read_sentences(Path(text_file))
    return sentences[TUNING_SENTENCE_COUNT:] or sentences


def iter_ranked_sentences(sentences, asrs, tts, failures):
    tokenize = tts.session.get_scorer(None).tokenize
    ranker, tried_texts = Ranker(dict.fromkeys(sentences, 1), tokenize), set()
    predictor = ErrorPredictor(ASRS, ranker.vocabulary, Checkpoint(""))
    while True:
        objectives = [
            Objective(*predictor.predict_findings(asr, words), SENTENCE_COST, SENTENCE_COST)
            for asr, words in failures.words.items()
        ]
        (text,) = ranker.select_texts(1, objectives, tried_texts)
        yield text
        tried_texts.add(text)
        candidate = Candidate(text, tokenize(text))
        for asr in asrs:
            response = Response.from_score(evaluate_source(asr, [tts(text)]).scores[0])
            predictor.record_response(candidate, Query(asr.label, 0), response)


def search_whole_sentences(asrs, tts, sentences, *, ranked):
    asrs, _ = prepare_models(asrs, tts)
    failures, start = search.ConfirmedFailures(asrs), time.process_time()
    texts = iter_ranked_sentences(sentences, asrs, tts, failures) if ranked else sentences
    for text_count, text in enumerate(texts, 1):
        failures.check_utterance(tts(text))
        if (seconds := time.process_time() - start) * (1 + 0.5 / text_count) > SECONDS:
            break
    return failures, text_count, seconds


def run_arm(text_file, arm, seed):
    session, sentences = create_session(seed), read_held_out_sentences(text_file)
    sentences = [sentences[index] for index in shuffle_indices(sentences, int(seed))]
    arguments = list(session.asrs.values()), session.voices["piper"], sentences
    if arm == "hunt":
        result = check_hunt(*arguments, SECONDS, clock=time.process_time)
        text_count, seconds = result.rows.select(Hunt)[0].texts, result.rows.select(Hunt)[0].seconds
    else:
        result, text_count, seconds = search_whole_sentences(*arguments, ranked=arm == "ranking")
    row = {
        "run": f"{Path(text_file).name} {arm} seed {seed}",
        "words": {asr: len(words) for asr, words in result.words.items()},
        "texts": text_count,
        "seconds": round(seconds, 1),
        "findings": [[f.asr, f.words, f.heard_as, f.text] for f in result.findings],
    }
    print(json.dumps(row))


def compare_arms(text_file):
    def run_in_subprocess(job):
        command = [sys.executable, __file__, "run", text_file, *job]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        return json.loads(subprocess.check_output(command, env=environment))

    jobs, totals = [(arm, seed) for seed, arm in product(SEEDS, ARMS)], Counter()
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for (arm, _), row in zip(jobs, pool.map(run_in_subprocess, jobs), strict=True):
            print("{run}: {words} from {texts} texts in {seconds} s".format(**row), flush=True)
            totals[arm] += sum(row["words"].values())
    for arm in ARMS[1:]:
        print(f"{arm}: {totals[arm] / totals['order']:.1f} times corpus order")


class Recorder:
    """Records the transcripts that a hunt could need, keyed by span and then "SOURCE VOICE"."""

    def __init__(self):
        self.session = create_session(seed=0)
        asrs, self.voices = prepare_models(self.session.asrs.values(), self.session.voices["piper"])
        self.asrs = dict(zip(ASRS, asrs, strict=True))
        self.tokenize = self.session.get_scorer(None).tokenize
        self.spans, self.timings = {}, []

    def time_call(self, name, character_count, model, argument):
        start = time.process_time()
        result = model(argument)
        self.timings.append((name, character_count, time.process_time() - start))
        return result

    def record_unpacked(self, text, asr, voice):
        hypothesis = self.time_call(asr, len(text), self.asrs[asr], self.voices[voice](text))
        self.spans[text][f"{asr} {voice}"] = hypothesis

    def record_packed(self, texts, voice):
        audio = JoinedAudio([self.voices[voice](text).audio for text in texts])
        character_count = sum(len(text) + PAUSE_CHARACTERS for text in texts)
        hypothesis = self.time_call("whisper", character_count, self.asrs["whisper"], audio)
        offsets = list(accumulate(len(self.tokenize(text)) for text in texts[:-1]))
        parts = [[] for _ in texts]
        for step in self.session.score(". ".join(texts), hypothesis, None).alignment:
            parts[bisect_right(offsets, step.position)] += step.hypothesis.split()
        for text, words in zip(texts, parts, strict=True):
            self.spans[text][f"packed {voice}"] = " ".join(words)

    def record_voice(self, texts, voice):
        packs, pack_seconds = [[]], 0
        for text in texts:
            audio = self.time_call(f"voice{voice}", len(text), self.voices[voice], text).audio
            self.spans[text][f"seconds {voice}"] = audio.seconds
            self.record_unpacked(text, "wav2vec", voice)
            if pack_seconds + audio.seconds + PAUSE_SECONDS > MAX_PACK_SECONDS:
                packs.append([])
                pack_seconds = 0
            packs[-1].append(text)
            pack_seconds += audio.seconds + PAUSE_SECONDS
        for pack in filter(None, packs):
            self.record_packed(pack, voice)

    def get_mask(self, text, field, *keys):
        """Return the valid words for which `field` of the response holds in all of `keys`."""
        scores = (self.session.score(text, self.spans[text][key], None) for key in keys)
        masks = [getattr(Response.from_score(score), field) for score in scores]
        return np.all(masks, axis=0) & Candidate(text, self.tokenize(text)).is_valid

    def record_spans(self, texts):
        self.record_voice(texts, 0)
        keys = ("wav2vec 0", "packed 0")
        texts = [t for t in texts if any(self.get_mask(t, "missed", key).any() for key in keys)]
        self.record_voice(texts, 1)
        for text in texts:
            missed = self.get_mask(text, "missed", "wav2vec 0", "wav2vec 1")
            if (missed | self.get_mask(text, "missed", "packed 0", "packed 1")).any():
                self.record_unpacked(text, "whisper", 0)
                correct = self.get_mask(text, "correct", "wav2vec 0", "wav2vec 1")
                missed &= self.get_mask(text, "correct", "whisper 0")
                if (missed | correct & self.get_mask(text, "missed", "whisper 0")).any():
                    self.record_unpacked(text, "whisper", 1)


def record_trace(text_file, trace_file):
    recorder, weights = Recorder(), prediction.extract_spans(read_held_out_sentences(text_file))
    ranker = Ranker(weights, recorder.tokenize)
    probabilities = ErrorPredictor(ASRS, ranker.vocabulary, Checkpoint("")).predict_findings(
        ASRS[0], []
    )
    objective = Objective(*probabilities, Cost(0.1, 0.02), Cost(3, 0.04))
    for _ in range(RECORDED_BATCHES):
        texts = ranker.select_texts(RECORDED_BATCH_SIZE, [objective], recorder.spans)
        recorder.spans |= {text: {"weight": weights[text]} for text in texts}
        recorder.record_spans(texts)
    Path(trace_file).write_text(json.dumps({"spans": recorder.spans, "timings": recorder.timings}))


class Replay:
    """Stub models that return a trace's transcripts, and advance a simulated clock."""

    def __init__(self, trace):
        self.spans, self.texts, self.now, self.costs = trace["spans"], list(trace["spans"]), 0.0, {}
        for name in ("voice0", "voice1", *ASRS):
            timings = np.array([(1, *row[1:]) for row in trace["timings"] if row[0] == name])
            self.costs[name] = Cost(*nnls(timings[:, :2], timings[:, 2])[0])

    def look_up(self, text, sources, voice):
        keys = (f"{source} {recorded}" for recorded in (voice, 0) for source in sources)
        return next(self.spans[text][key] for key in keys if key in self.spans[text])

    def create_tts(self, voice):
        def synthesize(text):
            self.now += self.costs[f"voice{voice}"].estimate_seconds(len(text))
            samples = np.zeros(int(SAMPLE_RATE * self.look_up(text, ["seconds"], voice)), "f")
            samples[:2] = np.array([voice + 1, self.texts.index(text) + 1]) / 4096
            return samples

        return synthesize

    def create_asr(self, name):
        def transcribe(samples):
            voice, index = np.rint(samples[:2] * 4096).astype(int) - 1
            self.now += self.costs[name].estimate_seconds(len(self.texts[index]))
            return self.look_up(self.texts[index], [name, "packed"], voice)

        return transcribe

    def run_hunt(self, seed, patches):
        """Return the confirmed words per second, on a random two thirds of the spans."""
        session, texts = (
            create_session(seed),
            random.Random(seed).sample(self.texts, len(self.texts) * 2 // 3),
        )
        asrs = [session.load_asr(self.create_asr(name), name) for name in ASRS]
        first, second = (session.load_tts(self.create_tts(v), f"voice{v}") for v in range(2))
        patches = [
            (session, "get_second_voice", lambda _: second),
            (search, "extract_spans", lambda spans: {s: self.spans[s]["weight"] for s in spans}),
            *patches,
        ]
        with ExitStack() as stack:
            for arguments in patches:
                stack.enter_context(patch.object(*arguments))
            result = check_hunt(asrs, first, texts, REPLAY_SECONDS, lambda: self.now)
        return sum(map(len, result.words.values())) / result.rows.select(Hunt)[0].seconds


def select_best_batch(scheduler, new_plans, pending_plans):
    budget, queue = scheduler._budget, planning._group_requests(new_plans + pending_plans)[0]
    seconds = min(budget.seconds / planning._MIN_BATCHES_PER_HUNT, budget.remaining_seconds)
    return scheduler._runner.fill_batch(queue, seconds)[0]


def build_flat_objective(*arguments, build_objective=search.Search._build_objective):
    return Objective(*build_objective(*arguments)[:2], Cost(1, 0), Cost(1.9, 0))


def pop_all_plans(queue, min_rate, pop_plans=planning.CandidateQueue.pop_plans):
    return pop_plans(queue, 0)


# The arguments of `patch.object` that disable each mechanism.
ABLATIONS = {
    "batching": [(queries, "_MAX_BATCH_SIZE", 1)],
    "cost model": [
        (
            QueryRunner,
            "estimate_asr_seconds",
            lambda *_: 0.5,
        ),
        (QueryRunner, "estimate_tts_seconds", lambda *_: 0.5),
        (search.Search, "_build_objective", build_flat_objective),
    ],
    "online learning": [(prediction.LogisticModel, "_fit_weights", lambda _: None)],
    "rate threshold": [(planning.CandidateQueue, "pop_plans", pop_all_plans)],
    "batch scheduling": [(planning.BatchScheduler, "select_batch", select_best_batch)],
}


def run_ablations(trace_file):
    replay = Replay(json.loads(Path(trace_file).read_text()))
    enabled = np.array([replay.run_hunt(seed, []) for seed in REPLAY_SEEDS])
    print(f"{len(replay.texts)} spans, {enabled.mean() * REPLAY_SECONDS:.1f} words per hunt")
    resamples = np.random.default_rng(0).integers(len(enabled), size=(10_000, len(enabled)))
    for mechanism, patches in ABLATIONS.items():
        disabled = np.array([replay.run_hunt(seed, patches) for seed in REPLAY_SEEDS])
        gain = enabled.sum() / disabled.sum() - 1
        gains = enabled[resamples].sum(1) / disabled[resamples].sum(1) - 1
        low, high = np.percentile(gains, [2.5, 97.5])
        print(f"{mechanism}: {gain:+.0%} (95% CI {low:+.0%} to {high:+.0%})", flush=True)


if __name__ == "__main__":
    commands = {
        "compare": compare_arms,
        "run": run_arm,
        "record": record_trace,
        "ablate": run_ablations,
    }
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
