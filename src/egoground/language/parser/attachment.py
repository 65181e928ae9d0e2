"""Grammar rules that attach each attribute and relation to its subject and anchors."""

from dataclasses import replace

from egoground.language.lexicon import PART_NOUNS, POSITION_PATTERNS
from egoground.language.parser.noun_phrases import NounPhrase
from egoground.language.parser.state import ParserState
from egoground.language.parser.target_resolution import merge_into_target
from egoground.language.parser.tokenizer import Token
from egoground.language.plurals import have_same_head, singularize_noun
from egoground.language.query import Attribute, Relation

_RANKED_RELATIONS = ("closest to", "farthest from", "left of", "right of")
_INTRANSITIVE_RELATIONS = ("on", "above", "under", "in")
"""Relations whose anchor may be omitted: "a desk with a box underneath"."""
_ROOM_SURFACES = ("wall", "floor")
_POSITION_ATTRIBUTES = (*POSITION_PATTERNS, "left", "right")


def attach_attribute(state: ParserState, token: Token) -> None:
    """Attach an appearance or position `token` outside a noun phrase to an anchor or a subject."""
    query, clause, anchor = state.query, state.clause, state.clause.last_anchor
    is_side, is_position = token.value in ("left", "right"), token.tag == "position"
    is_possessed = any(
        relation.name == "with" and anchor in relation.anchors for relation in query.relations
    )
    if is_possessed and (is_side or token.value == "highest"):  # "with a lamp | on top"
        attach_pronoun_relation(state, f"{token.value} of" if is_side else "on")
        return
    if is_side and not anchor and state.subject is not query.target and query.target.noun:
        attach_pronoun_relation(state, f"{token.value} of")  # "there is a lamp | to the left"
        return
    modifies_anchor = (
        anchor is not None
        and anchor.noun not in _ROOM_SURFACES
        and (is_position or clause.lead_tag == "that" or not anchor.noun)
    )
    view_target = query.view_target
    if is_side and anchor and view_target and have_same_head(anchor.noun, view_target.noun):
        modifies_anchor = False  # "facing the sink, the cup by the sink | on the left"
    mention = anchor if anchor and modifies_anchor else state.subject
    rank = state.consume_rank() if is_position else 1
    text = "not " * clause.negated + token.text
    attribute = Attribute(token.value, clause.negated, rank, token.is_comparative, text)
    mention.attributes.append(attribute)
    clause.negated, clause.was_negated = False, clause.negated


def attach_relation(state: ParserState, relation_name: str) -> None:
    """Consume the anchors that follow the relation `relation_name` and add it to the query."""
    if [state.peek_tag(offset) for offset in range(3)] == ["and", "relation", "noun"]:
        # Coordinated relations have one anchor: "above | and left of the sink".
        anchor_phrase = state.chunks[state.cursor + 2]
        assert isinstance(anchor_phrase, NounPhrase)
        if relation_name != "between":
            anchor = replace(anchor_phrase.mention)
            negated = state.clause.was_negated = state.clause.negated
            state.add_relation(Relation(relation_name, state.subject, [anchor], negated))
    elif phrase := state.consume_noun_phrase():
        if not _try_attach_to_target(state, relation_name, phrase):
            _attach_to_anchor(state, relation_name, phrase)
    elif state.peek_tag() == "it":
        state.cursor += 1
        attach_pronoun_relation(state, relation_name)
    elif relation_name in _INTRANSITIVE_RELATIONS and state.peek_tag() in ("stop", "comma", "and"):
        attach_pronoun_relation(state, relation_name)
    elif state.peek_tag() not in ("relation", "position", "appearance", "distance", "of it"):
        state.clause.negated = False  # the relation has no anchor


