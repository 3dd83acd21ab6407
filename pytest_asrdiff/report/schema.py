"""report.json's JSON Schema. To publish it again:

python -m pytest_asrdiff.report.schema > docs/report.schema.json
"""

import json

import msgspec

from pytest_asrdiff.report.model import Report


def render_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(schema | msgspec.json.schema(Report), indent=1) + "\n"


if __name__ == "__main__":
    print(render_schema(), end="")
