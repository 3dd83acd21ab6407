"""The plurality transformation: change the number of a noun, its determiner and its verb."""

from collections.abc import Iterator
from itertools import islice

from pytest_asrdiff.text_transforms.base import Gap, Request, Rewrite, Sentence
from pytest_asrdiff.text_transforms.lexicon import (
    ADJECTIVES,
    BARE_INFINITIVE_VERBS,
    FINITE,
    NOUNS,
    PAST,
    PRESENT_PLURAL,
    PRESENT_SINGULAR,
    RELATIVE_PRONOUNS,
    SUBJECT_PRONOUNS,
    get_indefinite_article,
    get_lemmas,
    get_noun_plurals,
    get_tag_scores,
    inflect_verb,
    is_form_of,
    is_likely_verb,
    lemmatize_present_verb,
    lemmatize_verb,
    parse_word_set,
    pluralize_noun,
)

# Mass nouns, and those whose plural is rare or means something else.
_SINGULAR_ONLY = parse_word_set("""
    access accession advice agriculture aid air approval assistance attention awareness baggage
    beef behalf behavior behaviour blood brass bread butter cash chaos clay climate cloth clothing
    coal coffee cold commerce competition confidence consent cooperation copper corn cotton courage
    cream custom damage dark dawn deal dirt dust earth east education electricity employment energy
    enlargement environment equipment evidence fire fish flour fog food freedom fruit fuel fun
    furniture future gas glass glue gold good grass gravel ground growth hair half happiness hay
    health heat help homework honey ice importance independence industry information infrastructure
    ink intelligence interest internet iron juice justice knowledge labor labour lack land lead
    leather left legislation light luck luggage lumber mail majority manner meat middle milk mind
    money moon moss mud music nature news north oil paint paper past peace people pepper permission
    personnel play pork present produce progress protection public quarter rain regard research
    respect rest rice right rubbish rust safety sake salt sand scope security sense silk silver sky
    sleep smoke snow soap software soil solidarity soup south space spirit staff steam steel stuff
    sugar sun support tar tea technology thank time tin trade traffic training transport travel
    trouble trust truth union water wax way wealth weather welfare west wheat whole will wind wine
    wood wool work world youth
""")
# Plurals with no singular, or one that means something else.
_PLURAL_ONLY = parse_word_set("""
    affairs arms ashes auspices authorities basics belongings circumstances clothes conditions
    congratulations contents customs details earnings economics ethics finances fisheries funds
    glasses goods greetings headquarters jeans lines means media data nations odds outskirts pants
    pliers politics premises proceedings relations remains resources savings scissors series shorts
    species stairs states statistics surroundings talks terms things tongs trousers minutes others
    words eyes hands feet lives
""")
# In "a pair of X", X has a fixed number and may govern the verb.
_QUANTITY_NOUNS = parse_word_set("""
    amount array batch bit bulk bunch cluster collection combination couple crowd deal dozen flock
    form group half handful heap herd host hundred kind list load lot majority mass million minority
    mix multitude number pack package pair part percentage pile plenty proportion quarter range
    remainder rest row series set sort stack string sum third thousand total type variety cent
""")
# Modifiers that require one grammatical number.
NUMBER_MARKING_MODIFIERS = parse_word_set("""
    certain countless different diverse entire few first individual last lone
    many multiple next numerous only other respective several single sole
    successive united various very whole
""")
# Nouns of time expressions and idioms: "this week", "on the one hand", "in this case".
_IDIOM_NOUNS = parse_word_set("""
    afternoon background basis beginning case century connection context contrary course day decade
    end evening event extent face fact favor favour floor framework front ground hand heart hour
    instance level matter minute moment month morning name need night occasion opinion opportunity
    order outset part period place point purpose reason result run second spring stage start
    subject summer term view week weekend while winter year
""")
# Words that require a plural argument.
_COLLECTIVE_WORDS = parse_word_set("""
    among amongst between both all each together alike respectively combine compare gather collect
    unite differ separate mix sort count
""")
_LINKING_VERBS = parse_word_set("be become remain seem appear constitute represent prove form stay")
_CLAUSAL_VERBS = parse_word_set("""
    accept admit agree argue assume believe claim consider doubt ensure expect fear feel find guess
    hear hope imagine know mean note realise realize say see show suggest suppose suspect tell think
    trust understand wish
""")