def attach_pronoun_relation(state: ParserState, relation_name: str) -> None:
    """Add a relation whose anchor is a pronoun: "a lamp | on it", "to its left | is a lamp"."""
    clause, query = state.clause, state.query
    subject = clause.last_anchor or clause.subject
    relation_name = relation_name.replace("between", "near")
    if subject and singularize_noun(subject.noun) in PART_NOUNS:  # "with no arms | on it"
        pass
    elif subject is query.target and query.view_target:  # "facing the bed, the lamp left of it"
        anchor = replace(query.view_target)
        state.add_relation(Relation(relation_name, subject, [anchor], clause.negated))
    elif subject is None or subject is query.target:
        clause.fronted_relation = Relation(
            relation_name, query.target, [query.target], clause.negated
        )
        clause.subject = None
    else:
        possessors = [
            relation.subject
            for relation in query.relations
            if relation.name == "with"
            and subject in relation.anchors
            and relation.subject.noun not in _ROOM_SURFACES
        ]
        anchors = possessors[-1:] or [query.target]
        state.add_relation(Relation(relation_name, subject, anchors, clause.negated))
    clause.last_anchor, clause.negated = None, False


def _try_attach_to_target(state: ParserState, relation_name: str, phrase: NounPhrase) -> bool:
    """Attach the relation and return True if its anchor `phrase` refers to the target."""
    clause, target, anchor = state.clause, state.query.target, phrase.mention
    matches_target = have_same_head(anchor.noun, target.noun)
    is_demonstrative = "this" in phrase.determiners and anchor.noun not in ("", *_ROOM_SURFACES)
    corefers_with_target = (
        matches_target
        and phrase.determiners == {"the"}
        and not phrase.is_plural
        and anchor.noun in target.noun
        and set(anchor.attributes) <= set(target.attributes)
    )
    may_name_target = matches_target or not target.noun
    has_other_subject = clause.subject not in (None, target)
    if relation_name == "middle of" and phrase.is_plural and may_name_target:
        phrase.is_partitive = True
        merge_into_target(state, phrase)
        target.attributes.append(Attribute("middle", clause.negated))
        clause.negated = False
    elif is_demonstrative and clause.subject is None and may_name_target:
        merge_into_target(state, phrase)  # "above this desk | is a shelf"
        clause.subject = None
        attach_pronoun_relation(state, relation_name)
    elif matches_target and has_other_subject and phrase.determiners & {"the", "this"}:
        attach_pronoun_relation(state, relation_name)  # "a desk. a lamp is | on the desk"
    elif corefers_with_target and (clause.last_anchor or state.peek_tag() in ("is", "there")):
        attach_pronoun_relation(state, relation_name)  # "a desk. on the desk | is a lamp"
    elif (
        is_demonstrative
        and clause.subject is target
        and not (matches_target or state.is_target_explicit)
    ):
        # "A lamp is | on this desk": the anchor becomes the target.
        subject, negated, clause.negated = clause.last_anchor or target, clause.negated, False
        state.add_relation(Relation(relation_name, subject, [anchor], negated))
        state.query.target, clause.subject, clause.last_anchor = anchor, anchor, None
    else:
        return False
    return True


