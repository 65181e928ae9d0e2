"""The parser's entry point: it reduces a sentence to an action, a description and a goal."""

import re
from dataclasses import dataclass, field, replace

from egoground.language.lexicon import ROOM_NAME
from egoground.language.parser.clauses import Clause, split_clauses
from egoground.language.parser.descriptions import parse_description
from egoground.language.parser.imperatives import Imperative, read_imperative, split_arguments
from egoground.language.parser.needs import UNSPECIFIED_NEED, find_state_need, split_need
from egoground.language.parser.spelling import NounDictionary
from egoground.language.parser.tokenizer import (
    VIEWPOINT_TAGS,
    get_word_tag,
    join_tokens,
    split_words,
    tokenize_text,
)
from egoground.language.query import Mention, Query

_FUNCTION_WORDS = ("the", "a", "an", "to", "is", "it", "and", "of", "i", "you", "me", "my")
_COMMAND_START = r"\w+ (?:(?:me|up|off|on) )?(?:the|my|an?) |(?:can|could|would) you "


@dataclass
class _Segment:
    """A command or a description, which may span several clauses."""

    clause: Clause
    text: str
    """The command's arguments, or the description."""
    command: Imperative | None = None
    is_rejected: bool = False
    """Whether the segment names what is not the target: "do not bring the pen"."""


@dataclass
class _Request:
    """The parts of a sentence, as normalized text."""

    description: str = ""
    rejections: list[str] = field(default_factory=list)
    goal: str = ""
    need: str = ""
    corrected_text: str = ""
    """A description that a correction replaced. It supplies the noun of "no, the blue one"."""
    unparsed_text: str = ""
    action: str | None = None
    object_command: Imperative | None = None
    """The command whose object is the target."""


def parse_query(text: str, dictionary: NounDictionary | None = None) -> Query:
    """Parse `text` into a `Query`. Words that match no rule are reported and never raise."""
    dictionary = dictionary or NounDictionary()
    words = split_words(text)
    open_class_words = [word for word in words if get_word_tag(word) == "word"]
    lexicon_word_count = sum(map(str.isalpha, words)) - sum(map(str.isalpha, open_class_words))
    if dictionary.is_foreign_text(open_class_words, lexicon_word_count):
        return Query(Mention(), unparsed_words=_filter_words(words), is_understood=False)
    words = [dictionary.correct_spelling(w) if w in open_class_words else w for w in words]
    clauses = split_clauses(" ".join(words))
    request = _Request()
    for segment in _group_clauses(clauses, request, dictionary):
        _add_segment(request, segment, dictionary)
    query = _build_query(request, dictionary)
    query.asks_count = any(clause.asks_count for clause in clauses)
    query.selects_any |= any(clause.asks_existence for clause in clauses)
    return query


def _group_clauses(
    clauses: list[Clause], request: _Request, dictionary: NounDictionary
) -> list[_Segment]:
    """Merge `clauses` into segments, apply the corrections, and move states to `request.need`."""
    segments: list[_Segment] = []
    for clause in clauses:
        earlier_words = (word for segment in segments for word in segment.text.split())
        need = find_state_need(clause.text)
        # In "there is a desk. it is dark", the state describes the desk.
        if need and not any(map(dictionary.is_head_noun, earlier_words)):
            request.need = need
            continue
        previous = segments[-1] if segments else None
        command = _read_command(clause, previous, clause is clauses[-1], dictionary)
        segment = _Segment(clause, command.arguments if command else clause.text, command)
        rejection = re.match(r"(?:not|instead of|rather than) (?=the |that |my )", clause.text)
        if command and command.is_prohibition:
            segment.is_rejected = True
        elif rejection and not previous and clause is not clauses[-1]:
            segment.text, segment.is_rejected = clause.text[rejection.end() :], True
        elif previous and clause.is_correction and not rejection and not previous.is_rejected:
            request.corrected_text = segments.pop().text
            _apply_correction(previous, segment, dictionary)
        elif (
            previous
            and not (command or clause.starts_sentence or split_need(clause.text, dictionary))
            and (not previous.is_rejected or clause.separator == "and")
        ):
            previous.text += f" {clause.separator} {clause.text}"
            continue
        segments.append(segment)
    return segments


def _read_command(
    clause: Clause, previous: _Segment | None, is_last: bool, dictionary: NounDictionary
) -> Imperative | None:
    """Return the command in `clause`, unless it states a need or a viewpoint."""
    if split_need(clause.text, dictionary):
        return None
    command = read_imperative(clause.text, dictionary)
    first_word, _, remainder = clause.text.partition(" ")
    if not (command or previous) and get_word_tag(first_word) == "word":
        is_name = not any(map(dictionary.is_head_noun, clause.text.split()[:2]))
        if is_name and re.match(_COMMAND_START, remainder):  # "robot | open the door"
            command = read_imperative(remainder, dictionary)
    if not command and re.match(r"face (?:the|my) ", clause.text):
        command = Imperative("face", remainder, is_intransitive=True)
    if not command:
        return None
    tags = [token.tag for token in tokenize_text(clause.text, dictionary)]
    has_main_clause = not is_last or any(tag in ("is", "select", "one") for tag in tags[1:])
    if has_main_clause and any(tag in VIEWPOINT_TAGS for tag in tags[:2]):
        return None  # "stand at the door, | it is the left one"
    # "The lamps are tall and | light the desk" continues a statement.
    follows_statement = clause.separator == "and" and previous and not previous.command
    has_pronoun_object = re.match(r"(?:it|them|one)\b|$", command.arguments)
    return None if follows_statement and not (has_pronoun_object or "select" in tags) else command


