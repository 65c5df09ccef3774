"""The little of `dataclasses` that the classes on a task's start path need. All other code uses the real one.

That one imports `inspect` and compiles code for each class: see docs/performance.md. Type checkers see the real one.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["dataclass", "field", "replace"]


def _init(self: Any, *values: object, **named: object) -> None:
    names = type(self).__annotations__
    given = dict(zip(names, values, strict=False), **named)
    if len(given) != len(values) + len(named) or given.keys() | self._defaults.keys() != names.keys():
        raise TypeError(f"{type(self).__name__} takes {', '.join(names)}, not {', '.join(given)}")
    vars(self).update({name: given[name] if name in given else self._defaults[name]() for name in names})


def _refuse(self: object, name: str, *_: object) -> None:
    raise AttributeError(f"{type(self).__name__}.{name} can't be changed")


def _record(kind: Any) -> Any:
    usual = {name: vars(kind)[name] for name in kind.__annotations__ if name in vars(kind)}
    # A function here is a factory, from `field`.
    kind._defaults = {name: value if callable(value) else lambda value=value: value for name, value in usual.items()}
    kind.__init__, kind.__setattr__, kind.__delattr__ = _init, _refuse, _refuse
    kind.__eq__ = lambda self, other: type(other) is kind and vars(self) == vars(other)
    kind.__hash__ = lambda self: hash((*vars(self).values(),))
    kind.__repr__ = lambda self: f"{kind.__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"
    return kind


if TYPE_CHECKING:
    from dataclasses import dataclass, field, replace
else:

    def dataclass(*, frozen: bool) -> Any:
        return _record

    def field(*, default_factory: Any) -> Any:
        return default_factory

    def replace(value: Any, /, **changes: object) -> Any:
        return type(value)(**vars(value) | changes)
