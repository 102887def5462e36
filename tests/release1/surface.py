"""Describes the public surface of the edgespec that is imported. Each part is a flat table of facts."""

import argparse
import dataclasses
import inspect
import json
import time
import typing
import urllib.error
import urllib.request
from contextlib import closing
from importlib import import_module
from pathlib import Path
from unittest import mock

import paho.mqtt.client as paho
import tomli_w
from google.protobuf import descriptor_pb2
from prometheus_client.parser import text_string_to_metric_families

import edgespec
from edgespec import sim
from edgespec.wire.v1 import edgespec_pb2
from tests.release1.rig import attempt, command

SNAPSHOT = Path(__file__).with_name("surface.json")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_POLICIES = ("joint", "multi-spin", "multi-spin-uniform", "gelato", "fixed", "server-only", "device-only")
_TOPICS = ("servers", "plans", "devices", "channels")
# A value other than the default for each of release 1's settings. The files do not exist, so no daemon starts.
_SETTINGS = {
    "target": "{folder}/missing.gguf",
    "listen": "127.0.0.1:0",
    "threads": 3,
    "context": 300,
    "cache_tokens": 900,
    "cache_type": "q8_0",
    "kernel": "stock",
    "gpu_layers": 2,
    "chat_template": "{folder}/missing.jinja",
    "drafter": "owner/model",
    "policy": "gelato",
    "set": {"v": 2},
    "uplink": "5mbit",
    "lossy": True,
    "wisv_head": "{folder}/missing.json",
    "queue": 7,
    "device_replies": 5,
    "drain": "3s",
    "credentials": "{folder}/missing",
    "insecure": True,
    "metrics": "127.0.0.1:0",
    "log_level": "warning",
    "broker": "mqtt://127.0.0.1:1",
    "advertise": "127.0.0.1:2",
}


def broken_facts(then, now):
    """A line for each fact of `then` that no longer holds. A list may grow, but one of requirements may only shrink."""
    broken = []
    for name, old in then.items():
        if name not in now:
            broken.append(f"{name}: is gone")
            continue
        new = now[name]
        if name.endswith(" requires"):
            holds = set(new) <= set(old)
        elif isinstance(old, list):
            holds = isinstance(new, list) and set(old) <= set(new)
        else:
            holds = old == new
        if not holds:
            broken.append(f"{name}: was {old!r}, and is {new!r}")
    return broken


def python_api():
    facts = {}
    for module in map(import_module, ("edgespec", "edgespec.sim", "edgespec.schedulers")):
        facts[f"{module.__name__} exports"] = sorted(module.__all__)
        for name in module.__all__:
            export = getattr(module, name)
            describe = _class if inspect.isclass(export) else _function
            facts |= describe(f"{module.__name__}.{name}", export)
    return facts


def _class(name, kind):
    facts = {}
    members = {each for each in dir(kind) if not each.startswith("_") or each in ("__iter__", "__aiter__")}
    if issubclass(kind, Exception):
        members -= set(dir(Exception))
        bases = [each.__name__ for each in kind.__mro__[1:]]
        facts[f"{name} is a kind of"] = [each for each in bases if each in (*edgespec.__all__, "Exception")]
    for member in sorted(members):
        if inspect.isfunction(getattr(kind, member)):
            facts |= _function(f"{name}.{member}", getattr(kind, member))
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            members.add(field.name)
            facts |= _annotation(f"{name}.{field.name}", hints[field.name])
    # The library itself makes clients and replies, so their constructors are private.
    if dataclasses.is_dataclass(kind) or kind is edgespec.BusyError:
        facts |= _function(name, kind)
    return facts | {f"{name} has": sorted(members)}


def _function(name, function):
    facts, required = {}, []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            (keywords,) = typing.get_args(typing.get_type_hints(function)[parameter.name])
            required += keywords.__required_keys__
            for key, hint in typing.get_type_hints(keywords).items():
                facts[f"{name}({key}) is passed by"] = ["name"]
                facts |= _annotation(f"{name}({key})", hint)
            continue
        ways = [] if parameter.kind is parameter.POSITIONAL_ONLY else ["name"]
        if parameter.kind is not parameter.KEYWORD_ONLY:
            ways.append(f"place {place}")
        facts[f"{name}({parameter.name}) is passed by"] = ways
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            facts[f"{name}({parameter.name}) default"] = repr(parameter.default)
    return facts | {f"{name} requires": required}


def _annotation(name, hint):
    """The words that a type allows, and the fields of the records in it, which have no exported name."""
    if typing.get_origin(hint) is typing.Literal:
        return {f"{name} choices": sorted(typing.get_args(hint))}
    facts = {}
    for argument in typing.get_args(hint):
        facts |= _annotation(name, argument)
    if inspect.isclass(hint) and issubclass(hint, tuple):
        for place, (field, inner) in enumerate(typing.get_type_hints(hint).items()):
            facts[f"{name}.{field} place"] = place
            facts |= _annotation(f"{name}.{field}", inner)
    return facts


