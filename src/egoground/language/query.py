"""The parsed form of a sentence: its action, its mentions, their attributes, and relations."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Attribute:
    """A unary predicate on a mention, such as "red", "largest" or "second from the left"."""

    name: str
    negated: bool = False
    rank: int = 1
    is_comparative: bool = field(default=True, compare=False)
    """True for a comparative or superlative ("larger"), False for a plain adjective ("large")."""
    text: str = field(default="", compare=False)
    """The clause's words in the normalized sentence, or empty if the clause is only implied."""


@dataclass(frozen=True)
class Distance:
    """A range of distances between two objects. Equal bounds mean "about"."""

    min_m: float = 0.0
    max_m: float = math.inf

    def __str__(self) -> str:
        if self.min_m == self.max_m:
            return f"about {self.min_m:.3g} m"
        if self.max_m == math.inf:
            return f"at least {self.min_m:.3g} m"
        return f"{self.min_m:.3g} to {self.max_m:.3g} m"


@dataclass(eq=False)
class Mention:
    """A reference to one object, or to `count` objects of one category."""

    noun: str = ""
    """Empty for "the one" and "it"."""
    aliases: list[str] = field(default_factory=list)
    """Other nouns that corefer with `noun` in the sentence."""
    attributes: list[Attribute] = field(default_factory=list)
    count: int = 1
    need: str = ""
    """A purpose that selects objects by meaning: "drink" in "something to drink"."""
    excluded_nouns: list[str] = field(default_factory=list)
    """Categories that the object is not: "lamp" in "anything on the desk but the lamp"."""
    text: str = ""
    """The noun phrase's words in the normalized sentence."""

    def __str__(self) -> str:
        predicates = [f"to {self.need}"] * bool(self.need)
        predicates += map(_format_predicate, self.attributes)
        attributes = ", ".join(predicates + [f"not {noun}" for noun in self.excluded_nouns])
        name = f"{self.count} x " * (self.count > 1) + (self.noun or "object")
        return f"{name} [{attributes}]" if attributes else name


@dataclass(eq=False)
class Relation:
    """A spatial relation from `subject` to `anchors`: two anchors for "between", otherwise one."""

    name: str
    subject: Mention
    anchors: list[Mention]
    negated: bool = False
    rank: int = 1
    alternative_subject: Mention | None = None
    """The other subject of an ambiguous attachment: "desk" in "the lamp on the desk by the bed"."""
    distance: Distance | None = None
    """A metric constraint in addition to `name`. The name "distance from" adds no other."""
    is_comparative: bool = True
    """False if "farthest from" stands for "far from", which several objects can satisfy."""
    text: str = ""
    """The clause's words in the normalized sentence, or empty if the clause is only implied."""

    @property
    def arguments(self) -> list[Mention]:
        return [self.subject, *self.anchors]

    def __str__(self) -> str:
        anchors = " and ".join(map(str, self.anchors))
        distance = f" ({self.distance})" if self.distance else ""
        return f"{self.subject.noun or 'object'} {_format_predicate(self)} {anchors}{distance}"


@dataclass(eq=False)
class Query:
    """The target mention and its constraints. `str(query)` is an answer's `reading`."""

    target: Mention
    relations: list[Relation] = field(default_factory=list)
    view_target: Mention | None = None
    """The object that the viewer faces."""
    view_origin: Mention | None = None
    """The object at the viewer's position."""
    selects_all: bool = False
    """Whether the target is universally quantified, as in "all the chairs"."""
    selects_any: bool = False
    """Whether the target is indefinite, as in "a chair", so that any match is correct."""
    unparsed_words: list[str] = field(default_factory=list)
    """Words that were not understood and have no effect on the query."""
    match_count: int | None = None
    """The number of objects requested, if it is stated and above 1: 2 for "both lamps"."""
    asks_count: bool = False
    """Whether the sentence asks "how many". It implies `selects_all`."""
    conjuncts: "list[Query]" = field(default_factory=list)
    """The other targets: "the mouse" in "the keyboard and the mouse"."""
    action: str | None = None
    """A command's verb with its particle, such as "switch off"."""
    destination: "Query | None" = None
    """The goal of `action`: "the bed" in "put the shoes on the bed"."""
    is_understood: bool = True
    """False if the sentence is not English or has no target."""

    @property
    def mentions(self) -> list[Mention]:
        """The target, the viewpoint mentions and every relation's arguments, with repeats."""
        arguments = [mention for relation in self.relations for mention in relation.arguments]
        return [*filter(None, (self.target, self.view_target, self.view_origin)), *arguments]

    def get_nouns(self, include_aliases: bool = True) -> list[str]:
        """Return the unique non-empty nouns of `mentions`, in order."""
        nouns = [
            noun
            for mention in self.mentions
            for noun in (mention.noun, *(mention.aliases if include_aliases else []))
        ]
        return list(dict.fromkeys(filter(None, nouns)))

    def __str__(self) -> str:
        parts = ["all " * self.selects_all + str(self.target), *map(str, self.relations)]
        parts += [f"facing {self.view_target}"] * (self.view_target is not None)
        parts += [f"seen from {self.view_origin}"] * (self.view_origin is not None)
        parts += [f"and {conjunct}" for conjunct in self.conjuncts]
        parts += [f"destination: {self.destination}"] * (self.destination is not None)
        return "; ".join(parts)


def _format_predicate(predicate: Attribute | Relation) -> str:
    rank_suffix = f" #{predicate.rank}" * (predicate.rank > 1)
    return "not " * predicate.negated + predicate.name + rank_suffix
