"""A YAML file whose every value knows its line, so that a mistake can be pointed at."""

import difflib
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mlx_weft.cli.kinds import Kind
from mlx_weft.textfile import FileError, read_text


@dataclass(frozen=True)
class Value:
    path: Path
    key: str  # where it stands, such as models[0].name
    line: int
    node: yaml.Node

    def error(self, message: str) -> FileError:
        return FileError(self.path, f"{self.key or 'The file'} {message}", self.line)

    def mapping(self, known: Collection[str], required: Collection[str] = ()) -> dict[str, "Value"]:
        """The values under this one, but for those that are left empty."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("must hold keys and their values.")
        found: dict[str, Value] = {}
        inherited: dict[str, Value] = {}
        for name, node in self.node.value:
            key = str(name.value) if isinstance(name, yaml.ScalarNode) else "?"
            value = Value(self.path, f"{self.key}.{key}".lstrip("."), _line(name), node)
            if key == "<<":
                for base in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                    inherited = (
                        Value(self.path, self.key, _line(name), base).mapping(known) | inherited
                    )
            elif key in found:
                raise value.error(f"is already set on line {found[key].line}.")
            elif key in known:
                found[key] = value
            elif not key.startswith("x-"):  # a place for anchors, as in Compose files
                close = difflib.get_close_matches(key, known, n=1)
                hint = f"Did you mean {close[0]}?" if close else "Remove it."
                raise value.error(f"is not a known key. {hint}")
        found = {k: v for k, v in (inherited | found).items() if not v.node.tag.endswith(":null")}
        for key in required:
            if key not in found:
                raise self.error(f"needs the key {key}.")
        return found

    def items(self) -> list["Value"]:
        if not isinstance(self.node, yaml.SequenceNode) or not self.node.value:
            raise self.error("must be a list of one or more, each starting with '- '.")
        nodes = enumerate(self.node.value)
        return [Value(self.path, f"{self.key}[{i}]", _line(node), node) for i, node in nodes]

    def boolean(self) -> bool:
        if not self.node.tag.endswith(":bool"):
            raise self.error(f"takes true or false, not '{self._text()}'.")
        return self._text().lower() in ("true", "yes", "on")

    def read(self, kind: Kind) -> Any:
        try:
            return kind.parse(self._text())
        except ValueError as error:
            raise self.error(str(error)) from None

    def _text(self) -> str:
        """The value as it would be typed after a flag."""
        if isinstance(self.node, yaml.ScalarNode):
            return str(self.node.value)
        try:
            return json.dumps(yaml.SafeLoader("").construct_document(self.node))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise self.error("holds something that JSON cannot.") from error


def read_yaml(path: Path) -> Value:
    text = read_text(path)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise FileError(path, f"This is not YAML: {error.problem}.", line) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise FileError(path, f"This is not YAML: {error.reason}.", line) from error
    except RecursionError as error:
        raise FileError(path, "This YAML is nested too deeply.") from error
    if root is None:
        raise FileError(path, "The file is empty.")
    return Value(path, "", _line(root), root)


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
