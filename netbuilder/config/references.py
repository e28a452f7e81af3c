"""Resolves `$(path)` to another value of the config, and `$(2 * path)` to a number."""

from __future__ import annotations

import ast
import dataclasses
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from netbuilder.config.tree import MAX_VALUES, Node, nearest

AUTO = "auto"
Scope = Mapping[str, Node]
"""The arguments of the module that is being expanded."""

_REFERENCE = re.compile(r"\$\$\(|\$\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)|\$\(")
_PATH = re.compile(r"(?<![\w.])[^\W\d]\w*(?:\.\w+)*")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
_LONGEST_FORMULA, _LONGEST_TEXT, _LARGEST_NUMBER, _DEEPEST = 200, 4096, 2**63, 80


class _NotKnownYet(Exception):
    """A reference needs a value of `auto`, and the data has not been read."""


class Resolver:
    """Resolves references against `root`. Without `auto`, those that need it can only be kept for later."""

    def __init__(self, root: Node, auto: Mapping[str, Any] | None = None) -> None:
        self._root = root
        self._auto = None if auto is None else Node.of(auto, root.mark, AUTO)
        self._done: dict[Node, Node] = {}
        self._active: list[Node] = []
        self._work = 0

    def resolve(self, node: Node, scope: Scope | None = None) -> Node:
        """`node` without references."""
        try:
            return self._resolve(node, scope or {})
        except _NotKnownYet as error:
            raise error.args[0].error(f"The values of {AUTO} follow from this one, so it cannot use them.") from None

    def resolve_known(self, node: Node) -> Node:
        """`node` with only those references left that need `auto`."""
        if not node.is_template:
            return _mapped(node, self.resolve_known)
        try:
            return self._resolve(node, {})
        except _NotKnownYet:
            return node

    def charge(self, node: Node, amount: int) -> None:
        """Count work, so that no config keeps us busy for long."""
        self._work += amount
        if self._work > 2 * MAX_VALUES:
            raise node.error(f"References and modules expand to more than {2 * MAX_VALUES:,} values.")

    def _resolve(self, node: Node, scope: Scope) -> Node:
        if not node.has_templates:
            return node
        if not scope and node in self._done:
            return self._done[node]
        if not scope and node in self._active:
            cycle = [each for each in self._active[self._active.index(node) :] if each.is_template]
            steps = " -> ".join(f"{each.key}: {each.value} ({each.mark.location})" for each in cycle)
            raise cycle[0].error(f"The references make a cycle: {steps} -> {node.key}. Give one of them a value.")
        if len(self._active) >= _DEEPEST:
            raise node.error(f"References lead through more than {_DEEPEST} others.")
        self.charge(node, 1 + len(node.children))
        self._active.append(node)
        try:
            is_text = node.is_template
            resolved = self._fill(node, scope) if is_text else _mapped(node, lambda each: self._resolve(each, scope))
        finally:
            self._active.pop()
        if not scope:
            self._done[node] = resolved
        return resolved

    def _fill(self, node: Node, scope: Scope) -> Node:
        def evaluate(match: re.Match[str]) -> Node:
            if match[1] is None:
                raise node.error("A reference lacks its closing bracket. For the text '$(' itself, write '$$('.")
            self.charge(node, 1 + len(match[1]) // 4)
            return self._evaluate(match[1].strip(), node, scope)

        def spell(match: re.Match[str]) -> str:
            if match[0] == "$$(":
                return "$("
            found = evaluate(match)
            if found.value is None or isinstance(found.value, dict | list):
                raise node.error(f"{match[0]} is {found.describe()}, which cannot be part of a text.")
            return _short(str(found.value) if found.text is None else found.text, node)

        if (whole := _REFERENCE.fullmatch(_short(node.value, node))) and whole[1] is not None:
            found = evaluate(whole)
            source = None if found.mark is node.mark else found.mark.via or found.mark
            return found.placed(dataclasses.replace(node.mark, folder=found.mark.folder, via=source), node.key)
        return node.holding(_short(_REFERENCE.sub(spell, node.value), node))

    def _evaluate(self, formula: str, node: Node, scope: Scope) -> Node:
        if _PATH.fullmatch(formula):
            return self._find(formula, node, scope)

        def number(match: re.Match[str]) -> str:
            found = self._find(match[0], node, scope)
            if type(found.value) not in (int, float):
                raise node.error(f"{match[0]} is {found.describe()}, and a formula needs a number.")
            return f"({found.value!r})"

        if len(formula) > _LONGEST_FORMULA:
            raise node.error(f"A formula may have {_LONGEST_FORMULA} characters at most.")
        numbers = _PATH.sub(number, formula)
        try:
            return node.holding(_calculate(ast.parse(numbers, mode="eval").body))
        except ArithmeticError as error:
            raise node.error(f"$({formula}) cannot be calculated: {error}.") from None
        except (SyntaxError, ValueError):
            raise node.error(f"$({formula}) is neither a path nor a formula of numbers and + - * / // %.") from None

    def _find(self, path: str, node: Node, scope: Scope) -> Node:
        keys = path.split(".")
        is_argument = keys[0] in scope
        if keys[0] == AUTO and not is_argument and self._auto is None:
            raise _NotKnownYet(node)
        entries = {**self._root.mapping(), AUTO: self._auto or Node(None, node.mark), **scope}
        for place, key in enumerate(keys):
            if key not in entries:
                owner = ".".join(keys[:place]) or "the config"
                is_variable = not place and key in self._root.get("vars").mapping()
                hint = f" Did you mean 'vars.{key}'?" if is_variable else nearest(key, entries)
                raise node.error(f"$({path}) refers to nothing: {owner} has no {key!r}.{hint}")
            found = entries[key]
            if found.is_template or place == len(keys) - 1:
                found = self._resolve(found, {})
            if place < len(keys) - 1:
                entries = found.value if found.is_mapping else {str(i): x for i, x in enumerate(found.children)}
        return found


def _mapped(node: Node, function: Callable[[Node], Node]) -> Node:
    if not node.has_templates:
        return node
    if node.is_mapping:
        return node.holding({key: function(each) for key, each in node.value.items()})
    return node.holding([function(each) for each in node.value])


def _short(text: str, node: Node) -> str:
    if len(text) > _LONGEST_TEXT:
        raise node.error(f"A text with references may have {_LONGEST_TEXT:,} characters at most.")
    return text


def _calculate(formula: ast.AST) -> int | float:
    if isinstance(formula, ast.Constant) and isinstance(formula.value, int | float):
        result = formula.value
    elif isinstance(formula, ast.BinOp) and type(formula.op) in _OPERATORS:
        result = _OPERATORS[type(formula.op)](_calculate(formula.left), _calculate(formula.right))
    elif isinstance(formula, ast.UnaryOp) and type(formula.op) in _OPERATORS:
        result = _OPERATORS[type(formula.op)](_calculate(formula.operand))
    else:
        raise ValueError
    if abs(result) > _LARGEST_NUMBER:
        raise OverflowError("the result is too large")
    return result


def variables_used(node: Node) -> Iterator[str]:
    """The keys of `vars` that references under `node` name."""
    if node.is_template:
        yield from re.findall(r"\bvars\.(\w+)", node.value)
    elif node.has_templates:
        for child in node.children:
            yield from variables_used(child)
