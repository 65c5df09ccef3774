"""The little of `dataclasses` that the frozen classes on the start path of a task or a keeper need.

Its `replace` takes the real one's classes too, but not the other way round. The real one imports `inspect` and
compiles code for each class: see docs/performance.md. Type checkers see the real one.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["dataclass", "field", "replace"]


def _init(self: Any, *values: object, **named: object) -> None:
    names = self._in_order
    given = dict(zip(names, values, strict=False), **named)
    if len(given) != len(values) + len(named) or not self._required <= given.keys() <= names.keys():
        raise TypeError(f"{type(self).__name__} takes {', '.join(names)}, not {', '.join(given)}")
    made = {name: make() for name, make in self._factories.items() if name not in given}
    vars(self).update(names | made | given)


def _refuse(self: object, name: str, *_: object) -> None:
    raise AttributeError(f"{type(self).__name__}.{name} can't be changed")


def _record(kind: Any) -> Any:
    usual = {name: vars(kind)[name] for name in kind.__annotations__ if name in vars(kind)}
    # A function here is a factory, from `field`.
    kind._factories = {name: value for name, value in usual.items() if callable(value)}
    kind._required = kind.__annotations__.keys() - usual.keys()
    kind._in_order = dict.fromkeys(kind.__annotations__) | usual
    kind.__init__ = _init
    kind.__setattr__ = _refuse
    kind.__delattr__ = _refuse
    kind.__eq__ = lambda self, other: type(other) is kind and vars(self) == vars(other)
    kind.__hash__ = lambda self: hash((*vars(self).values(),))
    kind.__repr__ = lambda self: f"{kind.__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"
    return kind


if TYPE_CHECKING:
    from dataclasses import dataclass, field, replace
else:

    def dataclass(*, frozen: bool, kw_only: bool = False) -> Any:
        return _record

    def field(*, default_factory: Any) -> Any:
        return default_factory

    def replace(value: Any, /, **changes: object) -> Any:
        return type(value)(**vars(value) | changes)
