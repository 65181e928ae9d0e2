"""Recognition of an imperative clause, and the split of its arguments into object and goal.

Any word can be the verb. The verb lists only decide the cases that structure leaves ambiguous.
"""

import re
from dataclasses import dataclass

from egoground.language.parser.spelling import NounDictionary, get_lemmas
from egoground.language.parser.tokenizer import Token, get_word_tag, join_tokens, tokenize_text

SELECTION_VERBS = (
    "select choose pick find locate identify click want point show look search".split()
)
"""Verbs that only refer to their object, so that a later clause may refine or replace it."""
_PLACEMENT_VERBS = """put place set lay leave drop hang stick throw toss stow store stash park stack
move slide push shove drag position insert load pour tuck dump deposit rest lean mount attach pin
return relocate hide chuck pop keep pack install prop drape spread discard shift pile stuff slip
plug arrange scoot""".split()
"""Verbs after which "on the desk" is the goal rather than a description of the object."""
_INTRANSITIVE_VERBS = """go come walk run drive head move stand wait stay stop look turn knock tap
point step climb roll return travel lie rest lean check press push pull search reach work
start park dock hurry vacuum sweep mop dust clean spin""".split()
"""Words that are verbs, not nouns, before a preposition."""
_INSTRUMENT_VERBS = "wipe clean fill refill cover cut wash dry scrub dust mop sweep polish".split()
"""Verbs after which "with a towel" is an instrument."""
_NON_VERBS = "be will can may might must well still even like up down out off while".split()

_REQUEST = (
    r"(?:can|could|would|will) (?:you|we|someone)(?: mind| be (?:so kind as|able) to)?|let us"
    r"|(?:i|we) (?:want|need|would like) (?:you )?to"
    r"|(?:\w+ ){1,6}(?:if you (?:could|would)|for you to|possible to)"
    r"|(?:do not forget|remember|try|be sure|make sure|you (?:need|have)|your task is|time) to"
    r"|you (?:should|must)|why do not you|help me(?: to)?|go ahead|do you mind|(?:can|could|may) i"
    r"|(?:go|come)(?= (?:get|grab|fetch|find|check|bring|take|pick|put|turn|open|close|see|look"
    r"|wait|stand|sit) )"
)
_ADVERB = r"please|just|now|first|also|so|maybe|instead|only|(?!\w*[p]ly |fly |tally )\w{3,}ly"
_PROHIBITION = r"(?:i )?do not(?: ever| bother with)?|never(?! mind)|no need to|stop(?= \w+ing )"
_REJECTION = r"forget(?: about)?|ignore|disregard|skip|avoid|never mind|leave(?= .* (?:alone|be)$)"
_IDIOM = (
    r"(?:take|have|keep|snap) an? (?:\w+ )?(?:look|peek|picture|photo|eye|seat) (?:of|at|on|in)"
    r"|get (?:rid|hold) of|take care of|dispose of|make sure(?: that)?|(?:check|see) (?:if|whether)"
    r"|make your way to|back away from"
)
_PARTICLE = r"up|down|off|out|away|back|aside|apart|together"
_PREPOSITION = (
    r"(?:next|close|closer) to|in front of|on top of|to|towards?|into|onto|on|in|at|for|by|near"
    r"|inside|under|underneath|behind|beside|around|through|over|past|from|with"
)
_DETERMINER_TAGS = ("the", "a", "this", "all", "another", "it", "one", "number")
_PRONOUN = r"(?:it|them|this|that|these|those|me|us|yourself|(?:this|that) one|)"
_ADJUNCT = (
    r" (?:because|since|so (?:that|i|we|you|it)|in order to|using|until|unless|without \w+ing"
    r"|(?:before|after|when|while|if|once) (?:i|we|you|it|\w+ing))\b.*"
)


