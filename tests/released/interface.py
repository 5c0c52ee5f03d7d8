"""Lists the public interface, and says where a later list breaks a program written for an earlier.

An entry's name is its path, such as `python > gsbp_ray.Stats > steps`, and its value holds the
facts that callers rely on.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import typer.main
from prometheus_client.parser import text_string_to_metric_families

import gsbp_ray
from gsbp_api import client
from gsbp_ray.cli.main import app

SEPARATOR = " > "
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "min")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties", "max")
_BOUNDS = (*_LOWER_BOUNDS, *_UPPER_BOUNDS)
_MAY_GROW = ("types", "choices", "variables", "bases", "labels")
# Dropping one of these only lets more through.
_RESTRICTIONS = (*_BOUNDS, "choices", "required")


def describe(service):
    schema = client.JobSpec.model_json_schema()
    entries = [
        *_python(),
        *_command(("command", "gsbp"), typer.main.get_command(app)),
        *_environment(),
        *_fields(("spec",), schema, schema, is_input=True),
        *_values(("default spec",), client.JobSpec().model_dump(mode="json")),
        *_routes(service.client.get("/openapi.json").json()),
        *_prometheus(service.client.get("/metrics").text),
    ]
    return {SEPARATOR.join(path): facts for path, facts in entries}


def breaks(then, now):
    for name, facts in then.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        for fact in sorted(facts.keys() | now[name].keys()):
            if not _is_kept(fact, facts, now[name]):
                yield f"{name}: {fact} was {facts.get(fact)!r}, and is {now[name].get(fact)!r}"
    for name, facts in now.items():
        if name not in then and facts.get("required") and name.rpartition(SEPARATOR)[0] in then:
            yield f"{name} is new, and required"


def _is_kept(fact, then, now):
    if fact not in then:
        return fact not in _RESTRICTIONS
    if fact not in now:
        return fact in _RESTRICTIONS
    if fact in _MAY_GROW:
        widened = ["integer"] if fact == "types" and "number" in now[fact] else []
        return all(value in now[fact] + widened for value in then[fact])
    if fact in _BOUNDS:
        return now[fact] <= then[fact] if fact in _LOWER_BOUNDS else now[fact] >= then[fact]
    return now[fact] == then[fact]


def _present(**facts):
    return {fact: value for fact, value in facts.items() if value}


def _is_ours(kind):
    return kind.__module__.startswith(("gsbp_ray", "gsbp_api"))


def _python():
    for module in (gsbp_ray, client):
        for name in module.__all__:
            path, value = ("python", f"{module.__name__}.{name}"), getattr(module, name)
            yield from _class(path, value) if inspect.isclass(value) else _function(path, value)


def _class(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if not _is_ours(base)]
    yield path, {"bases": [name for name in bases if name not in ("object", "ABC")]}
    fields = list(getattr(kind, "model_fields", ()))
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    yield from (((*path, name), {"is": "attribute"}) for name in fields)
    names = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}
    for name in sorted(names - {*fields, "model_config"}):
        if name.startswith("_") and name not in ("__init__", "__enter__", "__exit__"):
            continue
        if callable(member := getattr(kind, name)):
            # Subclasses have to define an abstract method.
            required = name in getattr(kind, "__abstractmethods__", ())
            yield from _function((*path, name), member, **_present(required=required))
        else:
            yield (*path, name), {"is": "attribute"}


def _function(path, function, **facts):
    yield path, {"is": "function", **facts}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if stars := {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(
            parameter.kind
        ):
            yield (*path, stars), {}
        elif parameter.name != "self":
            facts = _present(by_keyword=parameter.kind != parameter.POSITIONAL_ONLY)
            if parameter.kind != parameter.KEYWORD_ONLY:
                facts["position"] = position
            if parameter.default is parameter.empty:
                facts["required"] = True
            else:
                facts["default"] = _plain(parameter.default)
            yield (*path, parameter.name), facts


def _plain(value):
    return value if isinstance(value, bool | int | float | str | None) else repr(value)


def _command(path, command):
    yield path, {}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        variables = parameter.envvar
        facts = _present(
            required=parameter.required,
            variables=[variables] if isinstance(variables, str) else list(variables or ()),
            repeatable=parameter.multiple or parameter.nargs == -1,
        )
        for bound in ("min", "max"):
            if (limit := getattr(parameter, bound, None)) is not None:
                facts[bound] = limit
        if not parameter.required:
            facts["default"] = _plain(parameter.default)
        if parameter in arguments:
            yield (*path, f"argument {arguments.index(parameter) + 1}"), facts
        else:
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                yield (*path, spelling), facts | {"takes_value": not parameter.is_flag}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command((*path, name), subcommand)


def _environment():
    """Every variable that the source names. The stored list keeps the documented ones."""
    for module in (gsbp_ray, client):
        for source in sorted(Path(module.__file__).parent.rglob("*.py")):
            names = re.findall(r"""["'](GSBP_[A-Z_]+)["']""", source.read_text())
            yield from ((("environment", name), {}) for name in names)


def _alternatives(schema, document):
    if "$ref" in schema:
        for key in schema["$ref"].split("/")[1:]:
            document = document[key]
        return [document]
    if "anyOf" in schema:
        return [found for part in schema["anyOf"] for found in _alternatives(part, document)]
    return [schema]


def _fields(path, schema, document, is_input, required=False):
    forms = _alternatives(schema, document)
    facts = {"types": sorted({form["type"] for form in forms if "type" in form})}
    # A required input binds the caller, and a required output binds the service.
    facts |= _present(**{"required" if is_input else "always": required})
    facts |= _present(choices=[choice for form in forms for choice in form.get("enum", ())])
    if is_input:
        facts |= {bound: form[bound] for form in forms for bound in _BOUNDS if bound in form}
        if "default" in schema and not isinstance(schema["default"], dict):
            facts["default"] = schema["default"]
    yield path, facts
    for form in forms:
        if form.get("title") == "JobSpec" and path != ("spec",):
            continue  # listed once, by itself
        for name, part in form.get("properties", {}).items():
            needed = name in form.get("required", ())
            yield from _fields((*path, name), part, document, is_input, needed)
        if "items" in form:
            yield from _fields((*path, "[]"), form["items"], document, is_input)


def _values(path, value):
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _values((*path, name), part)
    elif value is not None:
        yield path, {"default": value}


def _routes(document):
    for url, operations in document["paths"].items():
        for verb, operation in operations.items():
            path = "route", f"{verb.upper()} {url}"
            yield path, {}
            for parameter in operation.get("parameters", ()):
                place = *path, f"{parameter['in']} {parameter['name']}"
                yield from _fields(
                    place, parameter["schema"], document, True, parameter["required"]
                )
            body = operation.get("requestBody", {})
            for kind, content in body.get("content", {}).items():
                place = *path, f"body {kind}"
                yield from _fields(place, content["schema"], document, True, body.get("required"))
            for status, response in operation["responses"].items():
                if status == "422":
                    continue  # FastAPI's own, and the same for every route
                yield (*path, status), {}
                for kind, content in response.get("content", {}).items():
                    schema = content.get("schema", {})
                    yield from _fields((*path, status, kind), schema, document, False)


def _prometheus(text):
    for family in text_string_to_metric_families(text):
        labels = sorted({label for sample in family.samples for label in sample.labels})
        yield ("prometheus", family.name), {"type": family.type, "labels": labels}
