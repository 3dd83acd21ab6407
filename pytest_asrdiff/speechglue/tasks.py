"""From labelled rows to a `Task`: stratified splits and samples, and text fit for synthesis.

Baseline files store example ids and a digest of each sample, so both must stay the same.
"""

import hashlib
import heapq
import html
import re
import unicodedata
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

import msgspec
import numpy as np

from pytest_asrdiff.checks.evaluation import assign_indices
from pytest_asrdiff.datasets.corpus import MAX_SENTENCE_LENGTH, check_synthesizable
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.formatting import format_count, quote_text
from pytest_asrdiff.metrics.scoring import spell_out
from pytest_asrdiff.stats.jackknife import Floats, Integers
from pytest_asrdiff.stats.sampling import shuffle_indices

type ExclusionCounts = Counter[tuple[str, str]]
"""Row counts, keyed by the kind of row and the reason for its exclusion."""

_QUANTILE_COUNT = 5
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_BRACKETS = {"lrb": "(", "rrb": ")", "lsb": "(", "rsb": ")", "lcb": "(", "rcb": ")"}
_TAG_PATTERN = "math|code|b|i|u|p|br|em|strong|sub|sup|span|div"

type _Rule = tuple[str, str | Callable[[re.Match[str]], str]]
_MARKUP_RULES: tuple[_Rule, ...] = (
    (r"[ÂÃ][\x80-\xbf]|â[€\x80].|\u201aÄ.", lambda match: _repair_encoding(match[0])),
    (r"&(?:[a-z]+|#\d+);", lambda match: html.unescape(match[0])),
    (rf"(?i)\[/?(?:{_TAG_PATTERN})\]|</?(?:{_TAG_PATTERN})\s*/?>", " "),
    (r"(?i)\[(?:[a-z ]+ needed|(?:note |n )\d+|[a-z]+\?)\]|(?<=[.,;\"])(?:\[\w{1,3}\])+", ""),
    (r"(?i)-([lr][rsc]b)-", lambda match: _BRACKETS[match[1].lower()]),
    (r"\\(?=[/*])", ""),
    (r"\\frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}", r" \1 over \2 "),
    (r"\\(?:left|right|displaystyle|text|mathrm|mathbb)\b|\\", " "),
    # Piper reads [[...]] as raw phonemes, so square brackets become round ones.
    (r"[\[{]+", "("),
    (r"[\]}]+", ")"),
    (r"``|' ?'|[“”]", '"'),
    (r"\bhttps?://", ""),
    ("[℃℉]", lambda match: unicodedata.normalize("NFKC", match[0])),
    ("[`\u2018\u2019\u00b4]", "'"),
    (r"\*+(?=[^\W\d])|(?<=[^\W\d])\*+|_+", " "),
    (r"\s+", " "),
)
_DETOKENIZATION_RULES: tuple[_Rule, ...] = (
    (r"(?i)(?<=\w) (n't)\b", r"\1"),
    (r"(?i)(?<=[\w.]) ' ?(s|t|re|ve|ll|d|m)(?![\w'-])", r"'\1"),
    (r"(?i)\b(gon|wan) (na)\b|\b(got) (ta)\b", r"\1\2\3\4"),
    (r"(?i)\b([odl]) ' ?(?=[a-z]{3})", r"\1'"),
    (r'(?<!\S)" ([^"]*?) ?"(?![\w])', r'"\1"'),
    # A quotation may start or end in another sentence.
    (r'(?<=[,.?!]) "(?= |$)| "$', '"'),
    (r'(?<!\S)" ', '"'),
    (r"(?<!\S)' ([^']*?) '(?= |$)", r"'\1'"),
    (r"(?<=s) '(?= |$)", "'"),
    (r"([$£€#]) (?=\.?\d)", r"\1"),
    (r"(?<=\d) / (?=\d)", "/"),
    (r"(?<=[\w)]) ?\^ ?(?=[\w(-])", " to the power of "),
    (r"\( ", "("),
    (r" (?=[,;:!?%)]|\.(?!\w))", ""),
    (r"(?<=\w)\. ?\.(?!\.)", "."),
    (r"\(\)", ""),
    (r"^[ ,;:]+|^\.+ |^-+ ", ""),
)
_RESIDUE_RULES: tuple[_Rule, ...] = (
    # One ambiguous number makes spell_out return the whole text unchanged, so retry each token.
    (r"(?<!\S)\S*\d\S*", lambda match: spell_out(match[0])),
    (r"\d+", lambda match: f" {spell_out(match[0])} "),
    # A TTS would read out the names of these symbols.
    (r"[/|<>^~*#=]+", " "),
    (r"(?<!\S)\.(?=[A-Za-z])", ""),
    (r" +(?=[,;:!?)]|\.(?!\w))", ""),
)


