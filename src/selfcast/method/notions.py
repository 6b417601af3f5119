"""Matching notions against text: whole words in sequence, lemmatised, ignoring case and punctuation."""

import re
import unicodedata
from functools import cache, lru_cache

import simplemma

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces: each character is a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+|\d+")
_CONTRACTION = re.compile(r"(?<=\w)['’ʼ](?:s|d|m|ll|re|ve)\b|n['’]t\b")
_FUNCTION_WORDS = """
    a about above accordingly across actually additionally after afterwards again against all almost along already also
    alternatively although always am among an and another any anyway anything are around as at be because been before
    being below besides between beyond both but by ca can cannot certainly clearly consequently conversely could despite
    did do does down due during each either else enough equivalently etc eventually ever every everything finally first
    firstly for from further furthermore had has have he hence her here hers him his hmm how however i if in indeed
    initially inside instead into is it its itself just last lastly least less let likewise many may maybe me meanwhile
    might more moreover most much must my namely neither never nevertheless next no none nonetheless nor not nothing now
    obviously of off oh ok okay on once only onto or other otherwise ought our ours out over overall own per perhaps
    quite rather really respectively same second secondly several shall she should similarly simply since so some
    something specifically still subsequently such than that the their theirs them then thence there thereby therefore
    these they third thirdly this those though through throughout thus till to together too toward towards ultimately
    under unless until up upon us very via wait was we well were what whatever when whence whenever where whereas
    whereby wherever whether which while who whom whose why will with within without wo would yes yet you your yours
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion
"""


def normalise(text: str) -> str:
    """The text's lemmas with a space around each, so that `in` between two results matches whole words."""
    return " " + "".join(map(_lemmas, text.split()))


def is_filler(notion: str) -> bool:
    """Whether a normalised notion is only function words, connectives, single letters or numbers."""
    words = notion.split()
    if len(words) > 1 and re.search(f"[{_UNSPACED}]", notion):
        return False
    return all(len(word) == 1 or word.isdigit() or word in _function_lemmas() for word in words)


@cache
def _function_lemmas() -> frozenset[str]:
    return frozenset(normalise(_FUNCTION_WORDS).split())


@lru_cache(maxsize=1 << 18)
def _lemmas(chunk: str) -> str:
    words = _WORD.findall(_CONTRACTION.sub("", unicodedata.normalize("NFKC", chunk).casefold()))
    return "".join(_lemma(word) + " " for word in words)


@lru_cache(maxsize=1 << 16)
def _lemma(word: str) -> str:
    return simplemma.lemmatize(word, lang="en").casefold() if len(word) > 1 and not word.isdigit() else word