def _apply_correction(previous: _Segment, segment: _Segment, dictionary: NounDictionary) -> None:
    """Complete the correction `segment` with the parts of `previous` that it does not replace."""
    if segment.command:
        return
    segment.command = previous.command
    tokens = tokenize_text(previous.text, dictionary)
    relation_indices = [i for i, t in enumerate(tokens) if t.tag == "relation" or t.text == "to"]
    first_tokens = tokenize_text(segment.text, dictionary)[:1]
    if relation_indices and any(t.tag == "relation" or t.text == "to" for t in first_tokens):
        # "The pen on the desk, no, | on the shelf"
        segment.text = f"{join_tokens(tokens[: relation_indices[-1]])} {segment.text}"
    elif previous.command:
        goal = split_arguments(
            replace(previous.command, arguments=previous.text), dictionary
        ).goal_text
        if goal:  # "put the pen on the desk, no, | the shelf"
            segment.text = previous.text.rpartition(goal)[0] + segment.text


def _add_segment(request: _Request, segment: _Segment, dictionary: NounDictionary) -> None:
    command, text = segment.command, segment.text
    separator = segment.clause.separator if request.description else ""
    if segment.is_rejected:
        if command:
            text = split_arguments(replace(command, arguments=text), dictionary).object_text
        request.rejections += [text] * bool(text)
        if command and command.is_selection and not request.description:
            request.description = "the one"  # "do not choose the red jar" selects another jar
    elif need_and_text := split_need(text, dictionary):
        need, text = need_and_text
        if need == UNSPECIFIED_NEED:  # "I spilled tea, | what should I use?"
            need, request.description = request.need or request.description, ""
        elif request.object_command:
            request.unparsed_text += f" {segment.text}"
            return
        request.need, request.description = need, text
        request.action = command.action if command else request.action
    elif command:
        _add_command(request, replace(command, arguments=text), separator, dictionary)
    else:
        request.description += f" {separator} {text}"


def _add_command(
    request: _Request, command: Imperative, separator: str, dictionary: NounDictionary
) -> None:
    """Add the object and the goal of `command`. The first object that is acted on is the target."""
    arguments, previous = split_arguments(command, dictionary), request.object_command
    action = f"{command.action} {arguments.particle}".strip()
    request.unparsed_text += f" {arguments.unparsed_text}"
    if not arguments.object_text:
        if arguments.goal_text or not previous or previous.is_selection or previous.is_intransitive:
            request.action = action if command.arguments or not request.action else request.action
        request.goal = arguments.goal_text or request.goal
        return
    if previous and not (previous.is_selection or previous.is_intransitive or command.is_selection):
        if command.action == previous.action and not (request.goal or arguments.goal_text):
            request.description += f" and {arguments.object_text}"
        else:
            request.unparsed_text += f" {command.action} {command.arguments}"
        return
    description = request.description
    if previous and previous.is_selection != command.is_selection:
        description = description.replace(" find ", " go to ")  # the earlier object is context
    elif description and not (previous or command.is_selection):
        # "The plant looks dry, | bring the bucket" does not describe the bucket.
        has_viewpoint = any(t.tag in VIEWPOINT_TAGS for t in tokenize_text(description, dictionary))
        if parse_description(arguments.object_text, dictionary).target.noun and not has_viewpoint:
            request.unparsed_text += description * (len(description.split()) > 1)
            description = ""
    description = re.sub(rf"^\s*go to the {ROOM_NAME}$", "", description)
    verb = "go to" if command.is_intransitive and not command.is_selection else "find"
    separator *= bool(description)
    request.description = f"{description} {separator} {verb} {arguments.object_text}"
    request.action, request.object_command, request.goal = action, command, arguments.goal_text


def _build_query(request: _Request, dictionary: NounDictionary) -> Query:
    description = request.description
    if not description and request.rejections and request.action:
        description = request.rejections.pop()  # "do not drop the jar, | put it on the shelf"
    rejections = "".join(f" . not {text}" for text in request.rejections if description)
    query = parse_description(description + rejections, dictionary)
    if not query.target.noun and request.corrected_text and query.is_understood:
        query.target.noun = parse_description(request.corrected_text, dictionary).target.noun
    if request.need and not query.target.noun:
        query.target.need = " ".join(request.need.split())
        query.selects_any = query.is_understood = True
    if request.goal:
        destination = parse_description(request.goal, dictionary)
        if not query.is_understood:  # in "put this | on the shelf", only the goal is in the room
            query = parse_description(request.goal, dictionary)
        query.destination = destination if destination.is_understood else None
        query.unparsed_words += destination.unparsed_words
    query.action = request.action
    query.unparsed_words = _filter_words(query.unparsed_words + request.unparsed_text.split())
    return query


def _filter_words(words: list[str]) -> list[str]:
    """Return the unique `words`, without punctuation and `_FUNCTION_WORDS`."""
    words = " ".join(words).split()
    return list(dict.fromkeys(w for w in words if w[0].isalnum() and w not in _FUNCTION_WORDS))