_TO_PLURAL = {"this": "these", "that": "those", "a": "", "an": ""}
_TO_SINGULAR = {"these": "this", "those": "that"}
_NEUTRAL_DETERMINERS = parse_word_set("the my your his her its our their")
_PLURAL_VERBS = {"is": "are", "was": "were", "has": "have", "does": "do"}
_SINGULAR_VERBS = {plural: singular for singular, plural in _PLURAL_VERBS.items()}
_SINGULAR_PRONOUNS = parse_word_set("it its itself he him his himself she her herself one")
_PLURAL_PRONOUNS = parse_word_set("they them their theirs themselves ones those")
# None of these can open a clause, as "before" and "as" can.
_PREPOSITIONS = parse_word_set("""
    about above across against along around at behind below beneath beside beyond by down during
    for from in inside into near of off on onto outside over through throughout to toward towards
    under up upon with within without
""")
_CLAUSE_OPENERS = parse_word_set("that if when because although while whether unless but where ;")
_FORMS_OF_ADDRESS = parse_word_set("president gentlemen commissioner")
_MAX_PRONOUN_DISTANCE = 15
_NOUN_PHRASE_TAGS = NOUNS | parse_word_set("AT0 DPS DT0 CRD PNI ORD DTQ")
_POST_HEAD_TAGS = ("PR", "CJ", "PU", "AV", "TO", "VB", "VD", "VH", "VM", "VV", "PN")

# Each noun costs one or two forward passes of the model.
_MAX_NOUNS = 4
# The maximum decrease in log probability from the old form to the new.
_MAX_DROP = 5.0
_MAX_DROP_IF_AMBIGUOUS = 3.0
# A noun that is this probable in its context may be part of an idiom.
_IDIOM_LOG_PROBABILITY = -1.5
_INVARIANT_NOUNS = _SINGULAR_ONLY | _QUANTITY_NOUNS | _IDIOM_NOUNS


def generate_plurality_changes(request: Request) -> Iterator[Rewrite]:
    """Yield one rewrite for each noun that can change, nearest to a target word first."""
    sentence = request.sentence
    heads = request.shuffle_tokens(sentence.word_starts)
    heads.sort(key=lambda head: min((abs(head - i) for i in request.target_indices), default=0))
    changes = ((head, edits) for head in heads if (edits := _get_noun_edits(sentence, head)))
    candidates = list(islice(changes, _MAX_NOUNS))
    pairs = [
        (request.mask_token(head), _mask_edited_noun(request, head, edits))
        for head, edits in candidates
    ]
    gaps = list(dict.fromkeys(gap for pair in pairs for gap in pair))
    likelihoods = dict(zip(gaps, request.model.score_gaps(gaps), strict=True))
    for (head, edits), (old_gap, new_gap) in zip(candidates, pairs, strict=True):
        old = likelihoods[old_gap](sentence[head])
        new = likelihoods[new_gap](edits[head].split()[-1])
        if _is_natural(sentence[head], old, new):
            yield request.build_rewrite(edits)