@dataclass(frozen=True)
class Example:
    id: str
    """A digest of the raw texts."""
    texts: tuple[str, ...]
    """One or two texts, prepared for synthesis."""
    label: float
    """The class index, or the score."""
    cluster: str
    """Examples in one cluster are not independent."""


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    classes: tuple[str, ...]
    """Empty for a regression. With two classes, the second is the positive one."""
    metrics: tuple[str, ...]
    """The primary metric comes first."""
    train: Sequence[Example] = field(repr=False)
    test: Sequence[Example] = field(repr=False)
    notes: tuple[str, ...] = ()

    @property
    def train_labels(self) -> Floats:
        return np.array([example.label for example in self.train], float)

    @property
    def test_labels(self) -> Floats:
        return np.array([example.label for example in self.test], float)

    @property
    def test_clusters(self) -> Integers:
        return assign_indices(example.cluster for example in self.test)


class Record(msgspec.Struct, gc=False):
    """A labelled row with its raw texts."""

    id: str
    texts: tuple[str, ...]
    label: float
    group: str = ""
    """Its cluster, if the source names one."""

    @classmethod
    def from_texts(cls, texts: Iterable[str], label: float, group: str = "") -> Record:
        normalized = tuple(map(_normalize_unicode, texts))
        return cls(hash_text("\t".join(normalized)), normalized, label, group)

    @property
    def cluster(self) -> str:
        if self.group:
            return self.group
        return hash_text(fold_text(self.texts[0])) if len(self.texts) > 1 else self.id

    @property
    def leakage_keys(self) -> tuple[str, str]:
        """A training row that has either key in common with a test row would leak its label."""
        return self.cluster, "|".join(sorted(map(fold_text, self.texts)))


@dataclass
class Dataset:
    """Every row of a task, before sampling."""

    title: str
    classes: tuple[str, ...]
    metrics: tuple[str, ...]
    train: list[Record]
    test: list[Record]
    held_out: list[Record] = field(default_factory=list)
    """The test rows of another task that uses the same training sample."""
    exclusions: ExclusionCounts = field(default_factory=Counter)
    notes: tuple[str, ...] = ()


def hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def fold_text(text: str) -> str:
    """Remove case, whitespace and punctuation."""
    return _NON_ALPHANUMERIC.sub("", text).casefold()


