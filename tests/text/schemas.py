"""JSON schemas for the tests of structured output, in the shapes that clients send."""

import datetime
import decimal
import enum
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

Schema = dict[str, Any]


def record(**properties: Any) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def string(**keywords: Any) -> Schema:
    return {"type": "string", **keywords}


def integer(**keywords: Any) -> Schema:
    return {"type": "integer", **keywords}


def number(**keywords: Any) -> Schema:
    return {"type": "number", **keywords}


def array(items: Any, **keywords: Any) -> Schema:
    return {"type": "array", "items": items, **keywords}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: Annotated[list[Colour], Field(max_length=2)] = []


class Owner(BaseModel):
    name: Annotated[str, Field(min_length=2, max_length=6, pattern="^[A-Z][a-z]+$")]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    born: datetime.date | None = None
    friend: "Owner | None" = None


class Order(BaseModel):
    id: uuid.UUID
    price: decimal.Decimal
    place: tuple[float, bool]
    stock: dict[Colour, int]
    note: Any = None


class Alarm(BaseModel):
    colours: Annotated[set[Colour], Field(min_length=1)]
    days: Annotated[set[Literal["mon", "tue", "thu"] | None], Field(min_length=3)]
    hours: Annotated[frozenset[Annotated[int, Field(ge=0, lt=24)]], Field(max_length=6)]
    flags: set[bool] | None = None


SAFE = 2**53 - 1
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
BOOLEAN = {"type": "boolean"}

# All are objects, so that each can also be a tool's parameters.
SCHEMAS: dict[str, Schema] = {
    "any object": {"type": "object"},
    "integers": record(
        a=integer(minimum=-17, maximum=230),
        b=integer(exclusiveMinimum=98.5, exclusiveMaximum=102),
        c=integer(maximum=-999),
        d=integer(multipleOf=7, minimum=-50, maximum=500),
    ),
    "numbers": record(
        a=number(exclusiveMinimum=0, exclusiveMaximum=1),
        b=number(minimum=-2.5, maximum=-2.25),
        c=number(multipleOf=0.25, minimum=-3, maximum=12),
        d=number(minimum=1e-5, maximum=2e-5),
        e=number(),
    ),
    "lengths": record(a=string(maxLength=3), b=string(minLength=4, maxLength=5), c=string()),
    "patterns": record(
        a=string(pattern=r"^[A-F]{2}-[0-9]{1,3}(\.x)?$"),
        b=string(pattern="^(ab|c)+$", minLength=3, maxLength=7),
        c=string(pattern="[0-9]é", maxLength=4),
        d=string(pattern=r'^["\\\n\u4e00-\u4e10😀]{2}$'),
    ),
    "times": record(**{f: string(format=f) for f in ("date", "time", "date-time", "duration")}),
    "addresses": record(
        email=string(format="email", maxLength=12),
        uri=string(format="uri", maxLength=12),
        **{f: string(format=f) for f in ("ipv4", "ipv6")},
    ),
    "listed": record(
        a={"enum": ["x", "xy", 'q"\\\n', 1, 12, 1.5, None, True, [1, {"k": "v"}]]},
        b={"const": {"deep": [[], {}]}},
        c=string(enum=["no", "yes", "maybe", 3], minLength=3),
        d=integer(enum=[1, 5, 10, 2.5], minimum=2),
    ),
    "optional": {
        "properties": {"b": BOOLEAN, "A": integer(maximum=9), "two words": BOOLEAN, "no": False},
        "required": ["A"],
    },
    "counted": {
        "type": "object",
        "properties": dict.fromkeys("abcde", BOOLEAN),
        "minProperties": 2,
        "maxProperties": 3,
    },
    "open": {
        "type": "object",
        "properties": {"a": BOOLEAN},
        "additionalProperties": integer(minimum=0, maximum=9),
        "propertyNames": {"pattern": "^[ab]{1,2}$"},
        "minProperties": 1,
    },
    "key patterns": {
        "type": "object",
        "properties": {"ab": integer()},
        "patternProperties": {"^a.?$": integer(minimum=5), "^.?b$": integer(maximum=7)},
        "additionalProperties": False,
    },
    "arrays": record(
        a=array(BOOLEAN, minItems=2, maxItems=4),
        b=array(array(integer(minimum=0, maximum=1), maxItems=2), maxItems=2),
        c=array({"type": "null"}, prefixItems=[BOOLEAN, string(maxLength=1)], minItems=1),
        d=array(False),
    ),
    "unions": record(
        a={"type": ["string", "null"], "maxLength": 4},
        b={"anyOf": [integer(minimum=100), string(pattern="^[0-9x]{1,2}$")]},
        c={"oneOf": [BOOLEAN, array(BOOLEAN), {"const": "x"}, {"const": "y"}]},
    ),
    "all of": {
        "allOf": [
            {"$ref": "#/$defs/a~1b%20c"},
            {"properties": {"n": {"maximum": 6}, "m": BOOLEAN}, "required": ["m"]},
        ],
        "anyOf": [{"required": ["n"]}, {"properties": {"m": {"const": True}}}],
        "$defs": {"a/b c": {"type": "object", "properties": {"n": integer(minimum=4)}}},
    },
    "tree": record(leaf=BOOLEAN, children=array({"$ref": "#"}, maxItems=1)),
    "expression": record(e={"$ref": "#/$defs/e"})
    | {
        "$defs": {
            "e": {
                "anyOf": [
                    integer(minimum=0, maximum=9),
                    record(of={"$ref": "#/$defs/e"}, op={"const": "-"}),
                    record(of={"$ref": "#/$defs/e"}, times=BOOLEAN),
                ]
            }
        }
    },
    "pydantic owner": Owner.model_json_schema(),
    "pydantic order": Order.model_json_schema(),
    "pydantic sets": Alarm.model_json_schema(),
    "annotated": record(
        a=string(format="postcode", maxLength=3),
        b=integer(format="int32", minimum=0, maximum=99),
        c={"oneOf": [{"const": f"c{i}", "title": f"Code {i}"} for i in range(600)]},
    ),
    "zod": DRAFT_7
    | record(
        count=integer(minimum=-SAFE, maximum=SAFE),
        email=string(format="email", pattern=ZOD_EMAIL, maxLength=12),
        pair=array([BOOLEAN, string(format="nanoid", pattern="^[a-z_-]{3}$")], minItems=2),
        maybe={"anyOf": [{"not": {}}, {"$ref": "#/properties/count"}]},
        table={"type": "object", "propertyNames": string(), "additionalProperties": BOOLEAN},
    ),
    "draft 4": DRAFT_4 | record(a=integer(minimum=1, exclusiveMinimum=True, maximum=3)),
}
