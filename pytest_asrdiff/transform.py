"""Text transformations, which make follow-up sentences for metamorphic tests.

Each returns all its cases, best first, or an empty list if it doesn't apply.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import overload

from pytest_asrdiff.runtime import rewriting
from pytest_asrdiff.runtime.context import get_session
from pytest_asrdiff.runtime.rewriting import CustomTransformation
from pytest_asrdiff.text_transforms.base import Case


def homophone(text: str, *, words: Iterable[str] = (), seed: int = 0) -> list[Case]:
    """Find other sentences that contain a homophone of a word of `text`.

    Args:
        text: The source sentence, in English.
        words: The words to find homophones of. By default, all.
        seed: Determines the order of the words and the choice of sentences.
    """
    return rewriting.apply_transformation(get_session(), "homophone", text, words=words, seed=seed)


def augmentation(text: str, *, words: Iterable[str] = (), seed: int = 0) -> list[Case]:
    """Insert one adjective or adverb into `text`.

    Args:
        text: The source sentence, in English.
        words: The words to insert next to. By default, any.
        seed: Determines the positions and the inserted words.
    """
    return rewriting.apply_transformation(
        get_session(), "augmentation", text, words=words, seed=seed
    )


def adjacent_deletion(text: str, *, words: Iterable[str] = (), seed: int = 0) -> list[Case]:
    """Delete both neighbours of a word of `text`, with one case for each word.

    Args:
        text: The source sentence, in English.
        words: The words whose neighbours to delete. By default, all.
        seed: Determines the order of the cases.
    """
    return rewriting.apply_transformation(
        get_session(), "adjacent_deletion", text, words=words, seed=seed
    )


def plurality(text: str, *, words: Iterable[str] = (), seed: int = 0) -> list[Case]:
    """Change the number of one noun of `text`, with its determiner and verb in agreement.

    Args:
        text: The source sentence, in English.
        words: The nouns nearest to these words are changed first.
        seed: Determines the order of nouns that are equally near.
    """
    return rewriting.apply_transformation(get_session(), "plurality", text, words=words, seed=seed)


def tense(text: str, *, words: Iterable[str] = (), seed: int = 0) -> list[Case]:
    """Convert `text` from the present tense to the past.

    Args:
        text: The source sentence, in English.
        words: The words to record in `Case.aimed_at`. They don't affect the follow-up.
        seed: Has no effect. All transformations have the same signature.
    """
    return rewriting.apply_transformation(get_session(), "tense", text, words=words, seed=seed)


@overload
def register[F: CustomTransformation](function: F, /, *, name: str | None = None) -> F: ...
@overload
def register[F: CustomTransformation](*, name: str | None = None) -> Callable[[F], F]: ...
def register[F: CustomTransformation](
    function: F | None = None, /, *, name: str | None = None
) -> F | Callable[[F], F]:
    """Register a custom transformation. Use it as `@register` or `@register(name=...)`.

    Args:
        function: Takes a text, and returns a follow-up, an iterable of follow-ups or None.
        name: The name in reports. By default, that of `function`.
    """
    if function is None:
        return partial(register, name=name)
    rewriting.register_transformation(function, name)
    return function
