"""Reads a spec from YAML or JSON, with errors that name the line or the field."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec

MAX_SPEC_BYTES = 64 * 1024
_TEXT_FIELDS = ("name", "path", "train_split", "validation_split")


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few nested aliases can stand for gigabytes, and a spec has nothing to repeat.
        if self.check_event(yaml.AliasEvent):
            raise ValueError("a spec cannot use aliases (*name)")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = _without_repeats(self.construct_pairs(node, deep=True))
        for key, value in node.value:
            if key.value in _TEXT_FIELDS and isinstance(mapping.get(key.value), int | float):
                mapping[key.value] = value.value  # text as written: 1.10 is not 1.1
            if key.value == "args" and isinstance(value, yaml.SequenceNode):
                pairs = zip(value.value, mapping["args"], strict=True)
                mapping["args"] = [
                    n.value if isinstance(n, yaml.ScalarNode) else v for n, v in pairs
                ]
        return mapping


# YAML 1.2's plain scalars: 1e-3 is a number, and 010, 1:30 and 2026-01-31 are not mangled.
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in mapping:
            raise ValueError(f"{key!r} is given twice")
        mapping[str(key)] = value
    return mapping


def parse_document(content: bytes, *, is_json: bool) -> Any:
    if len(content) > MAX_SPEC_BYTES:
        raise SetupError(f"a spec may have at most {MAX_SPEC_BYTES:,} bytes")
    try:
        if is_json:
            return json.loads(content, object_pairs_hook=_without_repeats)
        return yaml.load(content, _Loader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise SetupError(f"not valid {'JSON' if is_json else 'YAML'}: {cause}") from error


def field_errors(error: ValidationError) -> list[tuple[tuple[int | str, ...], str, str]]:
    """Each problem's place, kind and message."""
    plainer = {
        "extra_forbidden": "unknown field",
        "model_type": "expected a mapping of field names to values",
    }
    return [
        (e["loc"], e["type"], plainer.get(e["type"], e["msg"].removeprefix("Value error, ")))
        for e in error.errors()
    ]


def load_spec(path: Path) -> JobSpec:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
        document = parse_document(content, is_json=path.suffix.lower() == ".json")
        return JobSpec.model_validate(document)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        places = (
            (".".join(map(str, at)) or "the spec", text) for at, _, text in field_errors(error)
        )
        problems = "; ".join(f"{place}: {text}" for place, text in places)
        raise SetupError(f"{path}: {problems}") from error
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
