"""The transformations that need no inflection: homophone, augmentation, adjacent deletion."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path

import regex

from pytest_asrdiff.metrics.phonemes import Pronunciation, get_phonemes
from pytest_asrdiff.metrics.scoring import score
from pytest_asrdiff.stats.sampling import shuffle_indices
from pytest_asrdiff.text_transforms.base import Gap, Request, Rewrite, Sentence
from pytest_asrdiff.text_transforms.lexicon import (
    ADJECTIVES,
    NOUNS,
    SUBJECT_PRONOUNS,
    get_indefinite_article,
    get_lemmas,
    get_tag_scores,
    parse_word_set,
)
from pytest_asrdiff.text_transforms.plurality import NUMBER_MARKING_MODIFIERS

type _SentenceIndex = dict[Pronunciation, dict[str, list[str]]]

HOMOPHONE_BANK = Path(__file__).with_name("homophones.txt")
_WORD = regex.compile(r"[\w'’-]+")
_MARKED_WORD = regex.compile(r"\*([\w']+)")
_SENTENCES_PER_HOMOPHONE = 2
_MAX_SENTENCE_WORDS = 25
# Their pronunciation depends on their sense, so the dictionary can't tell which is spoken.
_HETERONYMS = parse_word_set("""
    a bass bow bows close does dove lead leads live lives minute read row rows sow tear tears use
    uses wind winds wound us
