"""What BLEU and the word error rate count as a word."""

import regex

# Chinese and Japanese with their punctuation and full-width forms, Tibetan, Yi, and the scripts of South East Asia
# (Thai, Lao, Khmer, Burmese and others), which Unicode marks as needing a dictionary to be broken into words.
_UNSPACED_CHARACTER = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\u3001-\u30ff\uff01-\uff9f"
    r"\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}\p{Line_Break=Complex_Context}]\p{Mark}*"
)


def separate_words(text: str) -> str:
    """Put spaces around each character, with its accents, of the scripts that are written without spaces.

    A whole sentence in such a script would otherwise be a single word. Text in other scripts is left as it is.
    """
    return " ".join(_UNSPACED_CHARACTER.sub(r" \g<0> ", text).split())
