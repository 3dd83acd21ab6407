"""Word alignment and its diff. The edit script is RapidFuzz's, which jiwer also reports."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

from rapidfuzz.distance import Editops, Levenshtein

type Operation = Literal["equal", "substitute", "delete", "insert"]

_OPERATIONS: dict[str, Operation] = {
    "equal": "equal",
    "replace": "substitute",
    "delete": "delete",
    "insert": "insert",
}
_LABELS = ("REF: ", "HYP: ", "     ")
_MARKERS = {"substitute": "S", "delete": "D", "insert": "I"}
_LINE_WIDTH = 100
_CONTEXT_WORDS = 6


class Site(NamedTuple):
    """A reference word or, for an insertion, the gap before it. Sites sort in reading order."""

    word_index: int
    is_word: bool


# Looking a site up is several times faster than creating it.
get_site = lru_cache(4096)(Site)


class Step(NamedTuple):
    """One column of an alignment. An absent word is "".

    `position` is the index of the reference word; for an insertion, of the one that it precedes.
    """

    op: Operation
    reference: str
    hypothesis: str
    position: int

    @property
    def site(self) -> Site:
        return get_site(self.position, self.op != "insert")


class Alignment(Sequence[Step]):
    """The steps from a reference to a hypothesis. They are built only if they are iterated."""

    def __init__(self, reference: Sequence[str], hypothesis: Sequence[str]) -> None:
        self.reference, self.hypothesis = reference, hypothesis
        self.edits: Editops = Levenshtein.editops(reference, hypothesis)

    @cached_property
    def _steps(self) -> tuple[Step, ...]:
        steps: list[Step] = []
        for tag, start, stop, *hypothesis_span in self.edits.as_opcodes().as_list():
            op, words = _OPERATIONS[tag], self.hypothesis[slice(*hypothesis_span)]
            if op == "insert":
                steps += (Step(op, "", word, start) for word in words)
            else:
                steps += (
                    Step(op, self.reference[i], words[i - start] if words else "", i)
                    for i in range(start, stop)
                )
        return tuple(steps)

    def __getitem__(self, index: Any) -> Any:
        return self._steps[index]

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alignment | tuple) and self._steps == tuple(other)

    def __hash__(self) -> int:
        return hash(self._steps)

    def __repr__(self) -> str:
        return repr(self._steps)

    @property
    def error_sites(self) -> list[Site]:
        """One for each error, so a gap with several insertions is repeated."""
        return [get_site(edit[1], edit[0] != "insert") for edit in self.edits.as_list()]

    @property
    def confusions(self) -> list[tuple[str, str]]:
        """The reference word and the hypothesis word of each error."""
        return [
            (
                "" if tag == "insert" else self.reference[index],
                "" if tag == "delete" else self.hypothesis[hypothesis_index],
            )
            for tag, index, hypothesis_index, *_ in self.edits.as_list()
        ]

    @property
    def boundary_surplus(self) -> tuple[int, int]:
        """Insertions less deletions, before the first matching word and after the last.

        Equally short alignments put a gap anywhere in a run of errors, so the whole run counts.
        """
        matches = self.edits.as_matching_blocks()[:-1]
        surplus = len(self.hypothesis) - len(self.reference)
        if not matches:
            return 0, surplus
        return matches[0].b - matches[0].a, surplus - (matches[-1].b - matches[-1].a)


def count_edits(reference: Sequence[str], hypothesis: Sequence[str]) -> tuple[int, int, int]:
    """Return the substitutions, deletions and insertions."""
    tags = [edit[0] for edit in Levenshtein.editops(reference, hypothesis).as_list()]
    return tags.count("replace"), tags.count("delete"), tags.count("insert")


class Cell(NamedTuple):
    op: Operation | Literal["gap"]
    """`gap` stands for a run of matching words that is left out."""
    word: str


def build_diff_columns(alignments: Sequence[Alignment]) -> list[list[Cell]]:
    """Line up hypotheses of one reference. Each column has its cell, then each hypothesis's."""
    rows = [
        {(Site(i, True), 0): Cell("equal", word) for i, word in enumerate(alignments[0].reference)}
    ]
    for alignment in alignments:
        occupancy: Counter[Site] = Counter()
        rows.append({})
        for step in alignment:
            rows[-1][step.site, occupancy[step.site]] = Cell(
                step.op, step.hypothesis or step.reference
            )
            occupancy[step.site] += 1
    keys = sorted({key for row in rows for key in row})
    columns = ([row.get(key, Cell("equal", "")) for row in rows] for key in keys)
    displayed = []
    for is_match, group in groupby(columns, lambda column: all(c.op == "equal" for c in column)):
        run = list(group)
        if is_match and len(run) > 3 * _CONTEXT_WORDS:
            gap = Cell("gap", f"[{len(run) - 2 * _CONTEXT_WORDS:,} words]")
            run[_CONTEXT_WORDS:-_CONTEXT_WORDS] = [[gap] * len(rows)]
        displayed += run
    return displayed


def format_diff(alignment: Alignment) -> str:
    """Return REF above HYP for a terminal, with S, D or I under each error."""
    from wcwidth import wcswidth

    blocks: list[list[list[str]]] = [[]]
    line_width = len(_LABELS[0])
    for reference, hypothesis in build_diff_columns([alignment]):
        word = {"delete": "", "gap": "..."}.get(hypothesis.op, hypothesis.word)
        cells = _escape_word(reference.word), _escape_word(word), _MARKERS.get(hypothesis.op, "")
        width = max(1, *map(wcswidth, cells))
        if blocks[-1] and line_width + width > _LINE_WIDTH:
            blocks.append([])
            line_width = len(_LABELS[0])
        blocks[-1].append([cell + " " * (width - wcswidth(cell)) for cell in cells])
        line_width += width + 1
    return "\n\n".join(
        "\n".join(
            (label + " ".join(column[row] for column in block)).rstrip()
            for row, label in enumerate(_LABELS)
        ).rstrip()
        for block in blocks
    )


def _escape_word(word: str) -> str:
    """Show control characters as escapes, so that a transcript can't drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in word) or "*"
