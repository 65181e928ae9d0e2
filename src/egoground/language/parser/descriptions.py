"""Parsing of an object description: a left-to-right pass that dispatches each chunk to a rule."""

from egoground.language.parser.attachment import (
    attach_attribute,
    attach_pronoun_relation,
    attach_relation,
)
from egoground.language.parser.coordination import split_targets
from egoground.language.parser.distances import parse_distance
from egoground.language.parser.noun_phrases import Chunk, NounPhrase, NounPhraseChunker
from egoground.language.parser.spelling import NounDictionary
from egoground.language.parser.state import ClauseState, ParserState
from egoground.language.parser.target_resolution import (
    add_compound_anchor,
    infer_target_noun,
    resolve_noun_phrase,
    skip_unknown_relation,
)
from egoground.language.parser.tokenizer import Token, tokenize_text
from egoground.language.plurals import have_same_head
from egoground.language.query import Attribute, Distance, Mention, Query

_DISTANCE_RELATIONS = ("farthest from", "closest to", "near", "next to")


def parse_description(text: str, dictionary: NounDictionary) -> Query:
    """Parse the normalized `text`, which describes one target or a list of targets."""
    chunker = NounPhraseChunker(tokenize_text(text, dictionary), dictionary)
    queries = [
        _parse_chunks(chunks, dictionary) for chunks in split_targets(chunker.chunk_tokens())
    ]
    query, *query.conjuncts = queries
    shared_noun = next(filter(None, (conjunct.target.noun for conjunct in queries)), "")
    for conjunct in queries:  # "the red and the blue towel"
        if not conjunct.target.noun and not conjunct.selects_all:
            conjunct.target.noun = shared_noun
    query.unparsed_words = chunker.unparsed_words + [
        word for conjunct in queries for word in conjunct.unparsed_words
    ]
    return query


def _parse_chunks(chunks: list[Chunk], dictionary: NounDictionary) -> Query:
    state = ParserState(chunks)
    while state.cursor < len(chunks):
        chunk = chunks[state.cursor]
        state.cursor += 1
        if isinstance(chunk, NounPhrase):
            resolve_noun_phrase(state, chunk)
        else:
            _dispatch_token(state, chunk)

    query, target = state.query, state.query.target
    if not target.noun and (query.view_target or not state.is_target_generic):
        infer_target_noun(state)
    add_compound_anchor(query, dictionary)
    if state.pending_rank > 1:  # an ordinal without a direction counts from the viewer
        target.attributes.append(Attribute("front", rank=state.pending_rank))
    _remove_disconnected_relations(query)
    has_constraint = target.attributes or target.excluded_nouns
    selects_everything = query.selects_all and state.is_target_generic
    query.is_understood = bool(
        target.noun
        or query.relations
        or (state.has_target_phrase and (has_constraint or selects_everything))
    )
    return query


def _remove_disconnected_relations(query: Query) -> None:
    """Remove the relations among rejected or unparsed mentions, which constrain no target."""
    mentions = {query.target, query.view_target, query.view_origin} - {None}
    remaining = list(query.relations)
    while connected := [
        relation
        for relation in remaining
        if not mentions.isdisjoint([*relation.arguments, relation.alternative_subject])
    ]:
        mentions.update(mention for relation in connected for mention in relation.arguments)
        remaining = [relation for relation in remaining if relation not in connected]
    query.relations = [relation for relation in query.relations if relation not in remaining]


def _read_relation(
    state: ParserState, name: str, text: str, distance: Distance | None = None
) -> None:
    """Attach the relation `name`, which the words `text` express, and annotate the result."""
    previous_relations, start = list(state.query.relations), state.cursor
    negation = "not " * (state.clause.negated and text != "without")
    attach_relation(state, name)
    phrases = [chunk.mention for chunk in state.chunks[start:] if isinstance(chunk, NounPhrase)]
    relations = [r for r in state.query.relations if r not in previous_relations]
    for relation in [*relations, *filter(None, [state.clause.fronted_relation])]:
        if not relation.text:
            anchor_texts = dict.fromkeys(anchor.text for anchor in relation.anchors)
            is_pronoun = not any(mention.text in anchor_texts for mention in phrases[:3])
            anchor_text = "it" if is_pronoun else " and ".join(anchor_texts)
            relation.text, relation.distance = f"{negation}{text} {anchor_text}", distance
            relation.is_comparative = name != "farthest from" or "rthe" in text or "most" in text


