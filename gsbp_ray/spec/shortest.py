"""The least that one has to write for a spec."""

from contextlib import suppress
from typing import Any

from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.stored import as_document


def shortest_document(spec: JobSpec) -> dict[str, Any]:
    """Defaults depend on other fields, so each field is tried. A refused spec stays whole."""
    whole = document = as_document(spec)
    places = [
        (section, name)
        for section, fields in whole.items()
        for name in (fields if isinstance(fields, dict) else [None])
    ]
    before: dict[str, Any] = {}
    while document is not before:
        before = document
        for section, name in places:
            shorter = {key: value for key, value in document.items() if key != section}
            if name and (rest := {k: v for k, v in document.get(section, {}).items() if k != name}):
                shorter[section] = rest
            with suppress(ValueError):
                if shorter != document and as_document(JobSpec.model_validate(shorter)) == whole:
                    document = shorter
    return {section: document[section] for section in whole if section in document}
