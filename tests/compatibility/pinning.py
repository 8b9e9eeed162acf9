"""The public surface, one name a line. `make pin` adds what is new, and never takes any away.

A name's last word belongs to the name before it. `!` marks one that a caller has to give.
"""

import argparse
import dataclasses
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

from pydantic import TypeAdapter

from burstlane.cli.commands.work.files import schema_of
from burstlane.cli.completion import subcommands
from burstlane.cli.main import COMMANDS, parser_of
from burstlane.db.event_names import EVENT_TYPES
from burstlane.model.config.stores import BucketLocation
from burstlane.model.fleet import Held, Shape
from burstlane.model.wire.gateway import Replica, Route
from burstlane.policy.spot.market import SpotMarket
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt, Node, Task, Ticket, Workload
from burstlane.policy.transitions.usage import Utilisation
from burstlane.server.app import create_app

PINNED = Path(__file__).with_name("surface")
_ROWS = {"Workload": Workload, "Task": Task, "Attempt": Attempt, "Node": Node}
_HELD_BY_TOPICS = {"Ticket": Ticket, "SpotMarket": SpotMarket}
_TYPED_DICTS_HELD_BY_TOPICS = {"Utilisation": Utilisation, "Route": Route, "Replica": Replica}


def python(modules=("client", "checkpoint", "queues")):
    for short in modules:
        module = import_module(f"burstlane.{short}")
        for name in module.__all__:
            yield from _object(f"burstlane.{short}.{name}", getattr(module, name))


def trainers():
    """Without the hooks, which the trainers call and the manual does not show."""
    found = python(("checkpoint.lightning", "checkpoint.transformers"))
    return (entry for entry in found if not re.search(r"\.(on_\w+|setup|teardown)\b", entry[0]))


def commands():
    for name in COMMANDS:
        yield from _parser(name, parser_of(name))


def routes():
    document = create_app(None).openapi()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            yield (name := f"{method.upper()} {path}"), False
            for parameter in route.get("parameters", ()):
                yield from _keys(
                    f"{name} ?{parameter['name']}",
                    parameter["schema"],
                    document,
                    parameter["required"],
                )
            if body := route.get("requestBody", {}).get("content", {}).get("application/json"):
                yield from _keys(f"{name} body", body["schema"], document)
            for status, reply in route["responses"].items():
                if status < "300" and (body := reply.get("content", {}).get("application/json")):
                    found = _keys(f"{name} reply", body["schema"], document)
                    yield from ((key, False) for key, _ in found if " =" not in key)


def files():
    for name in ("config", "workload"):
        yield from _keys(name, schema := schema_of(name), schema)


def records():
    """What rows and unread requests hold as JSON, where no migration would notice a change."""
    for name, kind in (_ROWS | EVENT_TYPES).items():
        yield from _stored_keys(name, kind)


def facts():
    """Each topic with the type of its values, and the fields of the records that topics hold."""
    for name, topic in topics.BY_STORED_NAME.items():
        # A record's fields are pinned under its own name, below.
        is_record = topic.value_type in _HELD_BY_TOPICS.values()
        yield from _stored_keys(
            f"topic-{name}", dict[str, typing.Any] if is_record else topic.value_type
        )
    for name, kind in _HELD_BY_TOPICS.items():
        yield from _stored_keys(name, kind)
    for name, kind in _TYPED_DICTS_HELD_BY_TOPICS.items():
        yield name, False
        for key in typing.get_type_hints(kind):
            yield f"{name} {key}", key in kind.__required_keys__


def positions():
    """The order of the fields of each record that is stored as a list."""
    roots = [*_ROWS.values(), *EVENT_TYPES.values(), *_HELD_BY_TOPICS.values(), BucketLocation]
    for kind in (*_named_tuples_in(roots, set()), Shape, Held):
        yield kind.__name__, False
        for index, parameter in enumerate(inspect.signature(kind).parameters.values()):
            required = parameter.default is parameter.empty
            yield f"{kind.__name__} {index}={parameter.name}", required