def _read_distance(state: ParserState, token: Token) -> None:
    """Attach a distance to the relation that follows it: "two feet | from the door"."""
    next_tag, next_text = state.peek_tag(), state.peek_text()
    has_preposition = next_tag in ("from", "of", "relation") or next_text == "to"
    if has_preposition and state.peek_tag(1) in ("noun", "it"):
        chunk = state.chunks[state.cursor]
        state.cursor += 1
        name = chunk.value if isinstance(chunk, Token) else ""
        name = "distance from" if name in ("", *_DISTANCE_RELATIONS) else name
        _read_relation(state, name, f"{token.text} {next_text}", parse_distance(token.text))
    elif next_text.startswith("from ") or next_tag == "appearance":  # "from me", "tall"
        state.cursor += 1
        state.skip_words(f"{token.text} {next_text}")
    else:
        state.skip_words(token.text)


def _dispatch_token(state: ParserState, token: Token) -> None:
    clause, query = state.clause, state.query
    state.is_target_unrecognized &= token.tag in ("appearance", "comma")
    match token.tag:
        case "stop":
            state.clause = ClauseState()
        case "comma" | "and":
            # Negation distributes over "or": "not by the door | or under the desk".
            clause.negated = token.text == "or" and clause.was_negated
            follows_target = state.peek_text(-2) == query.target.text and not clause.last_anchor
            if token.text == "or" and follows_target and state.peek_tag() == "noun":
                clause.lead_tag, query.selects_any = "is", True  # "a jar | or a bottle"
            clause.last_anchor = None
        case "that":
            clause.lead_tag = "that"
        case "is" if clause.lead_tag != "that":
            clause.last_anchor, clause.lead_tag = None, "is"
        case "than":
            if phrase := state.consume_noun_phrase():  # later predicates describe this object
                clause.subject = phrase.mention
                if phrase.mention.noun and not have_same_head(
                    phrase.mention.noun, query.target.noun
                ):
                    state.skip_words(f"than {phrase.text}")
        case "select" | "approach" | "there":
            state.clause = ClauseState(lead_tag=token.tag, fronted_relation=clause.fronted_relation)
        case "is target":
            if clause.subject and not have_same_head(clause.subject.noun, query.target.noun):
                query.target = clause.subject
        case "it":
            clause.subject, clause.last_anchor = query.target, None
        case "not" | "no" | "non":
            clause.negated = True
        case "ordinal":
            state.pending_rank = int(token.value)
        case "appearance" | "position":
            attach_attribute(state, token)
        case "facing" | "standing":
            if phrase := state.consume_noun_phrase():
                clause.last_anchor = phrase.mention
                if token.tag == "facing":
                    query.view_target = phrase.mention
                else:
                    query.view_origin = phrase.mention
            elif state.peek_tag() == "it":
                state.cursor += 1
        case "from" if state.pending_rank and state.peek_tag() == "noun":
            _read_relation(state, "closest to", "from")  # "second | from the door"
        case "from" if query.view_target and clause.last_anchor is query.view_target:
            if phrase := state.consume_noun_phrase():  # "facing the bed | from the door"
                query.view_origin = phrase.mention
        case "from" if state.peek_text(-2) == query.target.text and state.peek_tag() == "noun":
            # "The jar | from the shelf". "Everything from the table" excludes the chairs at it.
            _read_relation(state, "on" if state.is_target_generic else "at", "from")
        case "entering":
            query.view_origin = Mention("door")
        case "of":
            # "The left one of the chairs" names the target; "a box of tissues" does not.
            if (phrase := state.consume_noun_phrase()) and not query.target.noun:
                query.target.noun, state.is_target_provisional = phrase.mention.noun, True
            elif phrase and not have_same_head(phrase.mention.noun, query.target.noun):
                query.unparsed_words += phrase.mention.noun.split()
        case "without":
            clause.negated = True
            _read_relation(state, "with", "without")
        case "relation":
            _read_relation(state, token.value, token.text)
        case "distance":
            _read_distance(state, token)
        case "unknown":
            skip_unknown_relation(state, token.text)
        case "of it":
            attach_pronoun_relation(state, token.value)
