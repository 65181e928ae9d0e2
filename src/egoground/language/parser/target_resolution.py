"""Grammar rules that decide which mention is the target and which noun phrases corefer."""

from dataclasses import replace

from egoground.language.parser.noun_phrases import NounPhrase
from egoground.language.parser.spelling import NounDictionary
from egoground.language.parser.state import ParserState
from egoground.language.plurals import have_same_head, is_plural
from egoground.language.query import Mention, Query, Relation


def resolve_noun_phrase(state: ParserState, phrase: NounPhrase) -> None:
    """Resolve a `phrase` that is no relation's anchor to the target or to a clause's subject."""
    query, clause = state.query, state.clause
    target, mention, determiners = query.target, phrase.mention, phrase.determiners
    matches_target = have_same_head(mention.noun, target.noun)
    if clause.negated and mention.noun and not (determiners or phrase.in_dictionary):
        skip_unknown_relation(state, mention.text)
        return
    if clause.negated and (target.noun or mention.attributes or determiners):
        _apply_negated_mention(state, mention)
        return
    if phrase.is_part and target.noun:
        if clause.lead_tag == "is":  # "it is a white cube"
            state.subject.attributes += mention.attributes
        elif not clause.subject:
            clause.subject = mention
        return
    is_other_object = "no" in determiners or bool("another" in determiners and target.noun)
    is_definite = bool(determiners & {"the", "this"})
    is_predicate = (
        clause.lead_tag == "is" and clause.subject is target and not clause.fronted_relation
    )
    is_explicit = clause.lead_tag == "select" or "this" in determiners
    may_replace_target = state.is_target_provisional and phrase.in_dictionary
    corefers_with_target = (
        matches_target and (is_definite or state.is_target_provisional or not determiners)
    ) or (is_definite and not mention.noun)
    follows_unrecognized_word = state.is_target_unrecognized and clause.subject is target
    if follows_unrecognized_word and phrase.in_dictionary and not is_definite:
        query.unparsed_words += target.noun.split()  # "a nifty | brown stool"
        target.noun = ""
    if not is_other_object and (not target.noun or corefers_with_target):
        merge_into_target(state, phrase)
    elif (
        not is_other_object
        and determiners
        and (
            is_explicit
            or is_predicate
            or (may_replace_target and is_definite and not clause.subject)
        )
    ):
        is_back_reference = is_definite and any(
            have_same_head(mention.noun, previous.noun) for previous in state.context_mentions
        )
        replaces_target = (may_replace_target and (is_definite or is_explicit)) or (
            (is_explicit or is_back_reference) and not state.is_target_explicit
        )
        if replaces_target and mention.noun and not matches_target:
            query.target = Mention()
            query.relations.append(Relation("mentioned with", query.target, [target]))
        merge_into_target(state, phrase)
    elif is_definite and not clause.subject and (antecedent := _find_antecedent(query, mention)):
        antecedent.attributes += mention.attributes  # "it is on a desk. | the desk is white"
        clause.subject = antecedent
    elif phrase.in_dictionary or (
        (determiners or mention.count > 1) and (state.peek_tag() != "unknown" or not mention.noun)
    ):
        state.context_mentions.append(mention)
        clause.subject = mention
        if mention.noun or not is_predicate:
            negated = "no" in determiners
            query.relations.append(Relation("mentioned with", target, [mention], negated))
    else:
        state.subject.attributes += mention.attributes
        skip_unknown_relation(state, mention.noun)
        return
    if clause.fronted_relation and clause.subject not in clause.fronted_relation.anchors:
        clause.fronted_relation.subject = state.subject
        state.add_relation(clause.fronted_relation)
    clause.last_anchor, clause.lead_tag, clause.fronted_relation = None, "", None


def skip_unknown_relation(state: ParserState, text: str) -> None:
    """Report `text` as unparsed, together with the noun phrase that it takes as an object."""
    clause, target = state.clause, state.query.target
    # The negation of "not aligned | with the desk" may extend over the relation.
    prepositions = ("from", "of", "than", *["relation"] * clause.negated)
    offset = int(state.peek_tag() in prepositions)
    next_tags = (state.peek_tag(offset + 1), state.peek_tag(offset + 2))
    # In "features a lamp | on it", the noun phrase has its own relation to the target.
    is_subject = next_tags[0] in ("is", "of it") or next_tags == ("relation", "it")
    has_subject = clause.subject and (target.noun or state.is_target_generic)
    has_object = state.peek_tag(offset) == "noun" and has_subject and not is_subject
    if has_object and clause.lead_tag not in ("select", "there"):
        text += " " + " ".join(state.peek_text(index) for index in range(offset + 1))
        state.cursor += offset
        state.consume_noun_phrase()
        clause.last_anchor = state.context_mentions.pop()
    elif text in ("to", "for", "as"):
        return
    state.skip_words(text)