def _get_noun_edits(sentence: Sentence, head: int) -> dict[int, str] | None:
    word, tag = sentence[head], sentence.get_tag(head)
    if tag not in ("NN1", "NN2") or sentence.is_name(head) or not word.isalpha():
        return None
    singular = next(iter(get_lemmas(word).get("NOUN", ())), None)
    if not singular or singular in _INVARIANT_NOUNS or singular.endswith(("ing", "ness", "ism")):
        return None
    if "NN1" not in get_tag_scores(singular) or (singular == word) != (tag == "NN1"):
        return None
    plural = pluralize_noun(singular)
    # Both libraries invent forms, but seldom the same one.
    if plural == singular or plural not in get_noun_plurals(singular):
        return None
    if plural in _PLURAL_ONLY or word not in (singular, plural):
        return None
    edits = _get_agreement_edits(sentence, head, is_plural=word == plural)
    if edits is None:
        return None
    replacement = singular if word == plural else plural
    # The head may already carry a new article.
    return edits | {head: edits.get(head, word).removesuffix(word) + replacement}


def _mask_edited_noun(request: Request, head: int, edits: dict[int, str]) -> Gap:
    before, after = request.mask_token(head, edits)
    return Gap(before + "".join(edits[head].rpartition(" ")[:2]), after)


def _is_natural(noun: str, old: float | None, new: float | None) -> bool:
    """`old` and `new` are the two forms' log probabilities, or None if out of vocabulary."""
    may_be_idiom = old is not None and old > _IDIOM_LOG_PROBABILITY
    is_ambiguous = may_be_idiom or noun in get_noun_plurals(noun)
    if old is None or new is None:
        return not is_ambiguous
    return old - new < (_MAX_DROP_IF_AMBIGUOUS if is_ambiguous else _MAX_DROP)


def _get_agreement_edits(
    sentence: Sentence, head: int, *, is_plural: bool
) -> dict[int, str] | None:
    """Return the edits that keep agreement when `head` changes number, or None if ambiguous."""
    start = _find_determiner(sentence, head)
    determiner = sentence[start]
    replacements = _TO_SINGULAR if is_plural else _TO_PLURAL
    is_bare_plural = is_plural and _precedes_bare_plural(sentence, start)
    if not (is_bare_plural or determiner in _NEUTRAL_DETERMINERS or determiner in replacements):
        return None
    if is_plural and (determiner == "their" or _requires_plural(sentence, start, head)):
        return None
    if determiner in ("that", "her") and sentence[start - 1] not in _PREPOSITIONS:
        return None
    if not _ends_noun_phrase(sentence, head) or _is_antecedent(sentence, head, is_plural):
        return None
    if is_bare_plural:
        # "we protect consumers of gas" is general, and "a consumer of gas" may not fit.
        first, next_word = start + 1, sentence[head + 1]
        ends_phrase = sentence.get_tag(head + 1)[:2] in ("", "PU") or next_word in _PREPOSITIONS
        if not ends_phrase or next_word in ("of", ",") or not _is_object(sentence, first, head):
            return None
        return {first: f"{get_indefinite_article(sentence[first])} {sentence[first]}"}
    edits = {start: replacements[determiner]} if determiner in replacements else {}
    if _is_object(sentence, start, head):
        # "at a good gain" is an idiom, and "the polluter pays principle" is one noun.
        is_fixed = (sentence[start - 1], determiner) in {("at", "a"), ("at", "an"), ("of", "a")}
        # In "a squirrel makes a nice pet", the object corefers with the subject.
        is_fixed |= determiner in ("a", "an") and sentence[start - 1] in ("make", "makes")
        return None if is_fixed or sentence.has_tag(head + 1, "VVZ") else edits
    verb_edits = _get_verb_edits(sentence, start, head, is_plural)
    return None if verb_edits is None else edits | verb_edits


def _precedes_bare_plural(sentence: Sentence, index: int) -> bool:
    if sentence[index] in _PREPOSITIONS:
        return sentence[index] != "of" and sentence.has_tag(index + 1, "AJ0")
    # A participle may be an adjective, under a determiner of its own: "the parked trucks".
    return sentence.has_tag(index, "VVI", "VVZ") or (
        sentence.has_tag(index, "VVB", "VVD") and sentence[index - 1] in SUBJECT_PRONOUNS
    )


