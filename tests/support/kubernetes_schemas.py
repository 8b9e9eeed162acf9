"""This module makes the custom resources' definitions out of their projects' published schemas.

JobSet's and TrainJob's come from the package kubeflow-trainer-api, and PyTorchJob's from
kubeflow-training. Their generated source is read and not imported, which would take seconds.
RayJob's is in `kuberay_schema`.
"""

import ast
import re
from functools import cache
from importlib.metadata import files

from tests.support.kuberay_schema import RAY_JOB

_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEXT, _NUMBER, _FLAG = ({"type": name} for name in ("string", "integer", "boolean"))
_SCALARS = {"str": _TEXT, "int": _NUMBER, "bool": _FLAG, "datetime": _TEXT}
_SCALARS |= {"StrictStr": _TEXT, "StrictInt": _NUMBER, "StrictBool": _FLAG}
# The schema is followed through these types. Kubernetes' other types are taken as they come.
_FOLLOWED = re.compile(r"Jobset|Trainer|KubeflowOrg|IoK8sApiBatchV1Job(Template)?Spec")
_MODELS = {
    "JobSet": "JobsetV1alpha2JobSet",
    "TrainJob": "TrainerV1alpha1TrainJob",
    "PyTorchJob": "KubeflowOrgV1PyTorchJob",
}


def _object(**properties):
    return {"type": "object", "properties": properties}


@cache
def schema_of(kind):
    """Return the OpenAPI schema of a kind's `spec` and `status`."""
    if kind == "RayJob":
        return RAY_JOB
    fields = _model(_MODELS[kind])["properties"]
    return _object(spec=fields["spec"], status=fields["status"])


def field_at(schema, path):
    """Return the schema of the field at a dotted path. Raises KeyError if there is none."""
    for key in path.split("."):
        if key == "*":
            schema = schema.get("items") or schema["additionalProperties"]
        else:
            schema = schema["properties"][key]
    return schema


def definition(name, kind, schema):
    """Return a CustomResourceDefinition, with which the API server drops every other field."""
    group, version = kind.api.split("/")
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": name, "plural": kind.plural},
            "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


@cache
def _sources():
    listed = (*files("kubeflow-trainer-api"), *files("kubeflow-training"))
    models = (file for file in listed if file.parent.name == "models" and file.suffix == ".py")
    return {file.stem.replace("_", ""): file for file in models}


def _model(name):
    module = ast.parse(_sources()[name.lower()].read_text())
    (body,) = (node.body for node in module.body if isinstance(node, ast.ClassDef))
    tables = {node.targets[0].id: node.value for node in body if isinstance(node, ast.Assign)}
    if "openapi_types" in tables:
        types, names = (ast.literal_eval(tables[key]) for key in ("openapi_types", "attribute_map"))
        return _object(**{names[field]: _typed(text) for field, text in types.items()})
    properties = {}
    for node in body:
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            keywords = {word.arg: word.value for word in getattr(node.value, "keywords", ())}
            alias = keywords["alias"].value if "alias" in keywords else node.target.id
            properties[alias] = _typed(ast.unparse(node.annotation))
    return _object(**properties)


def _typed(text):
    if inner := re.fullmatch(r"Optional\[(.*)\]", text):
        return _typed(inner[1])
    if inner := re.fullmatch(r"[Ll]ist\[(.*)\]", text):
        return {"type": "array", "items": _typed(inner[1])}
    if inner := re.fullmatch(r"[Dd]ict[\[(]str, (.*)[\])]", text):
        return {"type": "object", "additionalProperties": _typed(inner[1])}
    return _SCALARS.get(text) or (_model(text) if _FOLLOWED.match(text) else _ANYTHING)
