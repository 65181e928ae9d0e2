"""Splitting of a sentence into clauses, without its greetings, politeness and question frames."""

import re
from dataclasses import dataclass

_SEPARATOR = r"(?:^| )([.,;!?:()]|and then|and|then|but)(?= |$)"
_COURTESY = (
    r"please|pls|kindly|thanks?(?: you)?(?: (?:very |so )?much| a lot)?|cheers|for (?:me|us)"
    r"|if you (?:can|could|would|please|do not mind|have time)|if possible|right (?:now|away)|asap"
    r"|when(?:ever)? you (?:can|(?:have|get) (?:a|the) \w+)|(?:will|would|could|can) you$"
)
_GREETING = (
    r"(?:hey|hi|hello|howdy|yo|ok|okay|good (?:morning|afternoon|evening))(?: there| robot| \w+$)?"
    r"|u+[mh]+|erm?|hm+|oh|yes|yeah|yep|alright|excuse me|pardon me|i (?:think|guess|believe)"
    r"|do me a favou?r|be a dear|so(?= now| where| what| can| could)"
)
_SMALL_TALK = (
    r"robot|(?:good|great|nice|well) (?:job|work|done|night)|(?:good ?)?bye|see you(?: later)?"
    r"|(?:(?:that is|sounds|looks|very) )?(?:good|great|perfect|fine|cool|awesome|wrong|enough)"
    r"|never ?mind|forget it|sure|all right|help|now|quick|listen|how are you.*|you are welcome"
    r"|try|let me \w+|have a (?:nice|good|great) \w+|my bad"
    r"|(?:(?:wait|hold on|hang on|just) )?(?:a|one) (?:second|sec|moment|minute)"
)
_CORRECTION = (
    r"(?:no |oh |or )*(?:no$|nope|wait$|wait no|no wait|sorry|oops|actually|rather(?! than)"
    r"|i meant?|make (?:that|it)(?= the | an? )|scratch that|correction|on second thoughts?"
    r"|i changed my mind|no(?= the | my | not ))"
)
_UNPUNCTUATED_CORRECTION = (
    r"^((?:not|instead of|do not \w+|forget) (?:the|my)(?: (?!to |you |and |but )\w+){1,6}?)"
    r" (?=(?:get|bring|fetch|grab|take|give|find)(?: me)? (?:the|my) )"
)
_COUNT_QUESTION = (
    r"(?:.*\b)?(?:how many|(?:the|what) number of)|(?:\w+ you )?count(?= the| all| my)"
)
_ASK = r"(?:(?:can|could|would|will) you (?:please )?)?(?:tell|show) (?:me|us)|do you know|i wonder"
_EXISTENTIAL = r"(?:is|are) there|do (?:you|we|i) (?:have|see)|can you see|(?:if|whether) there \w+"
_PREDICATE = r"(?:is |are |(?:do|can) you see |do (?:we|i) have )(?:there |sitting |lying )?"
_QUESTION_RULES = [
    (rf"^(?:{_ASK}) (?=where|what|which|how|if|whether)", ""),
    (r"^where (?:did|have|do(?= you)) (?:i|we|you) (?:leave|left|put|keep|drop|store)", "where is"),
    (r"^where (?:i|we) (?:left|put|can find)|^where (?:\w+ )?(?:i|we|you) find", "where is"),
    (r"^where (?!is |are )(.+) (?:is|are|went)$", r"where is \1"),
    (r"^(?:have you seen|i (?:can not|could not) (?:find|see)|i am looking for)", "where is"),
    (r"^(?:(?:i|we) (?:would like|could use)|(?:can|could|may) (?:i|we) (?:please )?"
     r"(?:have|get|borrow|see)|(?:how|what) about) (?!to |you )", "i want "),
    (r"\ba drink$", "something to drink"),
    (r"\ba (?:snack|bite)$", "something to eat"),
    (r"\b(?:both|either) (?=the (?:\w+ ){1,3}(?:and|or) the )", ""),
    (r"^where (?:does|do|should) ((?:the|this|these|my) .+) go$", r"where can i put \1"),
    (r"\b(?:search|check|scan) (the .+?) for ((?:the|my|an?|some) .+)", r"find \2 at \1"),
    (r"(how many .+) (?:does|do) (the .+) (?:have|hold|contain)$", r"\1 in \2"),
    (r"^what (?:does|do) (.+) (?:have|hold)(?: on it| on top)?$", r"what is on \1"),
    (r"^what (?:does|do) (.+) (?:contain|have in(?:side)?(?: it)?)$", r"what is in \1"),
    (r"^what is (the .+?)(?: sitting| standing| resting)? on$", r"the thing supporting \1"),
    (rf"^what {_PREDICATE}(?=(?:the )?(?:closest|nearest|f[au]rthest) )", "the thing "),
    (rf"^(?:what(?: else| all)?|(?:what|which) (?:things|objects|items)) {_PREDICATE}"
     r"(?!the |this |that |an? |your |my |it\b|up$|going |happening)", "everything "),
    (r"^(?:list |name )?(?:whatever|what) is (?=on |in |under )", "everything "),
]  # fmt: skip


@dataclass
class Clause:
    separator: str
    """The punctuation or conjunction before the clause, or "." for the first one."""
    text: str
    is_correction: bool = False
    """Whether the clause replaces the previous one: "the pen, no, | the stapler"."""
    asks_count: bool = False
    asks_existence: bool = False

    @property
    def starts_sentence(self) -> bool:
        return self.separator in ".;!?:"


def split_clauses(text: str) -> list[Clause]:
    """Split the normalized `text` at punctuation and conjunctions, and drop the empty clauses."""
    text = re.sub(r"(?<=\w) (?=no wait |i mean |or rather |no sorry )", " , ", text)
    text = re.sub(_UNPUNCTUATED_CORRECTION, r"\1 , ", text)
    parts = re.split(_SEPARATOR, text)
    clauses: list[Clause] = []
    clause = Clause(".", "")
    for separator, part in zip([".", *parts[1::2]], parts[::2], strict=True):
        if not clause.starts_sentence:
            clause.separator = separator
        part = _strip_courtesy(part.strip())
        while match := re.match(rf"(?:{_CORRECTION})\b", part):
            part, clause.is_correction = _strip_courtesy(part[match.end() :].strip()), bool(clauses)
        if part:
            clause.text = part
            _rewrite_question(clause)
            clauses.append(clause)
            clause = Clause(",", "")
    return clauses


def _strip_courtesy(text: str) -> str:
    text = re.sub(rf"^(?:(?:{_COURTESY}|{_GREETING})\b ?)+", "", text)
    text = re.sub(rf"(?: (?:{_COURTESY}|now|instead|again|too|as well))+$", "", text)
    return "" if re.fullmatch(_SMALL_TALK, text) else text


def _rewrite_question(clause: Clause) -> None:
    """Rewrite a question in `clause.text` as a description of the objects that answer it."""
    text = clause.text
    for pattern, replacement in _QUESTION_RULES:
        text = re.sub(pattern, replacement, text)
    if match := re.match(_COUNT_QUESTION, text):
        clause.asks_count = True
        text = re.sub(rf" (?:{_EXISTENTIAL}|there are|in total)\b", "", text[match.end() :])
        text = "all" + text
    elif match := re.match(rf"(?:{_EXISTENTIAL}) ", text):
        clause.asks_existence, text = True, "where is " + text[match.end() :]
    clause.text = text