def _requires_plural(sentence: Sentence, start: int, head: int) -> bool:
    """As in "between the plans", "the treaties of Nice and Rome" or "the lobes of her ears"."""
    context = (sentence[i] for i in range(start - 5, head + 6))
    if any(word in _COLLECTIVE_WORDS or is_form_of(word, _COLLECTIVE_WORDS) for word in context):
        return True
    return sentence[head + 1] == "of" and any(
        sentence[i] == "and" or sentence.has_tag(i, "NN2") for i in range(head + 2, head + 6)
    )


def _find_determiner(sentence: Sentence, head: int) -> int:
    index = head - 1
    while sentence[index] in ("own", "same") or (
        sentence.get_tag(index) in {"AJ0", "AJC", "NN1", "NN0"}
        and sentence[index] not in NUMBER_MARKING_MODIFIERS
    ):
        index -= 1
    return index


def _ends_noun_phrase(sentence: Sentence, head: int) -> bool:
    word = sentence[head + 1]
    tag, second_tag = sentence.get_tag(head + 1), sentence.get_tag(head + 2)
    # In "the problems with this tax stem from it", the tagger takes the verb for a noun.
    if sentence.get_tag(head - 1) in NOUNS and is_likely_verb(sentence[head]):
        return tag[:2] in ("VB", "VH", "VM")
    if not word:
        return True
    if word in RELATIVE_PRONOUNS or sentence.is_clitic(head + 1) or word in "'’-/(:":
        return False
    if word in ("and", "or", ","):
        # "the river and sea ports", or an appositive
        if "NOUN" in get_lemmas(sentence[head + 2]) and sentence.get_tag(head + 3) in NOUNS:
            return False
        return second_tag not in NOUNS | ADJECTIVES and (word, second_tag) != (",", "AT0")
    if word == "as" or tag == "VVG":
        return False
    # "the tax paid scheme", or a plural noun that was taken for a verb
    if tag in ("VVN", "VVI", "VVB") and second_tag in NOUNS:
        return sentence.has_tag(head, "NN2") and tag == "VVB"
    return tag.startswith(_POST_HEAD_TAGS)


def _is_antecedent(sentence: Sentence, head: int, is_plural: bool) -> bool:
    """Return whether a later pronoun, or the verb of a relative clause, may agree with it."""
    pronouns = _PLURAL_PRONOUNS if is_plural else _SINGULAR_PRONOUNS
    in_same_clause = True
    for index in sentence.indices[head + 1 :]:
        if sentence[index] in pronouns and index - head <= _MAX_PRONOUN_DISTANCE:
            return True
        is_coordinated = sentence[index - 1] in ("and", "but", "or")
        if sentence[index] in RELATIVE_PRONOUNS and (in_same_clause or is_coordinated):
            verb = sentence.skip_adverbs(index, 1)
            if sentence.has_tag(verb, "V") or lemmatize_present_verb(sentence[verb]):
                return True
        in_same_clause &= sentence.get_tag(index) not in FINITE
    return False


def _is_object(sentence: Sentence, start: int, head: int) -> bool:
    previous = start - 1
    if sentence[previous] == "of":
        governor = sentence[previous - 1]
        is_quantity = {governor, governor.removesuffix("s")} & _QUANTITY_NOUNS
        return sentence.get_tag(previous - 1) in NOUNS | ADJECTIVES and not is_quantity
    if sentence[previous] in _PREPOSITIONS:
        return sentence[previous] != "for" or sentence.get_tag(head + 1) not in FINITE
    if not sentence.has_tag(previous, "VV") or is_form_of(sentence[previous], _LINKING_VERBS):
        return False
    # In "watch the log float", the last word is a verb.
    takes_verb = is_form_of(sentence[previous], BARE_INFINITIVE_VERBS)
    if takes_verb and sentence.has_tag(head - 1, *NOUNS) and lemmatize_present_verb(sentence[head]):
        return False
    if is_form_of(sentence[previous], _CLAUSAL_VERBS):
        return not any(tag[0] == "V" for tag in sentence.tags[head + 1 :])
    return sentence.get_tag(sentence.skip_adverbs(head, 1)) not in FINITE


