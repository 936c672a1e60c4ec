import json

import jsonschema
import pytest
import yaml
from conftest import ROOT

FILES = sorted([*ROOT.glob("pipelines/*/*.yaml"), *ROOT.glob("src/cli/starter/*.yaml")])
GOOD = {"sources": {"in": {"stdin": None}}, "sinks": {"out": {"stdout": {}}}}


def validator(project, *options):
    schema = json.loads(project.command("schema", *options).stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_every_shipped_file_is_valid(project):
    of_pipelines, of_tests = validator(project), validator(project, "--tests")
    assert len(FILES) > 20
    for path in FILES:
        # Unlike YAML 1.2 and editors, PyYAML would make dates of some text.
        content = json.loads(json.dumps(yaml.safe_load(path.read_text()), default=str))
        (of_tests if path.name.endswith(".test.yaml") else of_pipelines).validate(content)


@pytest.mark.parametrize(
    ("change", "is_valid"),
    [
        ({"stages": [{"delay": {"for": "1s", "capacity": "${CAPACITY}"}}]}, True),
        ({"stages": [{"filter": True}, {"tags": {"pattern": "a"}}, {"decode": "csv"}]}, True),
        ({"sources": {"in": {"kafka": {"brokers": "b", "topics": ["t"], "group": 7, "tls": True}}}}, True),
        ({"stages": [{"delay": {"fro": "1s"}}]}, False),
        ({"stages": [{"delay": {"for": "1s", "capacity": "lots"}}]}, False),
        ({"stages": [{"filter": "a", "script": "b"}]}, False),
        ({"sources": {"in": {"stdout": {}}}}, False),
        ({"sources": {"in": {"stdin": {}, "format": "cvs"}}}, False),
        ({"sinks": {"out": {"http": {}}}}, False),
        ({"sinks": {"out": {"stdout": {}, "retry": {"atempts": 1}}}}, False),
        ({"sinks": {}}, False),
    ],
)
def test_the_schema_agrees_with_check(project, change, is_valid):
    project.write("pipelines/p.yaml", json.dumps(GOOD | change))
    assert validator(project).is_valid(GOOD | change) == is_valid
    assert (project.command("check", CAPACITY="5").returncode == 0) == is_valid


@pytest.mark.parametrize("options", [[], ["--tests"]])
def test_every_option_is_documented(project, options):
    def undocumented(schema):
        if isinstance(schema, dict) and "type" in schema:
            yield from (name for name, option in schema.get("properties", {}).items() if "description" not in option)
        for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else []:
            yield from undocumented(part)

    assert set(undocumented(validator(project, *options).schema)) == set()
