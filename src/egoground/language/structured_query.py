"""A JSON form of `Query`, for callers that parse sentences with their own language model."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from egoground.errors import InputError
from egoground.language.lexicon import ATTRIBUTE_NAMES, RELATION_NAMES
from egoground.language.query import Attribute, Distance, Mention, Query, Relation

MAX_JSON_LENGTH = 20_000
MAX_OBJECT_COUNT = 32
MAX_ANCHOR_DEPTH = 4

if TYPE_CHECKING:
    AttributeName = str
    RelationName = str
else:
    AttributeName = Literal[ATTRIBUTE_NAMES]
    RelationName = Literal[RELATION_NAMES]
Phrase = Annotated[
    str, StringConstraints(strip_whitespace=True, to_lower=True, min_length=1, max_length=100)
]
Count = Annotated[int, Field(ge=1, le=100)]
Length = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class AttributeSchema(_Schema):
    name: AttributeName
    negated: bool = False
    rank: Count = 1
    """2 for "second from the left" or "second largest"."""


class RelationSchema(_Schema):
    name: RelationName
    anchors: "list[ObjectSchema]"
    """Two objects for "between", otherwise one."""
    negated: bool = False
    rank: Count = 1
    """2 for "second closest to"."""
    min_distance_m: Length | None = None
    max_distance_m: Length | None = None
    """Equal to min_distance_m for an approximate distance."""

    @property
    def distance(self) -> Distance | None:
        bounds = {"min_m": self.min_distance_m, "max_m": self.max_distance_m}
        stated_bounds = {name: value for name, value in bounds.items() if value is not None}
        return Distance(**stated_bounds) if stated_bounds else None

    @model_validator(mode="after")
    def validate_arguments(self) -> Self:
        anchor_count, distance = 1 + (self.name == "between"), self.distance
        if len(self.anchors) != anchor_count:
            raise ValueError(f"{self.name!r} takes {anchor_count} anchors, not {len(self.anchors)}")
        if self.name == "distance from" and not distance:
            raise ValueError("'distance from' needs min_distance_m or max_distance_m")
        if distance and distance.min_m > distance.max_m:
            raise ValueError(f"min_distance_m={distance.min_m} exceeds max_distance_m")
        return self


class ObjectSchema(_Schema):
    noun: Phrase | None = None
    """An English category name, such as "coffee mug". Omit it for any object."""
    need: Phrase | None = None
    """What the object is used for, as an English verb phrase, such as "cut paper"."""
    excluded_nouns: list[Phrase] = Field([], max_length=8)
    """Categories that the object is not."""
    attributes: list[AttributeSchema] = Field([], max_length=8)
    relations: list[RelationSchema] = Field([], max_length=8)
    """Relations that have this object as their subject."""
    count: Count = 1
    """The number of such objects."""


class TargetSchema(ObjectSchema):
    quantifier: Literal["the", "any", "all"] = "the"
    """Whether one specific object, any matching object or every matching object is requested."""


class QuerySchema(_Schema):
    """A request for objects in a room."""

    targets: list[TargetSchema] = Field(min_length=1, max_length=8)
    action: Phrase | None = None
    """A command's verb, which is copied to the answer."""
    destination: TargetSchema | None = None
    """The goal of the action."""
    facing: ObjectSchema | None = None
    """The object that the viewer faces, which defines left and right."""
    seen_from: ObjectSchema | None = None
    """The object at the viewer's position."""


def get_query_schema() -> dict[str, Any]:
    """Return the JSON Schema of a structured query, for a language model's structured output."""
    return QuerySchema.model_json_schema()


def parse_structured_query(data: Mapping[str, Any] | str) -> Query:
    """Validate `data`, a mapping or its JSON text, against `QuerySchema` and convert it."""
    try:
        text = data if isinstance(data, str) else json.dumps(dict(data))
    except (TypeError, ValueError, RecursionError) as error:
        raise _create_error(f"it is not JSON-serializable ({error})") from None
    if len(text) > MAX_JSON_LENGTH:
        raise _create_error(f"it has {len(text):,} characters and the limit is {MAX_JSON_LENGTH:,}")
    try:
        schema = QuerySchema.model_validate_json(text)
    except ValidationError as error:
        causes = [
            f"{'.'.join(map(str, cause['loc'])) or 'query'}: {cause['msg']} "
            f"(got {cause['input']!r:.60})"
            for cause in error.errors()[:3]
        ]
        raise _create_error("; ".join(causes)) from None
    queries = [_convert_target(target, schema) for target in schema.targets]
    query, *query.conjuncts = queries
    query.action = schema.action
    if schema.destination:
        query.destination = _convert_target(schema.destination, schema)
        queries.append(query.destination)
    object_count = sum(len(set(subquery.mentions)) for subquery in queries)
    if object_count > MAX_OBJECT_COUNT:
        raise _create_error(f"it names {object_count} objects and the limit is {MAX_OBJECT_COUNT}")
    return query


def _convert_target(target: TargetSchema, schema: QuerySchema) -> Query:
    has_constraint = target.noun or target.need or target.attributes or target.relations
    if not has_constraint and target.quantifier != "all":
        raise _create_error("a target or destination has no noun, need, attributes or relations")
    relations: list[Relation] = []
    query = Query(_convert_object(target, relations), relations)
    query.view_target = _convert_object(schema.facing, relations) if schema.facing else None
    query.view_origin = _convert_object(schema.seen_from, relations) if schema.seen_from else None
    query.selects_all = target.quantifier == "all"
    query.selects_any = target.quantifier == "any"
    query.match_count, query.target.count = target.count if target.count > 1 else None, 1
    return query


def _convert_object(schema: ObjectSchema, relations: list[Relation], depth: int = 0) -> Mention:
    """Return the mention for `schema`, and append its and its anchors' relations to `relations`."""
    if depth > MAX_ANCHOR_DEPTH:
        raise _create_error(f"its anchors are nested more than {MAX_ANCHOR_DEPTH} levels deep")
    mention = Mention(
        schema.noun or "",
        attributes=[Attribute(**attribute.model_dump()) for attribute in schema.attributes],
        count=schema.count,
        need=schema.need or "",
        excluded_nouns=schema.excluded_nouns,
    )
    for relation in schema.relations:
        anchors = [_convert_object(anchor, relations, depth + 1) for anchor in relation.anchors]
        arguments = (relation.name, mention, anchors, relation.negated, relation.rank)
        relations.append(Relation(*arguments, distance=relation.distance))
    return mention


def _create_error(cause: str) -> InputError:
    return InputError(
        f"The structured query is invalid: {cause}. A minimal query is "
        '{"targets": [{"noun": "mug"}]}; docs/sentences.md lists every field.'
    )