def merge_into_target(state: ParserState, phrase: NounPhrase) -> None:
    """Add the noun and attributes of `phrase` to the target and make it the clause's subject."""
    query, mention, lead_tag = state.query, phrase.mention, state.clause.lead_tag
    target = query.target
    count = 2 if phrase.text.startswith("both ") else mention.count
    is_counted = count > 1 and not phrase.is_partitive and lead_tag != "there"
    query.match_count = count if is_counted and not state.has_target_phrase else None
    state.has_target_phrase = True
    if not target.noun:
        target.noun, target.text, state.is_target_generic = (
            mention.noun,
            mention.text,
            phrase.is_generic,
        )
        state.is_target_unrecognized = not (phrase.in_dictionary or " " in mention.noun)
        query.selects_all = "all" in phrase.determiners
        is_indefinite = phrase.determiners == {"a"} or (is_counted and not phrase.determiners)
        query.selects_any = is_indefinite and lead_tag in ("", "select", "approach")
        is_context = mention.count > 1 or (lead_tag == "there" and phrase.is_plural)
        state.is_target_provisional = is_context or not (
            phrase.in_dictionary or phrase.determiners or state.cursor == 1
        )
    else:
        state.is_target_provisional = False
        if mention.noun and mention.noun not in (target.noun, *target.aliases):
            target.aliases.append(mention.noun)
    target.aliases += mention.aliases
    target.excluded_nouns += mention.excluded_nouns
    target.attributes += [
        attribute for attribute in mention.attributes if attribute not in target.attributes
    ]
    state.is_target_explicit |= lead_tag == "select" or "this" in phrase.determiners
    state.pending_rank = phrase.pending_rank or state.pending_rank
    state.clause.subject = target


def infer_target_noun(state: ParserState) -> None:
    """Copy a missing target noun from context: "beds" in "facing the beds, the left one"."""
    query = state.query
    mentions = [mention for mention in state.context_mentions if mention.noun]
    plurals = (mention for mention in mentions if mention.count > 1 or is_plural(mention.noun))
    sole_mention = mentions[0] if len(mentions) == 1 and not query.relations else None
    if antecedent := next(plurals, query.view_target or sole_mention):
        query.target.noun = antecedent.noun
        query.relations = [
            relation for relation in query.relations if antecedent not in relation.anchors
        ]


def add_compound_anchor(query: Query, dictionary: NounDictionary) -> None:
    """Add the modifier of an out-of-vocabulary compound as an anchor: "sofa" in "sofa cushion"."""
    target = query.target
    modifier = target.noun.rpartition(" ")[0]
    is_new = not any(have_same_head(modifier, noun) for noun in query.get_nouns())
    if is_new and dictionary.is_noun(modifier) and not dictionary.is_noun(target.noun):
        query.relations.append(Relation("mentioned with", target, [Mention(modifier)]))


def _apply_negated_mention(state: ParserState, mention: Mention) -> None:
    """Negate the attributes of `mention`, the predicate after it, or else its category."""
    clause, target = state.clause, state.query.target
    has_predicate = state.peek_tag() in ("relation", "position", "distance", "that")
    if not (target.noun or state.is_target_generic) and (mention.attributes or has_predicate):
        target.noun = mention.noun
    matches_target = have_same_head(mention.noun, target.noun) or not mention.noun
    attributes = [other for other in mention.attributes if other not in target.attributes]
    if matches_target and not attributes and has_predicate:  # "not the one | on the desk"
        clause.subject, clause.last_anchor = target, None
        return
    is_subcategory = matches_target and len(mention.noun.split()) > len(target.noun.split())
    if matches_target and attributes:
        target.attributes += [
            replace(attribute, negated=not attribute.negated, text=f"not {attribute.text}")
            for attribute in attributes
        ]
    elif is_subcategory or (state.is_target_generic and not (target.noun or attributes)):
        target.excluded_nouns += [mention.noun] * bool(mention.noun)
    elif state.is_target_generic and not target.noun:
        state.skip_words(mention.text)
    # The negation extends over a list: "except the lamp | and the clock".
    clause.negated = state.peek_text() in ("and", "or") and state.peek_tag(1) == "noun"
    state.cursor += clause.negated
    clause.subject = mention


def _find_antecedent(query: Query, mention: Mention) -> Mention | None:
    """Return the most recent anchor with the same non-empty noun as `mention`."""
    anchors = (anchor for relation in reversed(query.relations) for anchor in relation.anchors)
    return next((anchor for anchor in anchors if anchor.noun == mention.noun != ""), None)