@dataclass
class Imperative:
    action: str
    """The verb with its particle or preposition."""
    arguments: str
    """The rest of the clause."""
    is_intransitive: bool = False
    """Whether `arguments` is a location, as in "go to | the door"."""
    is_prohibition: bool = False

    @property
    def verb(self) -> str:
        return self.action.split()[0]

    @property
    def is_selection(self) -> bool:
        text = f"{self.action} {self.arguments}"
        is_pickup = self.verb == "pick" and re.search(r" (?:up|off)\b(?! to| against)", text)
        return self.verb in SELECTION_VERBS and not is_pickup


@dataclass
class Arguments:
    object_text: str
    """Empty if the object is a pronoun."""
    goal_text: str = ""
    unparsed_text: str = ""
    particle: str = ""
    """A particle that follows the object: "off" in "turn the fan off"."""


def read_imperative(text: str, dictionary: NounDictionary) -> Imperative | None:
    """Return the command in the clause `text`, or None if it does not start with a verb."""
    frame = re.match(rf"(?:(?:{_REQUEST}|({_PROHIBITION})|{_ADVERB}) )*", text)
    assert frame is not None
    text, is_prohibition = text[frame.end() :], frame[1] is not None
    is_request = is_prohibition or bool(re.search(rf"\b(?:{_REQUEST}) ", frame[0] + text))
    if match := re.match(rf"(?:({_REJECTION})|{_IDIOM}) ", text):
        arguments = re.sub(r" (?:alone|be)$", "", text[match.end() :])
        return Imperative(match[0].strip(), arguments, False, is_prohibition or bool(match[1]))
    verb, _, arguments = text.partition(" ")
    if is_request and verb.endswith("ing"):  # "would you mind | folding"
        verb = get_lemmas(verb).get("VERB", (verb,))[0]
    if verb in ("give", "hand", "pass", "bring", "offer", "get", "fetch"):  # "give Ann | the pen"
        recipient = re.match(r"(\w+) (?=the |an? |my )", arguments)
        arguments = (
            arguments[recipient.end() :]
            if recipient and get_word_tag(recipient[1]) == "word"
            else arguments
        )
    if not _is_verb(verb, arguments, is_request and bool(frame[0]), dictionary):
        return None
    match = re.match(
        rf"(?:(?:me|us) (?!to\b))?(?:(?:over|straight|right|directly|back|up) (?=to\b))?"
        rf"(?P<particle>(?:{_PARTICLE})\b ?)?(?P<preposition>(?:{_PREPOSITION})\b ?)?",
        arguments,
    )
    assert match is not None
    action = f"{verb} {match['particle'] or ''}{match['preposition'] or ''}".strip()
    is_phrasal = (match["preposition"] or "").strip() in ("", "on", "in", "for", "over")
    is_intransitive = not is_phrasal or verb in ("go", "stand", "sit", "wait", "approach")
    arguments = arguments[match.end() :]
    if side := re.match(r"the (?:left|right|front|back|side) of ", arguments):
        action, arguments = f"{action} {side[0].strip()}", arguments[side.end() :]
    return Imperative(action, arguments, is_intransitive, is_prohibition)


