"""Turns a JSON Schema into rules for arguments that are not written as JSON.

llguidance has accepted the schema before, so it is well formed, and its `oneOf` may be read as
`anyOf`. Whatever is still JSON, such as a number, is left to llguidance. The rules allow only valid
values, though not all: as elsewhere, properties come in one order.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from lorafleet.cluster.text.formats.rules import Rules, either, literal
from lorafleet.cluster.text.formats.schemas import TYPES, Schema, resolve, type_of

# A schema that has one `type` and combines no others. Strings may have an `enum`, others a `const`.
Case = dict[str, Any]
# Gives the rule of a key and its value. It has the key, if that is declared, and a rule of the key.
Member = Callable[[str | None, str, Schema], str]

_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": (
        *("properties", "additionalProperties", "required"),
        *("patternProperties", "minProperties", "maxProperties"),
    ),
}
_CONSTRAINTS = {"type", "enum"}.union(*_KEYWORDS.values())
_SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # tojson's

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"([0-9]{{4}}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_BYTE, _LABEL = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
}
# JSON Schema's classes are ASCII, and in Lark a slash or a line break would end the expression.
_RESPELLED = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n", "\r": r"\r"}


class SchemaRules:
    """Makes the rules of one schema's parts. What they cannot enforce raises, unless lenient."""

    def __init__(self, rules: Rules, root: Schema, options: dict[str, Any]) -> None:
        """`options` are those of llguidance's JSON compiler."""
        self.rules, self.root, self._options = rules, root, options

    def cases(self, schema: Schema) -> list[Case]:
        """Returns the cases of which a valid value fits at least one."""
        cases = []
        for flat in self._flattened(schema):
            types = _types(flat)
            if "enum" not in flat:
                for name in sorted(types - ({"integer"} if "number" in types else set())):
                    keywords = _KEYWORDS.get(name.replace("integer", "number"), ())
                    cases.append({"type": name} | {k: flat[k] for k in keywords if k in flat})
                continue
            strings = []  # they make one terminal, since a long choice of rules is slow to follow
            for value in flat["enum"]:
                name = type_of(value)
                if name in types or (name == "number" and "integer" in types and value % 1 == 0):
                    self._cannot_enforce(flat, _KEYWORDS.get(name, ()), " beside enum or const")
                    if name == "string":
                        strings.append(value)
                    else:
                        cases.append({"type": name, "const": value})
            cases += [{"type": "string", "enum": strings}] if strings else []
        return cases

    def as_json(self, schema: Schema) -> str:
        """A value in JSON, spaced as templates space it."""
        names: dict[str, str] = {}
        definitions = {}

        def copied(part: Any) -> Any:
            """Copies a part of the schema, and adds what it refers to to the definitions."""
            if not isinstance(part, dict):
                return [copied(each) for each in part] if isinstance(part, list) else part
            copy = {key: copied(value) for key, value in part.items() if key != "$defs"}
            if isinstance(reference := part.get("$ref"), str):
                if reference not in names:
                    names[reference] = name = f"d{len(names)}"
                    definitions[name] = copied(self._resolved(reference))
                copy["$ref"] = f"#/$defs/{names[reference]}"
            return copy

        whole = copied(schema) if isinstance(schema, dict) else {}
        whole |= {"$defs": definitions, "x-guidance": self._options | _SPACED}
        return self.rules.rule(f"%json {json.dumps(whole)}")

    def raw_string(self, case: Case, *markers: str) -> str:
        """The body of a terminal for a string that has no quotes, escapes or such markers."""
        if "enum" in case:
            for value in case["enum"]:
                if any(marker in value for marker in markers):
                    raise ValueError(f"This model's calls cannot hold the string {value!r}.")
            return either(map(literal, case["enum"]))
        parts = [self.rules.text_without(*markers)]
        if "minLength" in case or "maxLength" in case:
            parts.append(f"/(?s:.){{{case.get('minLength', 0)},{case.get('maxLength', '')}}}/")
        if "pattern" in case:
            parts.append(f"/{_whole_match(case['pattern'])}/")
        if case.get("format") in _STRING_FORMATS:
            parts.append(f"/{_STRING_FORMATS[case['format']]}/")
        else:
            self._cannot_enforce(case, ("format",), f" {case.get('format')!r}")
        return " & ".join(parts)

    def items(self, case: Case, value: Callable[[Schema], str], separator: str) -> str:
        """The items of an array, without its brackets."""
        first, rest = case.get("prefixItems", []), case.get("items", True)
        if isinstance(rest, list):
            first, rest = rest, case.get("additionalItems", True)
        least, most = case.get("minItems", 0), case.get("maxItems")
        if not self.cases(rest):
            most = len(first) if most is None else min(most, len(first))
        if most == 0:
            return ""
        first = first[:most] or [rest]
        written = f" {literal(separator)} ".join(map(value, first))
        if most is None or most > len(first):
            times = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            written += f" ({literal(separator)} {value(rest)}){{{times}}}"
        return written if least else f"({written})?"

    def members(
        self,
        case: Case,
        member: Member,
        separator: str = "",
        order: Callable[[str], str] | None = None,
    ) -> str:
        """The members of an object, without its braces.

        It has undeclared keys only if it declares none, or if `additionalProperties` invites them.
        """
        self._cannot_enforce(case, ("patternProperties", "minProperties", "maxProperties", "const"))
        declared, required = case.get("properties", {}), case.get("required", [])
        others = case.get("additionalProperties", True)
        schemas = declared | {key: others for key in required if key not in declared}
        comma = literal(separator) if separator else ""
        # The members from some key on: as they stand at the start, and after another member.
        first = later = '""'
        if case.get("additionalProperties", "properties" not in case) is not False and self.cases(
            others
        ):
            taken = f" & ~{either(map(literal, schemas))}" if schemas else ""
            key = self.rules.terminal(rf"/[\w$@.-]{{1,64}}/{taken}")
            one = self.rules.rule(member(None, key, others))
            later = self.rules.rule(f"({comma} {one})*")
            first = f"({one} {later})?"
        for key in reversed(sorted(schemas, key=order) if order else schemas):
            if not self.cases(schemas[key]):
                if key in required:
                    raise ValueError(f"No value fits the required property {key!r}.")
                continue
            one = self.rules.rule(member(key, literal(key), schemas[key]))
            first = self.rules.rule(f"{one} {later}" + ("" if key in required else f" | {first}"))
            later = self.rules.rule(f"({comma} {one}){'' if key in required else '?'} {later}")
        return first

    def _cannot_enforce(self, schema: Case, keywords: tuple[str, ...], how: str = "") -> None:
        if not self._options.get("lenient") and (found := [k for k in keywords if k in schema]):
            raise ValueError(f"{found[0]}{how} cannot be enforced in this model's format of calls.")

    def _resolved(self, reference: str) -> Schema:
        if not isinstance(found := resolve(self.root, reference), dict | bool):
            raise ValueError(f"The $ref {reference!r} is no path within the schema.")
        return found

    def _flattened(self, schema: Schema) -> list[Case]:
        """Returns a schema as a choice of schemas that neither refer to nor combine others."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        flats = [{key: value for key, value in schema.items() if key in _CONSTRAINTS}]
        choices = [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        choices += [[each] for each in schema.get("allOf", [])]
        choices += [[self._resolved(schema["$ref"])]] if "$ref" in schema else []
        choices += [[{"enum": [schema["const"]]}]] if "const" in schema else []
        for choice in choices:
            options = [flat for each in choice for flat in self._flattened(each)]
            flats = [self._both(flat, option) for flat in flats for option in options]
        return flats

    def _both(self, a: Case, b: Case) -> Case:
        """Returns the schema of what fits both."""
        both = a | b
        for key in (key for key in a if key in b and a[key] != b[key]):
            if key == "type":
                both[key] = sorted(_types(a) & _types(b))
            elif key == "enum":
                both[key] = [value for value in a[key] if value in b[key]]
            elif key == "required":
                both[key] = list(dict.fromkeys(a[key] + b[key]))
            elif key == "additionalProperties":
                both[key] = {"allOf": [a[key], b[key]]}
            elif key.startswith(("min", "max")):
                both[key] = (max if key.startswith("min") else min)(a[key], b[key])
            elif key != "properties":
                self._cannot_enforce(both, (key,), " given twice for one value")
        if "properties" in both:
            both["properties"] = {}
            for key in a.get("properties", {}) | b.get("properties", {}):
                each = (
                    s.get("properties", {}).get(key, s.get("additionalProperties", True))
                    for s in (a, b)
                )
                given = [schema for schema in each if schema is not True]
                both["properties"][key] = given[0] if len(given) == 1 else {"allOf": given}
        return both


def _types(schema: Case) -> set[str]:
    named = schema.get("type", TYPES)
    types = {named} if isinstance(named, str) else set(named)
    return types | ({"integer"} if "number" in types else set())


def _whole_match(pattern: str) -> str:
    """Returns an expression for the strings in which a JSON Schema's pattern is found."""
    branches: list[list[str]] = [[]]
    depth, in_class = 0, False
    for piece in re.findall(r"(?s)\\.|.", pattern):
        in_class = piece != "]" if in_class else piece == "["
        depth += 0 if in_class else (piece == "(") - (piece == ")")
        if piece == "|" and not depth and not in_class:
            branches.append([])
        else:
            branches[-1].append(_RESPELLED.get(piece, piece))
    for branch in branches:
        branch[:] = branch[1:] if branch[:1] == ["^"] else ["(?s:.*)", *branch]
        branch[:] = branch[:-1] if branch[-1:] == ["$"] else [*branch, "(?s:.*)"]
    return "|".join(f"({''.join(branch)})" for branch in branches)
