"""Specs that were accepted once. Reading one applies no rule, and only `checked` applies today's.

So an option that is gone, or a limit that has tightened, keeps one job from running, and no more.
"""

from copy import deepcopy
from typing import Annotated, Any, TypeVar, cast, get_args

from pydantic import PlainSerializer, ValidationError, WrapValidator

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.fields import Section
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.reading import field_errors
from gsbp_ray.spec.script import HIDDEN
from gsbp_ray.spec.upgrades import added_fields

Kind = TypeVar("Kind", bound=Section)


def unchecked(kind: type[Kind], stored: dict[str, Any], name: str) -> Kind:
    """The section called `name`, with its values as they are, and with its unknown fields."""
    added = added_fields(name, stored)
    values = {key: deepcopy(added[key]) for key in added.keys() & kind.model_fields} | stored
    for key, field in kind.model_fields.items():
        if key in values and (inner := _section_in(field.annotation)):
            values[key] = _unchecked_parts(inner, values[key], key)
    section = cast(Kind, kind.model_construct(**values))
    vars(section).update(values)
    return section


def as_document(value: Any) -> Any:
    """Plain data. Unlike `model_dump`, it keeps a stored section's unknown fields."""
    if isinstance(value, Section):
        return {key: as_document(part) for key, part in vars(value).items()}
    return [as_document(part) for part in value] if isinstance(value, list) else value


def with_hidden_values(document: dict[str, Any]) -> dict[str, Any]:
    """A spec's or a comparison's, as it may be shown. A script's variables may be secrets."""
    if isinstance(document.get("spec"), dict):
        return document | {"spec": with_hidden_values(document["spec"])}
    if env := (script := document.get("script") or {}).get("env"):
        return document | {"script": script | {"env": dict.fromkeys(env, HIDDEN)}}
    return document


def checked(stored: Kind) -> Kind:
    """For a launch. Raises `SetupError` for what today's rules refuse."""
    try:
        return type(stored).model_validate(as_document(stored))
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, at))}: {text}" if at else text
            for at, _, text in field_errors(error)
        )
        raise SetupError(
            f"this release of gsbp-ray cannot run the stored spec: {'; '.join(problems)}"
        ) from error


def refusal(stored: Section) -> str | None:
    """Why it cannot be launched today."""
    try:
        checked(stored)
    except SetupError as error:
        return str(error)
    return None


def require_types(stored: Section) -> None:
    """Raises `ValidationError` for a value of the wrong type, which no release has written."""
    try:
        type(stored).model_validate(as_document(stored))
    except ValidationError as error:
        if any(problem["type"].endswith(("_type", "_parsing")) for problem in error.errors()):
            raise


def reading_unchecked(kind: type[Section], name: str) -> WrapValidator:
    def read(value: Any, validate: Any) -> Any:
        if isinstance(value, dict):
            return unchecked(kind, value, name)
        return value if isinstance(value, kind) else validate(value)

    return WrapValidator(read)


# Through a lambda, since a return type would replace the section's schema in OpenAPI.
WRITING_WHOLE = PlainSerializer(lambda section: as_document(section))
StoredSpec = Annotated[JobSpec, reading_unchecked(JobSpec, "spec"), WRITING_WHOLE]
SHOWING = PlainSerializer(lambda section: with_hidden_values(as_document(section)))
ShownSpec = Annotated[JobSpec, reading_unchecked(JobSpec, "spec"), SHOWING]


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _unchecked_parts(kind: type[Section], value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_unchecked_parts(kind, part, name) for part in value]
    return unchecked(kind, value, name) if isinstance(value, dict) else value
