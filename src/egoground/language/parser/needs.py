"""Requests that give a purpose instead of a category, such as "something to write with"."""

import re

from egoground.language.parser.spelling import NounDictionary, get_lemmas
from egoground.language.parser.tokenizer import join_tokens, tokenize_text

_NEED_BY_STATE = {
    "thirsty|parched|dehydrated": "drink",
    "hungry|starving|peckish": "eat",
    "tired|sleepy|exhausted": "lie down and sleep",
    "cold|freezing|chilly": "keep warm",
    "hot|warm|stuffy|sweating": "cool the air",
    "dark|dim|gloomy": "light the room",
    "raining|rainy|pouring": "stay dry in the rain",
    "bored": "watch or read",
    "dirty|sticky": "wash",
    "wet|soaked": "dry off",
}
_STATE_SUBJECT = r"(?:(?:i|we) (?:am|are|feel)|(?:it|(?:my|the) (?:hands|hair|room)) (?:is|are))"
_DEGREE = r"(?: (?:so|very|too|really|quite|getting|feeling|pretty|a bit|a little|kind of))*"
_GENERIC_NOUN = (
    r"(?:(?:where is|what is|(?:i |we )?(?:want|need)) )?"
    r"(?:(?:some|any)(?:thing|where|place)|whatever"
    r"|(?:the|an?|some|that|any) (?:thing|object|item|stuff|place|spot|device|appliance|tool"
    r"|gadget|machine|furniture)s?)"
)
_SUBJECT = r"(?:i|we|you|one|people)"
_MODAL = r"(?:can|could|should|do|would|might|may|shall)"
_USE = r"(?:(?:use|need|take|go|used|is used) (?:to|for) )?"
_PURPOSE = re.compile(
    rf"{_GENERIC_NOUN}(?P<modifiers>(?: \w+){{0,2}}?) (?P<link>(?:used )?(?:to|for)"
    rf"|(?:that |which |where )?{_SUBJECT}(?: {_MODAL})?|(?:that|which)(?: can| will)?)"
    rf" {_USE}(?P<need>.+)"
)
_QUESTION = re.compile(
    rf"(?:(?:where|what|how) (?:{_MODAL} {_SUBJECT}|{_SUBJECT} {_MODAL}|to)"
    r"|(?:what|(?:what|which) (?:thing|object|device|appliance))"
    r"(?: can| will| is(?= used)|(?= \w+s (?!are |is |do )))|(?:i )?feel like|help me(?: to)?"
    rf"|(?:(?:i|we) )?(?:want|need|would like|have|wish|am going) to|time to) {_USE}(?P<need>.+)"
)
_NON_PURPOSE_VERBS = "be have find locate see look want need mean select choose pick".split()
UNSPECIFIED_NEED = "use"
"""The need of "what should I take?", whose purpose is stated in another clause."""


def find_state_need(text: str) -> str:
    """Return the need that the clause `text` implies, such as "drink" for "i am thirsty", or ""."""
    for states, need in _NEED_BY_STATE.items():
        location = r"(?: (?:in here|here|outside|today|out))?"
        if re.fullmatch(rf"{_STATE_SUBJECT}{_DEGREE} (?:{states}){location}", text):
            return need
    return ""


def split_need(text: str, dictionary: NounDictionary) -> tuple[str, str] | None:
    """Return the purpose that `text` states and a description of its other constraints."""
    match = _PURPOSE.fullmatch(text) or _QUESTION.fullmatch(text)
    if not match:
        return None
    if re.fullmatch(
        r"(?:use|take|bring|do|need|get|grab|go)(?: with me| about it)?", match["need"]
    ):
        return UNSPECIFIED_NEED, "something"
    tokens = tokenize_text(match["need"], dictionary)
    verb = match["need"].split()[0]
    lemma = get_lemmas(verb).get("VERB", ("",))[0]
    # "The thing that | sits on the desk" and "something to | the left" are descriptions.
    is_description = not lemma or (lemma != verb and tokens and tokens[0].tag != "word")
    if is_description and not match.groupdict().get("link", "").endswith("for"):
        return None
    if lemma in _NON_PURPOSE_VERBS and not re.match(r"(?:look|see|have) (?!for)", match["need"]):
        return None
    if re.match(r"know (?:where|which|if|whether)\b", match["need"]):
        return None
    if match.re is _QUESTION:
        # "I want to sit on the sofa" names its target, but "where can I wash the cups" does not.
        names_target = re.search(r"\bthe\b", text) and any(
            dictionary.is_head_noun(word) for word in text.partition(" the ")[2].split()
        )
        is_wish = not text.startswith(("where", "what", "how"))
        return None if names_target and is_wish else (match["need"], "something")
    end = next(
        (
            index
            for index, token in enumerate(tokens[1:-1], start=1)
            if (token.tag in ("relation", "from") and tokens[index + 1].text == "the")
        ),
        len(tokens),
    )
    need = join_tokens(tokens[:end]) if end < len(tokens) else match["need"]
    return need, f"something{match['modifiers']} {join_tokens(tokens[end:])}"
