"""The OpenAPI document, made from the route table and its models."""

import re
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from inspect import getdoc
from typing import Any, Final

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from ..rest.queueflow_shapes import ErrorBody
from .replies import ERROR_HEADER, JSON_TYPE, REASON_HEADER
from .routing import Route

_ERRORS: Final = {
    400: "The request breaks a rule. Nothing was stored.",
    401: "The token is missing or unknown.",
    403: "The token is of the wrong kind, or read-only.",
    404: "This tenant has no such thing.",
    408: "The body took too long to arrive.",
    409: "The thing is not in a state that allows this.",
    413: "The body is too large.",
    415: "The body is not JSON, or has an unknown Content-Encoding.",
    429: "Too many large bodies are being read. Try again after Retry-After.",
    503: "The engine cannot take the call now. Try again after Retry-After.",
}
_ERROR_HEADERS: Final = {
    ERROR_HEADER: {"description": "The name of the Python exception.", "schema": {"type": "string"}},
    REASON_HEADER: {
        "description": "A conflict's reason, or why a token failed.",
        "schema": {"type": "string"},
    },
}


@cache
def version() -> str:
    return metadata.version("callboard")


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    modes: dict[Any, JsonSchemaMode] = {ErrorBody: "serialization"}
    for route in routes:
        modes |= dict.fromkeys((route.query, route.body), "validation")
        modes |= dict.fromkeys((route.reply, route.full), "serialization")
    by_key, found = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in modes.items() if kind is not None],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    schemas = {kind: schema for (kind, _), schema in by_key.items()}
    components = found["$defs"]
    # A query's fields are listed one by one, as parameters.
    queries = {
        query: components.pop(schemas[query]["$ref"].rpartition("/")[2])["properties"]
        for query in {route.query for route in routes}
    }
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, schemas, {} if route.audience == "anyone" else queries[route.query])
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    error = {"headers": _ERROR_HEADERS, "content": {JSON_TYPE: {"schema": schemas[ErrorBody]}}}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Callboard",
            "version": version(),
            "description": "QueueFlow's API, and Callboard's additions to it.",
        },
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {
                f"Error{status}": {"description": text, **error} for status, text in _ERRORS.items()
            },
            "securitySchemes": {
                "tenant": {"type": "http", "scheme": "bearer", "description": "An API key or a JWT."},
                "worker": {"type": "http", "scheme": "bearer", "description": "The worker token."},
            },
        },
    }


def _operation(route: Route, schemas: dict[Any, Any], query: dict[str, Any]) -> dict[str, Any]:
    summary, _, description = (getdoc(route.handler) or "").partition("\n\n")
    operation: dict[str, Any] = {
        "operationId": route.name,
        "tags": [route.tag],
        "summary": summary,
        "security": [] if route.audience == "anyone" else [{route.audience: []}],
        "parameters": _parameters(route, query),
        "responses": {str(route.status): _success(route, schemas)},
    }
    if description:
        operation["description"] = description
    errors = {*route.errors, 403, 503}
    if route.audience != "anyone":
        errors |= {400, 401}
    if "{" in route.path:
        errors.add(404)
    if route.body is not None:
        errors |= {408, 413, 415, 429}
        content = {JSON_TYPE: {"schema": schemas[route.body]}}
        operation["requestBody"] = {"required": not route.body_optional, "content": content}
    for status in sorted(errors):
        operation["responses"][str(status)] = {"$ref": f"#/components/responses/Error{status}"}
    return operation


def _parameters(route: Route, query: dict[str, Any]) -> list[dict[str, Any]]:
    text = {"type": "string"}
    parameters: list[dict[str, Any]] = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "integer"} if name == "number" else text,
        }
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    parameters += [{"name": name, "in": "header", "schema": text} for name in route.headers]
    for name, field in query.items():
        # A query has no null: an optional parameter is just left out.
        schema = {key: value for key, value in field.items() if value is not None}
        schema |= schema.pop("anyOf", [{}])[0]
        described = {"description": schema.pop("description")} if "description" in schema else {}
        parameters.append({"name": name, "in": "query", **described, "schema": schema})
    return parameters


def _success(route: Route, schemas: dict[Any, Any]) -> dict[str, Any]:
    if route.reply is None:
        return {"description": "Done, and on disk."}
    schema, description = schemas[route.reply], "Success."
    if route.full is not None:
        schema, description = {"anyOf": [schema, schemas[route.full]]}, "The second shape is for view=full."
    if route.media_type == "text/event-stream":
        # OpenAPI 3.1 cannot describe a stream's items, so this borrows the keyword that 3.2 has for them.
        item = {"type": "string", "contentMediaType": JSON_TYPE, "contentSchema": schema}
        media = {"schema": {"type": "string"}, "x-itemSchema": {"properties": {"data": item}}}
        return {"description": "Server-sent events.", "content": {route.media_type: media}}
    return {"description": description, "content": {route.media_type: {"schema": schema}}}