""")
# Spelling variants that the normalizer doesn't treat as equal.
_SPELLING_VARIANTS = parse_word_set(
    "disc discs disk disks racquet racquets blonde ax adz cheque cheques"
)

_MAX_SLOTS = 2
_WORDS_PER_SLOT = 2
# Adverbs without -ly that are grammatical in the middle or at the end of most sentences.
_MID_ADVERBS = parse_word_set("also always still often never now then sometimes already just")
_END_ADVERBS = parse_word_set("again too today here now instead anyway")
_UNMODIFIABLE_WORDS = NUMBER_MARKING_MODIFIERS | parse_word_set("former latter terms order")
_DEGREE_ADVERBS = parse_word_set(
    "only nearly merely highly fairly extremely relatively approximately"
)


def generate_homophones(request: Request) -> Iterator[Rewrite]:
    """Yield other sentences, each containing a homophone of a target word."""
    sentence = request.sentence
    bank, corpus = _index_bank(), _index_corpus(tuple(request.corpus))
    for index in request.rank_targets():
        word = sentence.get_word(index).lower().replace("’", "'")
        pronunciation = get_phonemes(word)
        if pronunciation is None or word in _HETERONYMS:
            continue
        bank_texts, corpus_texts = bank.get(pronunciation, {}), corpus.get(pronunciation, {})
        for homophone in sorted({*bank_texts, *corpus_texts} - {word} - _HETERONYMS):
            is_usable = homophone in bank_texts or _is_common_word(homophone)
            if not is_usable or _is_same_word(word, homophone):
                continue
            texts = [*bank_texts.get(homophone, ()), *corpus_texts.get(homophone, ())]
            usable_texts = (
                texts[position]
                for position in shuffle_indices(texts, request.seed)
                if texts[position] != request.text
                and _contains_word(texts[position], homophone, excluded=word)
            )
            for text in islice(usable_texts, _SENTENCES_PER_HOMOPHONE):
                yield Rewrite(text, [sentence.get_word(index)], [homophone])


def _is_common_word(word: str) -> bool:
    """Outside the bank, a long homophone is nearly always a spelling variant."""
    return bool(get_lemmas(word)) and 2 < len(word) < 8 and word not in _SPELLING_VARIANTS


def _is_same_word(word: str, homophone: str) -> bool:
    has_same_letters = word.replace("'", "") == homophone.replace("'", "")
    return has_same_letters or score(word, homophone).counts.errors == 0


def _contains_word(text: str, word: str, *, excluded: str) -> bool:
    sentence = Sentence(text)
    indices = {sentence.get_word(index).lower(): index for index in sentence.word_starts}
    if word not in indices or excluded in indices:
        return False
    return not sentence.is_name(indices[word]) and not sentence.has_tag(indices[word], "NP0")


@cache
def _index_bank() -> _SentenceIndex:
    """An asterisk marks each word that a sentence of the bank was written for."""
    lines = HOMOPHONE_BANK.read_text(encoding="utf-8").splitlines()
    return _index_sentences({line.replace("*", ""): _MARKED_WORD.findall(line) for line in lines})


@lru_cache(maxsize=2)
def _index_corpus(corpus: tuple[str, ...]) -> _SentenceIndex:
    return _index_sentences(
        {text: words for text in corpus if len(words := _WORD.findall(text)) <= _MAX_SENTENCE_WORDS}
    )


def _index_sentences(words_by_text: dict[str, list[str]]) -> _SentenceIndex:
    index: _SentenceIndex = defaultdict(lambda: defaultdict(list))
    for text, words in words_by_text.items():
        for word in dict.fromkeys(map(str.lower, words)):
            if pronunciation := get_phonemes(word):
                index[pronunciation][word].append(text)
    return index


def generate_augmentations(request: Request) -> Iterator[Rewrite]:
    """Insert an adjective or adverb that the model proposes next to a target word."""
    sentence = request.sentence
    # A slot is identified by the index of the token that follows it.
    slots = {
        slot: index
        for index in request.rank_targets()
        for slot in (index, sentence.get_word_span(index).stop)
        if _classify_slot(sentence, slot)
    }
    for slot, index in islice(slots.items(), _MAX_SLOTS):
        previous = slot - 1
        before, after = request.mask_token(previous)
        proposals = request.model.propose_insertions(
            Gap(before + sentence[previous], after), request.seed
        )
        accepted = (word for word in proposals if _fits_slot(sentence, slot, word))
        for word in islice(accepted, _WORDS_PER_SLOT):
            yield Rewrite(sentence.insert_after(previous, word), [sentence.get_word(index)], [word])


def _classify_slot(sentence: Sentence, slot: int) -> str | None:
    left_tag, right_tag = sentence.get_tag(slot - 1), sentence.get_tag(slot)
    if not sentence.is_word(slot - 1) or sentence.is_clitic(slot):
        return None
    if sentence[slot] in ("", ".", "!", "?"):
        has_verb = any(tag[0] == "V" for tag in sentence.tags)
        return "end" if has_verb and left_tag[:2] in ("NN", "NP", "VV", "PN", "AJ") else None
    if sentence.is_name(slot) or sentence[slot] in _UNMODIFIABLE_WORDS:
        return None
    starts_noun_phrase = sentence.has_tag(slot - 1, "AT0", "DPS", "POS", "PRP", "PRF", "AJ0")
    if starts_noun_phrase and right_tag in ("NN0", "NN1", "NN2", "AJ0"):
        is_participle = right_tag == "AJ0" and sentence[slot].endswith("ing")
        is_ambiguous = is_participle or left_tag == right_tag or sentence.is_name(slot - 1)
        return None if is_ambiguous else "adjective"
    follows_subject = left_tag in NOUNS or sentence[slot - 1] in SUBJECT_PRONOUNS
    if follows_subject and right_tag in ("VVZ", "VVB", "VVD"):
        return "middle"
    follows_auxiliary = left_tag[:2] in ("VB", "VH", "VM") and left_tag[2] not in "GN"
    return "middle" if follows_auxiliary and sentence.has_tag(slot, "V", *ADJECTIVES) else None


def _fits_slot(sentence: Sentence, slot: int, word: str) -> bool:
    if not word.isalpha() or not get_phonemes(word) or word in sentence.tokens:
        return False
    slot_type, tags = _classify_slot(sentence, slot), get_tag_scores(word)
    if slot_type == "adjective":
        article = sentence[slot - 1]
        agrees = article not in ("a", "an") or article == get_indefinite_article(word)
        return agrees and tags.get("AJ0") == 0 and "ADJ" in get_lemmas(word) and word != "own"
    if word.endswith("ly") and tags.get("AV0") == 0 and "ADV" in get_lemmas(word):
        return word not in _DEGREE_ADVERBS
    return word in (_END_ADVERBS if slot_type == "end" else _MID_ADVERBS)


def generate_adjacent_deletions(request: Request) -> Iterator[Rewrite]:
    """Delete both neighbours of a target word."""
    sentence = request.sentence
    starts = sentence.word_starts
    for index in request.rank_targets():
        position = starts.index(index)
        neighbours = starts[max(position - 1, 0) : position] + starts[position + 1 : position + 2]
        # A TTS pronounces an isolated word badly, and the error would be attributed to the ASR.
        if len(starts) - len(neighbours) < 2:
            continue
        edits = {i: "" for neighbour in neighbours for i in sentence.get_word_span(neighbour)}
        # Delete a comma that would start the text or be next to other punctuation.
        for neighbour in neighbours:
            next_index = sentence.get_word_span(neighbour).stop
            if sentence[next_index] in {",", ";", ":"} and not sentence.is_word(neighbour - 1):
                edits[next_index] = ""
            elif sentence[neighbour - 1] in {",", ";", ":"} and not sentence.is_word(next_index):
                edits[neighbour - 1] = ""
        yield Rewrite(sentence.apply_edits(edits), [sentence.get_word(index)], [])