def _get_verb_edits(
    sentence: Sentence, start: int, head: int, is_plural: bool
) -> dict[int, str] | None:
    if not _starts_clause(sentence, start):
        return None
    # "all the rules are", or a cataphoric pronoun: "if its vote fails the house is"
    if sentence[start - 1] in ("all", "both") or any(
        token in ("its", "their", "his", "her") for token in sentence.tokens[: max(start, 0)]
    ):
        return None
    verb = sentence.skip_adverbs(head, 1)
    if sentence[verb] in _PREPOSITIONS:
        while sentence.get_tag(verb) in NOUNS | ADJECTIVES | {"AT0", "DPS", "PRP", "PRF"}:
            verb += 1
        # After a prepositional phrase, only an auxiliary is reliably the verb.
        if sentence.has_tag(verb, "VV") and not sentence.has_tag(verb, "VVD"):
            return None
    if sentence.get_tag(verb) not in FINITE or sentence.is_clitic(verb):
        return None
    if _has_noun_complement(sentence, verb) or _shares_subject(sentence, verb):
        return None
    word, tag = sentence[verb], sentence.get_tag(verb)
    if word in _PLURAL_VERBS or word in _SINGULAR_VERBS:
        replacement = (_SINGULAR_VERBS if is_plural else _PLURAL_VERBS).get(word)
    elif tag in PAST or tag == "VM0":
        # "cut" and "put" may be present, but then they read as past.
        return {}
    elif is_plural:
        replacement = next(iter(inflect_verb(word, "VBZ")), None) if tag in PRESENT_PLURAL else None
    else:
        replacement = lemmatize_verb(word, "VBZ") if tag in PRESENT_SINGULAR else None
    return {verb: replacement} if replacement else None


def _starts_clause(sentence: Sentence, start: int) -> bool:
    previous = sentence.skip_adverbs(start - (sentence[start - 1] == ","), -1)
    if sentence.is_initial(previous + 1) or sentence[previous] in _CLAUSE_OPENERS:
        return True
    if sentence[previous] in _FORMS_OF_ADDRESS:
        return previous < 6 and sentence[previous - 1] in ("mr", "mr.", "madam", "and", "president")
    return sentence[previous - 1] in ("i", "we") and is_form_of(sentence[previous], _CLAUSAL_VERBS)


def _has_noun_complement(sentence: Sentence, verb: int) -> bool:
    """As in "the report is a success", where both sides have one number."""
    for index in sentence.indices[verb:]:
        if is_form_of(sentence[index], _LINKING_VERBS | {"make"}) or sentence[index] == "as":
            complement = sentence.skip_adverbs(index, 1)
            if sentence[complement] in _PREPOSITIONS:  # "is in my view the answer"
                complement += 2
                while sentence.get_tag(complement) in NOUNS | ADJECTIVES:
                    complement += 1
            while sentence.get_tag(complement) in ADJECTIVES | {"VVN"}:
                complement += 1
            if sentence.get_tag(complement) in _NOUN_PHRASE_TAGS:
                return True
    return False


def _shares_subject(sentence: Sentence, verb: int) -> bool:
    """Return whether a later verb that shows number may have the same subject."""
    for index in sentence.indices[verb + 1 :]:
        previous_word = sentence[sentence.skip_adverbs(index, -1)]
        marks_number = sentence.get_tag(index) in PRESENT_SINGULAR | PRESENT_PLURAL | {"VBD"}
        if marks_number and previous_word not in SUBJECT_PRONOUNS | RELATIVE_PRONOUNS:
            return True
        is_coordinated = previous_word in ("and", "but", "or", ",", "yet", "nor")
        is_present = is_coordinated and lemmatize_present_verb(sentence[index])
        if is_present and not sentence.has_tag(verb, "VVD", "VM0"):
            return True
    return False
