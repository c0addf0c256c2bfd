"""`--config FILE.toml`: its keys become the defaults of the flags that have those keywords."""

import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from onnx_inlay.errors import InputError

_FLAG_FORMS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(
        ("dims", "up_to"),
        lambda sizes: ",".join(map(str, sizes)) if isinstance(sizes, list) else sizes,
    ),
    "shapes": lambda sizes: "x".join(map(str, sizes)) if isinstance(sizes, list) else sizes,
    "range": lambda ends: ":".join(map(str, ends)) if isinstance(ends, list) else ends,
    "const": str,
    "options": lambda value: int(value) if isinstance(value, bool) else value,
}
"""For each table, how the flag writes a value after `NAME=`."""
_SEPARATORS = {"soc": ",", "mean": ",", "std": ",", "frame": "x"}
"""For each flag that takes a list as one word."""


def read_config(context: click.Context, _option: object, path: Path | None) -> None:
    """One file serves `compile` and `explain`, so each passes over the other's keys."""
    if path is None:
        return
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        hint = " Put a path with backslashes in single quotes." * ("Unescaped" in str(error))
        raise InputError(f"{path} is not TOML in UTF-8: {error}.{hint}") from None
    flags = _flags_by_keyword(context)
    defaults = {}
    for key, value in settings.items():
        if key not in flags:
            nearest = get_close_matches(key, flags, 1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"There are {', '.join(flags)}."
            raise InputError(f"{path} has the unknown key {key!r}. {hint}")
        misplaced = (
            [name for name in value if name in flags]
            if key == "options" and isinstance(value, dict)
            else []
        )
        if misplaced:
            raise InputError(
                f"in {path}, {misplaced[0]} is below [options], which makes it an option of the "
                "plugin. Move it above the first table."
            )
        defaults[key] = _default(flags[key], value, path)
        try:
            flags[key].type_cast_value(context, defaults[key])
        except click.BadParameter as error:
            raise InputError(f"in {path}, {key} is wrong: {error.message}") from None
    context.default_map = defaults
    context.meta[__name__] = [path]


def config_files() -> list[Path]:
    """The one that the running command read, if any."""
    return list(click.get_current_context().meta.get(__name__, []))


def _flags_by_keyword(context: click.Context) -> dict[str, click.Option]:
    group = context.find_root().command
    assert isinstance(group, click.Group)
    flags = (flag for name in ("explain", "compile") for flag in group.commands[name].params)
    options = (flag for flag in flags if isinstance(flag, click.Option) and flag.expose_value)
    return {str(flag.name): flag for flag in options if flag.name != "as_json"}


def _default(flag: click.Option, value: Any, config: Path) -> Any:
    """As text, so that it meets the same checks as the flag."""
    form = _FLAG_FORMS.get(str(flag.name))
    if isinstance(value, list) and flag.name in _SEPARATORS:
        value = _SEPARATORS[flag.name].join(map(str, value))
    if isinstance(value, dict) != bool(form) or (isinstance(value, list) and not flag.multiple):
        wanted = "a table" if form else "a value or a list" if flag.multiple else "one value"
        raise InputError(f"in {config}, {flag.name} must be {wanted}.")
    if form:
        return [f"{name}={form(item)}" for name, item in value.items()]
    texts = [str(item) for item in (value if isinstance(value, list) else [value])]
    if isinstance(flag.type, click.Path) or flag.name == "metric":
        texts = [_beside(config, text.replace("\\", "/")) for text in texts]
    return texts if flag.multiple else texts[0]


def _beside(config: Path, text: str) -> str:
    """Make a path relative to the file. A final slash stays, since it says "a folder"."""
    path = str(config.parent / Path(text).expanduser())
    return f"{path}/" if text.endswith("/") else path
