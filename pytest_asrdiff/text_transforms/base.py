"""The inputs and outputs of a text transformation, and the tagged sentence that it edits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import regex

from pytest_asrdiff.stats.sampling import shuffle_indices
from pytest_asrdiff.text_transforms.lexicon import tag_tokens

_CLITIC = r"(?:n['’]t|['’](?:s|m|re|ve|ll|d))\b"
_TOKEN = regex.compile(
    rf"(?<=\w){_CLITIC}|\bcan(?=not\b)|(?:\p{{L}}\.){{2,}}|\b(?:mrs?|ms|dr|prof)\."
    rf"|[$£€]?\w(?:(?!{_CLITIC})(?:\w|[-'’./@&](?=\w)|(?<=\d)[,:](?=\d)))*%?|\S",
    regex.IGNORECASE,
)
_WORD_CHARACTER = regex.compile(r"\w")
_TERMINATORS = {".", "!", "?"}
_MASK = "\0"


@dataclass(frozen=True, repr=False)
class Case:
    """A source text, and one follow-up that a transformation made from it.

    Attributes:
        transformation: The name of the transformation.
        source: The original text.
        follow_up: The transformed text.
        aimed_at: The target words in `source`, normalized.
        changed: The new or altered words in `follow_up`, normalized. A deletion has none.
        keeps_source: False if `follow_up` is a different sentence, not an edit of `source`.
    """

    transformation: str
    source: str
    follow_up: str
    aimed_at: tuple[str, ...]
    changed: tuple[str, ...]
    keeps_source: bool = True

    def __repr__(self) -> str:
        return f"Case({self.transformation}: {self.source!r} -> {self.follow_up!r})"


class Rewrite(NamedTuple):
    """The output of a transformation, before it is normalized into a `Case`."""

    follow_up: str
    target_words: Sequence[str]
    changed_words: Sequence[str]


class Gap(NamedTuple):
    """The text on each side of one masked word."""

    before: str
    after: str


class MaskedModel(Protocol):
    def score_gaps(self, gaps: Sequence[Gap]) -> Sequence[Callable[[str], float | None]]:
        """For each gap, map a word to its log probability, or to None if out of vocabulary."""

    def propose_insertions(self, gap: Gap, seed: int) -> list[str]:
        """Sample words to insert at `gap`. Probable ones tend to come first."""


@dataclass(frozen=True)
class Request:
    """The input of a transformation."""

    text: str
    target_words: tuple[str, ...]
    seed: int
    normalize: Callable[[str], tuple[str, ...]]
    model: MaskedModel
    corpus: Sequence[str] = ()

    @cached_property
    def sentence(self) -> Sentence:
        return Sentence(self.text)

    @cached_property
    def target_indices(self) -> list[int]:
        """The indices of the tokens that start one of `target_words`."""
        words = {index: self.sentence.get_word(index) for index in self.sentence.word_starts}
        return [
            index
            for index, word in words.items()
            if {word.lower(), *self.normalize(word)}.intersection(self.target_words)
        ]

    def rank_targets(self) -> list[int]:
        """Return the targets, or else all words. Short words are less informative and come last."""
        indices = self.target_indices if self.target_words else self.sentence.word_starts
        return sorted(
            self.shuffle_tokens(indices), key=lambda i: len(self.sentence.get_word(i)) < 4
        )

    def shuffle_tokens(self, indices: Sequence[int]) -> list[int]:
        keys = [f"{index}:{self.text}" for index in indices]
        return [indices[position] for position in shuffle_indices(keys, self.seed)]

    def mask_token(self, index: int, edits: Mapping[int, str] | None = None) -> Gap:
        """Return the context of token `index`, after `edits`."""
        text = self.sentence.apply_edits({**(edits or {}), index: _MASK})
        before, _, after = text.rpartition(_MASK)
        # The model treats a text without final punctuation as truncated.
        return Gap(before, after if after.rstrip()[-1:] in _TERMINATORS else f"{after}.")

    def build_rewrite(self, edits: dict[int, str]) -> Rewrite:
        """Apply `edits`. If no target word is in the text, the edited words are the targets."""
        sentence = self.sentence
        targets = [sentence.get_word(index) for index in self.target_indices or sorted(edits)]
        originals = {sentence[index] for index in edits}
        words = (word for i in sorted(edits) for word in sentence.get_word(i, edits).split())
        changed = [word for word in words if word not in originals]
        return Rewrite(sentence.apply_edits(edits), targets, changed)


class Sentence:
    """A tokenized text that can be edited without changing its case or punctuation.

    Tokens are words, punctuation marks and clitics such as "n't". `sentence[index]` is the token
    in lower case. Out of range, it and its tag are "", so that rules need no bounds checks.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._matches = list(_TOKEN.finditer(text))
        self.tokens = [match[0].lower().replace("’", "'") for match in self._matches]
        self.indices = range(len(self.tokens))
        self.word_starts = [i for i in self.indices if self.is_word(i) and not self.is_clitic(i)]

    def __getitem__(self, index: int) -> str:
        return self.tokens[index] if index in self.indices else ""

    def get_tag(self, index: int) -> str:
        """Return the part of speech, as a CLAWS5 tag."""
        return self.tags[index] if index in self.indices else ""

    def has_tag(self, index: int, *prefixes: str) -> bool:
        return self.get_tag(index).startswith(prefixes)

    @cached_property
    def tags(self) -> list[str]:
        # A sentence-initial capital would make the tagger take "Rice" for a proper noun.
        words = [self._matches[i][0] if self.is_name(i) else self[i] for i in self.indices]
        return tag_tokens(words, cased=not self.text.isupper() and words != self.tokens)

    def is_word(self, index: int) -> bool:
        return bool(_WORD_CHARACTER.search(self[index]))

    def is_clitic(self, index: int) -> bool:
        return self.is_word(index) and self.is_word(index - 1) and not self._get_space_before(index)

    def is_initial(self, index: int) -> bool:
        """Return whether no word of the same sentence precedes token `index`."""
        index -= 1
        while self[index] and not self.is_word(index) and self[index] not in _TERMINATORS:
            index -= 1
        return not self.is_word(index)

    def is_name(self, index: int) -> bool:
        """Return whether the token has a capital that its position doesn't explain."""
        token = self._matches[index][0]
        if self.text.isupper():
            return False
        return token[1:] != token[1:].lower() or (token[0].isupper() and not self.is_initial(index))

    def skip_adverbs(self, index: int, step: int) -> int:
        """Return the nearest index in direction `step` (1 or -1) of neither an adverb nor "not"."""
        index += step
        while self.has_tag(index, "AV0", "XX0") or self[index] in ("all", "both"):
            index += step
        return index

    def get_word_span(self, index: int) -> range:
        """Return the indices of the word that contains token `index`, clitics included."""
        start, stop = index, index + 1
        while self.is_clitic(start):
            start -= 1
        while self.is_clitic(stop):
            stop += 1
        return range(start, stop)

    def get_word(self, index: int, edits: Mapping[int, str] | None = None) -> str:
        span = self.get_word_span(index)
        return "".join((edits or {}).get(i, self._matches[i][0]) for i in span).strip()

    def apply_edits(self, edits: Mapping[int, str]) -> str:
        """Return the text with tokens replaced, each in its original's case. "" deletes one."""
        text, needs_capital, pending_space = "", False, None
        for index, match in enumerate(self._matches):
            token = self._match_case(index, edits[index]) if index in edits else match[0]
            space = self._get_space_before(index)
            if not token:
                was_capitalized = match[0][0].isupper() and not self.text.islower()
                needs_capital |= self.is_initial(index) and was_capitalized
                pending_space = space if pending_space is None else pending_space
                continue
            if needs_capital and self.is_word(index):
                token, needs_capital = token[0].upper() + token[1:], False
            # A token inherits the space of a deleted predecessor, unless it is attached.
            text += (pending_space if space and pending_space is not None else space) + token
            pending_space = None
        return text + self.text[self._matches[-1].end() :]

    def insert_after(self, index: int, word: str) -> str:
        end = self._matches[index].end()
        return f"{self.text[:end]} {word.upper() if self.text.isupper() else word}{self.text[end:]}"

    def _match_case(self, index: int, token: str) -> str:
        if self.text.isupper() and len(self.word_starts) > 1:
            return token.upper()
        if self._matches[index][0][0].isupper() and self.is_initial(index):
            return token[:1].upper() + token[1:]
        return token

    def _get_space_before(self, index: int) -> str:
        start = self._matches[index - 1].end() if index else 0
        return self.text[start : self._matches[index].start()]