def commands(*words):
    """The arguments of the command that `words` name, and of all below it."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        command(*words, "--help")
    parser = print_help.call_args.args[0]
    name = " ".join(["edgespec", *words])
    facts, required, positionals = {}, [], 0
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for word in action.choices:
                facts |= commands(*words, word)
            continue
        spellings = action.option_strings
        if not spellings:
            positionals += 1
            spellings = [f"argument {positionals}"]
        if action.required:
            required.append(spellings[0])
        for spelling in spellings:
            facts |= _argument(f"{name} {spelling}", action)
    return facts | {f"{name} requires": required}


def _argument(name, action):
    takes = {0: ["no value"], None: ["a value"], "?": ["a value", "no value"], "+": ["a value", "several values"]}
    facts = {f"{name} takes": takes.get(action.nargs, ["a value", "no value", "several values"])}
    if isinstance(action, argparse._AppendAction):
        facts[f"{name} takes"].append("repeats")
    if action.choices:
        facts[f"{name} choices"] = sorted(action.choices)
    if action.nargs != 0 and action.default not in (None, []):
        facts[f"{name} default"] = str(action.default)
    return facts


def settings(folder):
    """The configuration keys and environment variables that have the same effect on `serve` as a flag."""
    facts, defaults = {}, _parsed("serve")
    configuration = folder / "edgespec.toml"
    for key, example in _SETTINGS.items():
        value = example.format(folder=folder) if isinstance(example, str) else example
        text = "v=2" if key == "set" else str(value)
        flag = f"--{key.replace('_', '-')}"
        expected = _parsed("serve", flag if value is True else f"{flag}={text}")
        assert expected != defaults, f"{flag} has no effect"
        variable = f"EDGESPEC_{key.upper()}"
        if _parsed("serve", **{variable: text}) == expected:
            facts[f"variable {variable}"] = flag
        for spelling in sorted({key, key.replace("_", "-")}):
            configuration.write_text(tomli_w.dumps({"format": 1, spelling: value}))
            if _parsed("serve", "--config", configuration) == expected:
                facts[f"key {spelling}"] = flag
    # The file still has the last setting.
    if _parsed("serve", EDGESPEC_CONFIG=configuration) == expected:
        facts["variable EDGESPEC_CONFIG"] = "--config"
    return facts


def _parsed(*arguments, **variables):
    """The values that a command had read when it gave up for want of a model."""
    parse, results = argparse.ArgumentParser.parse_args, [argparse.Namespace()]

    def recording(*given, **named):
        results.append(parse(*given, **named))
        return results[-1]

    with mock.patch.object(argparse.ArgumentParser, "parse_args", recording):
        attempt(*arguments, **variables)
    return {name: value for name, value in vars(results[-1]).items() if name != "config"}


def simulator(folder):
    """The built-in names, the defaults of a scenario and of each policy, and the columns of the results."""
    listed = [line.split()[0] for line in command("sim", "list").splitlines() if line.startswith(" ")]
    facts = {"built-in scenarios and profiles": listed}
    (empty := folder / "empty.toml").touch()
    brief = {"duration": "2s", "warmup": "0s", "users": 1}
    result = sim.run(empty, brief)
    facts |= _leaves("scenario", {key: value for key, value in result.scenario.items() if key not in brief})
    facts["columns of summary"] = list(result.summary)
    for table in ("devices", "replies", "timeline"):
        facts[f"columns of {table}"] = list(getattr(result, table)[0])
    for policy in _POLICIES:
        scenario = sim.run(empty, brief | {"policy": policy}).scenario
        facts |= _leaves("scenario.policies", scenario["policies"])
        facts[f"mode of {policy}"] = scenario["mode"]
    return facts


def _leaves(name, value):
    if not isinstance(value, dict):
        return {name: value}
    return {path: leaf for key, each in value.items() for path, leaf in _leaves(f"{name}.{key}", each).items()}


def protocol():
    file = descriptor_pb2.FileDescriptorProto.FromString(edgespec_pb2.DESCRIPTOR.serialized_pb)
    facts = _messages(file.package, file.message_type, file.enum_type)
    for service in file.service:
        for method in service.method:
            up = "stream " * method.client_streaming + method.input_type
            down = "stream " * method.server_streaming + method.output_type
            facts[f"rpc /{file.package}.{service.name}/{method.name}"] = f"{up} -> {down}"
    return facts


def _messages(scope, messages, enums):
    facts = {f"enum {scope}.{enum.name}.{value.name}": value.number for enum in enums for value in enum.value}
    for message in messages:
        name = f"{scope}.{message.name}"
        facts[f"message {name}"] = True
        facts |= _messages(name, message.nested_type, message.enum_type)
        for field in message.field:
            words = [field.type_name or field.Type.Name(field.type), f"= {field.number}"]
            if field.label == field.LABEL_REPEATED:
                words.insert(0, "repeated")
            if field.HasField("oneof_index"):
                words.append(f"in oneof {message.oneof_decl[field.oneof_index].name}")
            facts[f"field {name}.{field.name}"] = " ".join(words)
    return facts


def http(site):
    """The status and the shape of the answer on each route, and the shape of what `generate --json` prints."""
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4, "logprobs": True, "top_logprobs": 1}
    text = {"prompt": "a", "max_tokens": 4, "logprobs": 0}
    streamed = {"stream": True, "stream_options": {"include_usage": True}, "edgespec": True}
    requests = {
        "GET /": (site.app, None),
        "GET /v1/models": (site.app, None),
        "GET /v1/models/any/name": (site.app, None),
        "POST /v1/chat/completions": (site.app, chat),
        "POST /v1/chat/completions streamed": (site.app, chat | streamed),
        "POST /v1/chat/completions malformed": (site.app, {}),
        "POST /v1/completions": (site.app, text | {"temperature": 0}),
        "POST /v1/completions streamed": (site.app, text | streamed | {"temperature": 0}),
        "GET /health": (site.metrics, None),
        "GET /metrics": (site.metrics, None),
    }
    facts = {}
    for name, (address, body) in requests.items():
        status, kind, content = _fetch(address + name.split()[1], body)
        facts[f"{name} answers"] = f"{status} {kind}" if content else str(status)
        if kind == "application/json":
            facts[f"{name} has"] = _shape(json.loads(content))
        elif kind == "text/event-stream":
            *events, last = (event.removeprefix("data: ") for event in content.strip().split("\n\n"))
            facts[f"{name} has"] = _shape(list(map(json.loads, events)))
            facts[f"{name} ends with"] = last
    printed = command("generate", "a", "--server", site.server, "--json", "--max-tokens=2", "--logprobs=1")
    return facts | {"edgespec generate --json has": _shape(json.loads(printed))}


def _fetch(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    try:
        answer = _DIRECT.open(urllib.request.Request(url, data, {"content-type": "application/json"}))
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, answer.headers.get_content_type(), answer.read().decode()


def _shape(value, path=""):
    """The path of each key in a JSON value, with lists flattened."""
    paths = set()
    if isinstance(value, list):
        for each in value:
            paths.update(_shape(each, path))
    elif isinstance(value, dict):
        for key, each in value.items():
            paths.update([path + key, *_shape(each, f"{path}{key}.")])
    return sorted(paths)


def metrics(site):
    """Some counters appear only once a reply has ended, or has been refused."""
    for prompt in ("a", "a" * 1000):
        _fetch(f"{site.app}/v1/completions", {"prompt": prompt, "max_tokens": 2})
    facts = {}
    for family in text_string_to_metric_families(_fetch(f"{site.metrics}/metrics")[2]):
        for sample in family.samples:
            # The process's own metrics depend on the platform, and `_created` on the library's settings.
            if not (sample.name.startswith("process_") or sample.name.endswith("_created")):
                facts[f"{sample.name} type"] = family.type
                facts[f"{sample.name} labels"] = sorted(sample.labels)
    return facts


class _Controller:
    """A radio controller, which keeps the latest message on each topic."""

    def __init__(self, broker):
        host, port = broker.split(":")
        self.latest = {}
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self.client.on_connect = lambda *_: self.client.subscribe([(f"edgespec/{kind}/+", 0) for kind in _TOPICS])
        self.client.on_message = self._note
        self.client.connect(host, int(port))
        self.client.loop_start()

    def _note(self, client, data, message):
        self.latest[message.topic] = json.loads(message.payload)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


def mqtt(site, broker):
    """What is published during a slow reply, and the plan that stored/daemon/policy.py makes of a channel report."""
    facts, deadline = {}, time.monotonic() + 30
    options = {"broker": f"mqtt://{broker}", "link": "rtt=100ms", "drafter": "none"}
    with closing(_Controller(broker)) as controller, edgespec.connect(site.server, **options) as client:
        for _ in client.generate("a", mode="lockstep", server_lookup=False):
            controller.client.publish("edgespec/channels/anna", json.dumps({"uplink_bps": 2e6, "snr": 500}))
            for topic, value in controller.latest.copy().items():
                root, kind, name = topic.split("/")
                facts[f"{root}/{kind}/{name if name == 'anna' else 'NAME'} has"] = _shape(value)
                for plan in value.get("plans", []):
                    if plan.get("draft_length") == 6:
                        facts["edgespec/channels/anna leads to the rate"] = plan.get("uplink_bps")
            # One fact for each topic, and one for the plan.
            if len(facts) > len(_TOPICS) or time.monotonic() > deadline:
                break
    return facts