def _is_verb(word: str, arguments: str, is_request: bool, dictionary: NounDictionary) -> bool:
    """Return whether the clause-initial `word` is a verb, judging by the `arguments` after it."""
    tag = get_word_tag(word)
    next_word = arguments.partition(" ")[0]
    if word in _NON_VERBS or not word.isalpha():
        return False
    if tag in ("appearance", "position", "entering"):  # "lower the blinds", not "lower shelf"
        has_object = re.match(r"(?:up |off )?(?:the|my|both|this) |(?:it|them)$", arguments)
        return bool(has_object) and word in get_lemmas(word).get("VERB", ())
    if tag not in ("word", "select", "filler"):
        return False
    is_noun = dictionary.is_head_noun(word)
    tokens = tokenize_text(arguments, dictionary)
    if is_noun and not (next_word in ("on", "off", "up", "in") or _starts_object(tokens, True)):
        is_unambiguous = word in _INTRANSITIVE_VERBS and word not in ("rest", "tap", "roll", "step")
        return is_unambiguous and next_word in ("to", "towards", "by", "next", "under", "around")
    lemmas = get_lemmas(word)
    if word not in lemmas.get("VERB", ()):  # a new coinage, such as "declutter", is in no table
        return not lemmas and tag == "word" and _starts_object(tokens, is_strict=True)
    if (is_request and not is_noun) or _starts_object(tokens, is_strict=is_noun):
        return True
    is_only_verb = "NOUN" not in lemmas or tag == "select"
    if re.match(
        r"(?:up|down|off|out|away|back|over) (?!against|of |from |to the (?:left|right))", arguments
    ):
        return next_word != "over" or not is_noun
    if word in ("switch", "power", "flip", "flick", "plug", "put") and next_word in ("on", "in"):
        return not re.match(
            r"\w+ (?:the |an? )?(?:\w+ )?(?:wall|floor|left|right|corner)$", arguments
        )
    if not tokens or re.match(
        rf"(?:{_PREPOSITION}|{_PARTICLE}|here|there|left|right)\b", arguments
    ):
        return is_only_verb or (word in _INTRANSITIVE_VERBS and not is_noun)
    # A command without an article resembles a compound noun: "wipe counter", "water bottle".
    head = next((token.text for token in tokens if token.tag not in ("appearance", "position")), "")
    is_common_verb = word in (
        *_PLACEMENT_VERBS,
        *_INSTRUMENT_VERBS,
        "get",
        "close",
        "check",
        "press",
    )
    is_adjective = "ADJ" in lemmas and word not in ("open", "close", "shut", "clean")
    is_compound = is_adjective or word == "swivel" or dictionary.is_noun(f"{word} {next_word}")
    return not is_compound and (is_only_verb or (is_common_verb and dictionary.is_noun(head)))


def _starts_object(tokens: list[Token], is_strict: bool) -> bool:
    """Return whether `tokens` start with a determiner or a pronoun.

    `is_strict` also rules out what follows a noun in "table | the lamp is on".
    """
    if not tokens:
        return False
    first, tags = tokens[0], [token.tag for token in tokens]
    if first.text == "that":
        has_determiner = tags[1:2] in ([], ["one"], ["appearance"]) or (
            tags[1] == "word" and not tokens[1].text.endswith("s")
        )
    else:
        has_determiner = first.tag in _DETERMINER_TAGS or first.text.startswith(("the ", "your"))
    if not is_strict:
        return has_determiner or first.text in ("me", "us")
    head_tag = next((tag for tag in tags[1:] if tag not in ("appearance", "position")), "")
    has_copula = "is" in tags and "that" not in tags
    return has_determiner and head_tag == "word" and first.tag != "number" and not has_copula