def _attach_to_anchor(state: ParserState, relation_name: str, phrase: NounPhrase) -> None:
    """Select the subject of a relation whose anchor `phrase` is not the target, and add it."""
    clause, target, anchor = state.clause, state.query.target, phrase.mention
    if phrase.is_position or phrase.is_part:  # "in the lower right corner", "in the back row"
        if relation_name in ("in", "at", "on", "near", "next to", "closest to"):
            state.subject.attributes += [
                replace(attribute, negated=clause.negated)
                for attribute in anchor.attributes
                if attribute.name in _POSITION_ATTRIBUTES
            ]
        _consume_conjuncts(state)
        clause.last_anchor, clause.negated = anchor if relation_name == "with" else None, False
        return
    if _is_partitive(state, relation_name, phrase):
        target.noun = target.noun or anchor.noun
        side = Attribute(relation_name.split()[0], clause.negated, state.consume_rank())
        target.attributes += [side, *anchor.attributes]
        clause.negated = False
        return
    if not target.noun and "another" in phrase.determiners:
        target.noun = anchor.noun
    modifies_last_anchor = (
        clause.lead_tag == "that"
        or relation_name in ("with", "supporting")
        or not clause.subject
        or (relation_name == "on" and anchor.noun in _ROOM_SURFACES)
    )
    last_anchor = clause.last_anchor
    if last_anchor and last_anchor.noun in ("", "floor"):
        last_anchor = None
    subject = last_anchor if modifies_last_anchor and last_anchor else state.subject
    is_anaphoric = phrase.determiners & {"the", "another"} or anchor.count > 1
    if not anchor.noun and is_anaphoric and not phrase.is_generic:
        anchor.noun = subject.noun
    negated = clause.negated != ("no" in phrase.determiners)
    if relation_name == "with" and not anchor.noun:
        clause.negated = negated  # "with nothing | on it"
        clause.last_anchor = anchor  # "red" must not modify the subject in "with something | red"
        return
    if anchor.noun == "wall":  # "on the left wall" implies "on the left"
        subject.attributes += [
            attribute
            for attribute in anchor.attributes
            if attribute.name in ("left", "right", "back") and not negated
        ]
    relation = Relation(relation_name, subject, [anchor], negated)
    if last_anchor and last_anchor is not subject:
        relation.alternative_subject = last_anchor
    if relation_name in _RANKED_RELATIONS:
        relation.rank = state.consume_rank()
    _add_with_conjuncts(state, relation, phrase.is_plural)


def _add_with_conjuncts(state: ParserState, relation: Relation, has_plural_anchor: bool) -> None:
    """Add `relation`, and a copy of it for each conjoined anchor that "between" does not take."""
    clause, (anchor,), conjunct_relation_name = state.clause, relation.anchors, relation.name
    conjuncts = _consume_conjuncts(state)
    if relation.name in ("between", "middle of") and (conjuncts or has_plural_anchor):
        anchor.count, relation.name, conjunct_relation_name = 1, "between", "near"
        relation.anchors.append(conjuncts.pop(0).mention if conjuncts else replace(anchor))
    elif relation.name == "between":
        relation.name = "near"
    is_clause_start = not (clause.subject or clause.last_anchor or clause.lead_tag)
    if is_clause_start and state.peek_tag() in ("is", "there", "comma", "noun"):
        clause.fronted_relation = relation
    if clause.fronted_relation is not relation or not state.query.target.noun:
        state.add_relation(relation)
    for conjunct in conjuncts:
        anchors, negated = [conjunct.mention], relation.negated or "no" in conjunct.determiners
        state.add_relation(
            replace(relation, name=conjunct_relation_name, anchors=anchors, negated=negated)
        )
    clause.last_anchor = conjuncts[-1].mention if conjuncts else relation.anchors[-1]
    clause.negated, clause.was_negated, clause.lead_tag = False, relation.negated, ""


def _is_partitive(state: ParserState, relation_name: str, phrase: NounPhrase) -> bool:
    """Return whether `phrase` is a set that contains the target: "the left of the two stools"."""
    anchor, target = phrase.mention, state.query.target
    return (
        relation_name.startswith(("left", "right"))
        and anchor.count > 1
        and "the" in phrase.determiners
        and "another" not in phrase.determiners
        and state.subject is target
        and (not (anchor.noun and target.noun) or have_same_head(anchor.noun, target.noun))
    )


def _consume_conjuncts(state: ParserState) -> list[NounPhrase]:
    """Consume the additional anchors of the current relation: "near the bed | and the lamp"."""
    conjuncts = []
    while state.peek_tag() == "and" and state.peek_tag(1) == "noun":
        next_tags = (state.peek_tag(2), state.peek_tag(3))
        if next_tags[0] in ("is", "of it") or next_tags == ("relation", "it"):
            break  # the noun phrase is the subject of a new clause
        state.cursor += 1
        if (phrase := state.consume_noun_phrase()) and not phrase.is_part:
            conjuncts.append(phrase)
    return conjuncts