def _normalize_unicode(text: str) -> str:
    """An id must not depend on how an editor saved accents and spaces."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    return text.strip()


def prepare_text(text: str) -> str:
    """Remove markup, detokenize and spell out numbers. Raise `DataError` if no words remain."""
    if len(text) > 2 * MAX_SENTENCE_LENGTH or "\x1b" in text:
        check_synthesizable(text, "the text")
    text = _apply_rules(_MARKUP_RULES, unicodedata.normalize("NFC", text))
    text = "".join(char for char in text if not unicodedata.category(char).startswith("C"))
    text = spell_out(_apply_rules(_DETOKENIZATION_RULES, text.strip()))
    text = " ".join(_apply_rules(_RESIDUE_RULES, text).split())
    check_synthesizable(text, "the text")
    return text


def _apply_rules(rules: Iterable[_Rule], text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _repair_encoding(text: str) -> str:
    """Restore UTF-8 that was decoded as another encoding, as in STS-B."""
    for encoding in ("latin-1", "cp1252", "mac_roman", "mac_latin2"):
        with suppress(UnicodeError):
            return text.encode(encoding).decode()
    return text


def split_records(
    records: Sequence[Record], test_fraction: float, seed: int, *, is_regression: bool
) -> tuple[list[Record], list[Record]]:
    """Return a stratified training split and test split, with each cluster whole in one."""
    get_stratum = _create_stratifier(records, is_regression)
    clusters = [record.cluster for record in records]
    strata_by_cluster: defaultdict[str, set[float]] = defaultdict(set)
    for cluster, record in zip(clusters, records, strict=True):
        strata_by_cluster[cluster].add(get_stratum(record.label))
    clusters_by_strata: defaultdict[frozenset[float], list[str]] = defaultdict(list)
    for cluster, strata in strata_by_cluster.items():
        clusters_by_strata[frozenset(strata)].append(cluster)
    test_clusters: set[str] = set()
    for members in clusters_by_strata.values():
        # The salt makes this order independent of the one that samples are drawn in.
        order = shuffle_indices([f"split:{cluster}" for cluster in members], seed)
        test_count = round(test_fraction * len(members))
        test_clusters.update(members[index] for index in order[:test_count])
    splits: tuple[list[Record], list[Record]] = [], []
    for cluster, record in zip(clusters, records, strict=True):
        splits[cluster in test_clusters].append(record)
    return splits


def sample_task(
    name: str, dataset: Dataset, train_size: int | None, test_size: int | None, seed: int
) -> Task:
    """Draw a stratified sample of each split. A larger sample starts with every smaller one."""
    exclusions = Counter(dataset.exclusions)

    def iter_examples(
        records: list[Record], row_kind: str, test_keys: Collection[str]
    ) -> Iterator[Example]:
        for record in records:
            if test_keys and any(key in test_keys for key in record.leakage_keys):
                exclusions[row_kind, "with the text, premise or group of a test row"] += 1
                continue
            try:
                texts = tuple(map(prepare_text, record.texts))
            except DataError:
                exclusions[row_kind, "with no words, or too long to synthesize"] += 1
            else:
                yield Example(record.id, texts, record.label, record.cluster)

    def draw_sample(
        records: list[Record], size: int | None, row_kind: str, test_keys: Collection[str] = ()
    ) -> tuple[Example, ...]:
        records = _remove_duplicates(records, row_kind, exclusions)
        strata = _shuffle_strata(records, seed, not dataset.classes)
        # Lazy, so that only the sampled texts are prepared.
        streams = [iter_examples(stratum, row_kind, test_keys) for stratum in strata]
        order = _interleave_strata(list(map(len, strata)))
        examples = (example for index in order for example in islice(streams[index], 1))
        return tuple(islice(examples, size))

    test = draw_sample(dataset.test, test_size, "test row")
    # Unsampled test rows count too, so that the training sample is independent of `test_size`.
    keys = {key for record in (*dataset.test, *dataset.held_out) for key in record.leakage_keys}
    train = draw_sample(dataset.train, train_size, "training row", keys)
    notes = dataset.notes + tuple(
        f"Excluded {format_count(count, row_kind)} {reason}."
        for (row_kind, reason), count in exclusions.items()
        if count
    )
    task = Task(name, dataset.title, dataset.classes, dataset.metrics, train, test, notes)
    _require_distinct_labels(task, "training", train)
    _require_distinct_labels(task, "test", test)
    return task


def _remove_duplicates(
    records: Iterable[Record], row_kind: str, exclusions: ExclusionCounts
) -> list[Record]:
    """Keep the first row with each text, or none if their labels conflict."""
    records_by_id: dict[str, Record] = {}
    duplicate_counts: Counter[str] = Counter()
    conflicting_ids = set()
    for record in records:
        if (original := records_by_id.setdefault(record.id, record)) is not record:
            duplicate_counts[record.id] += 1
            if original.label != record.label:
                conflicting_ids.add(record.id)
    for record_id in conflicting_ids:
        del records_by_id[record_id]
        exclusions[row_kind, "with conflicting labels"] += duplicate_counts.pop(record_id) + 1
    exclusions[row_kind, "with a duplicate text"] += duplicate_counts.total()
    return list(records_by_id.values())


def _create_stratifier(records: Sequence[Record], is_regression: bool) -> Callable[[float], float]:
    """Return a function from a label to its stratum: the class, or the quantile of the score."""
    if not (is_regression and records):
        return float
    scores = sorted(record.label for record in records)
    # An edge is a stratum's minimum. If most scores are tied for lowest, the rest stay separate.
    min_edge = scores[min(bisect_right(scores, scores[0]), len(scores) - 1)]
    edges = [
        max(scores[len(scores) * quantile // _QUANTILE_COUNT], min_edge)
        for quantile in range(1, _QUANTILE_COUNT)
    ]
    return lambda score: bisect_right(edges, score)


def _shuffle_strata(records: list[Record], seed: int, is_regression: bool) -> list[list[Record]]:
    get_stratum = _create_stratifier(records, is_regression)
    if any(record.group for record in records):
        records = sorted(records, key=attrgetter("id"))  # The rows of a group tie in the shuffle.
    strata: defaultdict[float, list[Record]] = defaultdict(list)
    for index in shuffle_indices([record.group or record.id for record in records], seed):
        strata[get_stratum(records[index].label)].append(records[index])
    return [strata[key] for key in sorted(strata)]


def _interleave_strata(sizes: Sequence[int]) -> Iterator[int]:
    """Yield each stratum's index once per row, so that every prefix is proportional to `sizes`."""

    def iter_positions(index: int) -> Iterator[tuple[float, int]]:
        return ((rank / sizes[index], index) for rank in range(sizes[index]))

    return (index for _, index in heapq.merge(*map(iter_positions, range(len(sizes)))))


def _require_distinct_labels(task: Task, split_name: str, examples: Sequence[Example]) -> None:
    if len({example.label for example in examples}) > 1:
        return
    problem = "is empty"
    if examples:
        label = examples[0].label
        value = (
            f"class {quote_text(task.classes[int(label)])}" if task.classes else f"score {label:g}"
        )
        problem = f"has {format_count(len(examples), 'example')}, with only the {value}"
    raise DataError(
        f"{task.name}: the {split_name} sample {problem}. A probe needs at least two "
        f"{'classes' if task.classes else 'different scores'} in each split. Use a larger "
        f"sample, or add rows with other labels. {' '.join(task.notes)}".rstrip()
    )