def split_arguments(command: Imperative, dictionary: NounDictionary) -> Arguments:
    """Separate the object of `command` from its goal, its particle and its adjuncts."""
    text, unparsed_text = command.arguments, ""
    if command.is_selection:
        return Arguments("" if re.fullmatch(_PRONOUN, text) else text)
    instrument = r"| with (?!.* (?:it|top)$).*" * (command.verb in _INSTRUMENT_VERBS)
    if match := re.search(_ADJUNCT + instrument, text):
        text, unparsed_text = text[: match.start()], match[0]
    text = re.sub(r"(?: (?:back|over))? (?:to (?:me|us)|t?here)$| an? (?:bit|little)$", "", text)
    text = re.sub(r"(?<=\w) (?:down )?off (?:of )?(?=the |my |an? )", " from on ", text)
    text = re.sub(r" from (?=the (?:floor|ground)\b)", " from on ", text)
    text = re.sub(r"(?<=\w) out of (?=the |my |an? )", " from inside ", text)
    particle = ""
    particle_pattern = rf"(?<!\bthe)(?<!\bis) ({_PARTICLE}|(?:on|in|over|around|open|shut)$)"
    if match := re.search(rf"{particle_pattern}(?=$| (?:to|on|in|into|onto|under|by|at)\b)", text):
        text, particle = text[: match.start()] + text[match.end() :], match[1]
    tokens = tokenize_text(text, dictionary)
    for start, token in enumerate(tokens[:-1]):  # a purpose: "open the window | to let air in"
        word = tokens[start + 1].text.split()[0]
        if token.text == "to" and not dictionary.is_head_noun(word) and "VERB" in get_lemmas(word):
            tokens, unparsed_text = tokens[:start], f"{join_tokens(tokens[start:])} {unparsed_text}"
            break
    # "Throw out the jar on the shelf" and "leave the fan on the desk on" have no goal.
    is_removal = command.action.endswith((" out", " away")) and command.verb != "put"
    is_placement = command.verb in _PLACEMENT_VERBS and not is_removal
    takes_goal = particle in ("down", "back", "away") or (is_placement and particle != "on")
    index = None if command.is_intransitive else _find_goal(command.verb, tokens, takes_goal)
    object_text, goal_text = join_tokens(tokens[:index]), ""
    if index is not None:
        goal = tokens[index + (tokens[index].text == "over" and tokens[index + 1].text == "to") :]
        if goal[0].tag != "position" and goal[0].value != "farthest from":
            goal_text = join_tokens(goal[1:])
        elif goal[0].tag == "position" and any(
            token.tag == "word" for token in goal[1:2]
        ):  # "to the left | desk"
            goal_text = join_tokens(goal).partition(" ")[2]
        else:  # "in the corner" and "away from the door" name no object as the goal
            unparsed_text = f"{join_tokens(goal)} {unparsed_text}"
    is_pronoun = re.fullmatch(_PRONOUN, object_text)
    return Arguments("" if is_pronoun else object_text, goal_text, unparsed_text, particle)


def _find_goal(verb: str, tokens: list[Token], takes_goal: bool) -> int | None:
    """Return the index of the token that starts the goal. `takes_goal` admits "on" and "under"."""
    if verb in ("open", "close", "shut", "lock", "unlock"):  # "the door to the closet"
        return None
    takes_goal |= bool(tokens) and bool(re.fullmatch(_PRONOUN, tokens[0].text))
    candidates = []
    for index, token in enumerate(tokens[1:], start=1):
        previous, next_text = tokens[index - 1], join_tokens(tokens[index + 1 : index + 2])
        is_predicate = (
            previous.tag in ("is", "that", "not", "from", "distance", "and") and index > 1
        )
        is_participle = previous.text.endswith(("ed", "ing")) and previous.tag == "filler"
        is_superlative = bool(re.search(r"\b(?:clos|near|f[au]rth)est\b", token.text))
        if (
            is_predicate
            or is_participle
            or is_superlative
            or (not next_text and token.tag != "position")
        ):
            continue
        if token.text in ("to", "into", "onto", "toward", "towards") or (
            next_text == "to" and token.text == "over"
        ):
            return index
        is_region = token.tag == "position" and token.text.startswith(("to ", "in ", "into "))
        is_location = token.tag == "relation" and token.value not in ("with", "supporting")
        if takes_goal and (is_region or is_location) and next_text != "it":
            candidates.append(index)

    def get_priority(index: int) -> tuple[bool, bool, bool, int]:
        """Prefer the last "in", then the last "on": "the jar by the oven | on the shelf"."""
        value, anchor = tokens[index].value, join_tokens(tokens[index + 1 : index + 3])
        is_support = value in ("in", "on") and anchor not in ("the floor", "the wall")
        is_relation = tokens[index].tag == "relation"
        return (
            is_support and value == "in",
            is_support,
            is_relation,
            index if is_support else -index,
        )

    return max(candidates, key=get_priority, default=None)
