"""The mutable state that the grammar rules read and update."""

from dataclasses import dataclass

from egoground.language.parser.noun_phrases import Chunk, NounPhrase
from egoground.language.query import Mention, Query, Relation

_UNSPECIFIC_RELATIONS = ("with", "mentioned with")


@dataclass
class ClauseState:
    subject: Mention | None = None
    last_anchor: Mention | None = None
    """The most recent anchor, while later modifiers may still attach to it."""
    negated: bool = False
    was_negated: bool = False
    """Whether the previous predicate was negated."""
    lead_tag: str = ""
    """The tag that introduces the next chunk: "select", "approach", "there", "is" or "that"."""
    fronted_relation: Relation | None = None
    """A relation that precedes its subject: "on the desk | is a lamp"."""


class ParserState:
    """A cursor over `chunks`, the partial `query`, and the current `clause`."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks, self.cursor = chunks, 0
        self.query, self.clause = Query(Mention()), ClauseState()
        self.pending_rank = 0
        """An ordinal whose direction has not been read yet, or 0."""
        self.is_target_provisional = False
        """Whether the target is only context ("there are two desks") or an unrecognized word."""
        self.is_target_unrecognized = False
        """Whether the target's noun is out of vocabulary and no predicate has followed it yet."""
        self.is_target_explicit = False
        """Whether "this" or "select" has marked the target."""
        self.is_target_generic = False
        """Whether the target is "something" or "everything", which takes no noun from context."""
        self.has_target_phrase = False
        self.context_mentions: list[Mention] = []
        """The mentions that were read as anchors, viewpoints or non-target subjects."""

    @property
    def subject(self) -> Mention:
        """The current clause's subject, which defaults to the target."""
        return self.clause.subject or self.query.target

    def peek_tag(self, offset: int = 0) -> str:
        """Return the tag of the chunk at `cursor + offset`, or "stop" out of range."""
        index = self.cursor + offset
        return self.chunks[index].tag if 0 <= index < len(self.chunks) else "stop"

    def peek_text(self, offset: int = 0) -> str:
        """Return the words of the chunk at `cursor + offset`, or "" out of range."""
        index = self.cursor + offset
        return self.chunks[index].text if 0 <= index < len(self.chunks) else ""

    def consume_noun_phrase(self) -> NounPhrase | None:
        """Return the next chunk and advance the cursor, if that chunk is a noun phrase."""
        chunk = self.chunks[self.cursor] if self.peek_tag() == "noun" else None
        if not isinstance(chunk, NounPhrase):
            return None
        self.cursor += 1
        self.context_mentions.append(chunk.mention)
        return chunk

    def skip_words(self, text: str) -> None:
        """Report the words of `text` as unparsed. They absorb a pending negation."""
        self.query.unparsed_words += ["not"] * self.clause.negated + text.split()
        self.clause.negated = False

    def consume_rank(self) -> int:
        """Return `pending_rank`, or 1 if there is none, and reset it."""
        rank, self.pending_rank = self.pending_rank, 0
        return max(1, rank)

    def add_relation(self, relation: Relation) -> None:
        """Append `relation` to the query, replacing an unspecific one with the same arguments.

        In "with a lamp | on it", "on" replaces "with".
        """
        relations = self.query.relations
        if relation in relations:
            return
        for previous in relations:
            has_same_arguments = set(previous.arguments) == set(relation.arguments)
            if previous.name in _UNSPECIFIC_RELATIONS and has_same_arguments:
                relation.negated |= previous.negated
                relations.remove(previous)
                break
        relations.append(relation)