SECTIONS = {
    section.__name__: section
    for section in (python, trainers, commands, routes, files, records, facts, positions)
}


def pinned(section):
    lines = (PINNED / f"{section}.txt").read_text().splitlines()
    return {line.removesuffix(" !"): line.endswith(" !") for line in lines}


def breaks(before, now):
    """What would stop a program that was written against `before`."""
    gone = [f"{name} is gone" for name in before if name not in now]
    return gone + [
        f"{name} has become required"
        for name, required in now.items()
        if required and not before.get(name) and name.rpartition(" ")[0] in before
    ]


def _stored_keys(name, kind):
    schema = TypeAdapter(kind).json_schema()
    found = _keys(name, schema, schema)
    return ((key, required) for key, required in found if " spec " not in key)


def _named_tuples_in(annotations, visited):
    for annotation in annotations:
        yield from _named_tuples_in(typing.get_args(annotation), visited)
        if not inspect.isclass(annotation) or annotation in visited:
            continue
        visited.add(annotation)
        if hasattr(annotation, "_fields"):
            yield annotation
        if hasattr(annotation, "_fields") or dataclasses.is_dataclass(annotation):
            yield from _named_tuples_in(typing.get_type_hints(annotation).values(), visited)


def _object(name, it):
    yield name, False
    if inspect.isfunction(it):
        for index, (word, parameter) in enumerate(inspect.signature(it).parameters.items()):
            if word != "self" and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name} {word}", parameter.default is parameter.empty
                yield f"{name} {word} at-{index}", False
            elif parameter.kind is parameter.KEYWORD_ONLY:
                yield f"{name} {word}", parameter.default is parameter.empty
    elif inspect.isclass(it):
        ours = [base for base in it.__mro__ if base.__module__.startswith("burstlane.")]
        for base in it.__mro__[1:-1]:
            if issubclass(base, BaseException):
                yield f"{name} is-{base.__name__}", False
        for base in ours:
            for member in [*vars(base), *inspect.get_annotations(base)]:
                if not member.startswith("_") or member in ("__init__", "__enter__", "__iter__"):
                    yield from _object(f"{name}.{member}", getattr(it, member, None))


def _parser(name, parser):
    yield name, False
    positions = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction):
            continue
        for word in action.option_strings or [f"argument-{positions.index(action) + 1}"]:
            yield f"{name} {word}", action.required and action.nargs != "*"
            if not isinstance(action, argparse._SubParsersAction):
                yield from ((f"{name} {word} ={choice}", False) for choice in action.choices or ())
    for word, below in subcommands(parser).items():
        yield from _parser(f"{name} {word}", below)


def _keys(name, schema, document, required=False, within=()):
    yield name, required
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in within:
        target = document
        for word in reference.split("/")[1:]:
            target = target[word]
        yield from _keys(name, target, document, required, (*within, reference))
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("prefixItems", ())]
    for inner in [*choices, schema.get("items"), schema.get("additionalProperties")]:
        yield from _keys(name, inner, document, required, within)
    if schema.get("type") not in (None, "null"):
        yield f"{name} :{schema['type']}", False
    for value in schema.get("enum", [schema["const"]] if "const" in schema else ()):
        yield f"{name} ={value}", False
    for key, inner in schema.get("properties", {}).items():
        needed = key in schema.get("required", ())
        yield from _keys(f"{name} {key}", inner, document, needed, within)


if __name__ == "__main__":
    for section, read in SECTIONS.items():
        (file := PINNED / f"{section}.txt").touch()
        now = dict(read())
        if found := breaks(pinned(section), now):
            raise SystemExit("\n".join([*found, "Programs rely on these. Put them back."]))
        file.write_text("".join(f"{line}{' !' * now[line]}\n" for line in sorted(now)))
