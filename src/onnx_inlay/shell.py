"""Write a flag so that it can be pasted, whatever a model has called its value."""

import os
import re
import shlex
import subprocess
import sys
from typing import Literal

Shell = Literal["posix", "powershell", "cmd"]

_WORD = r"""(?:\$?'[^']*'|"[^"]*"|\^".*\^")+|\S+"""
FLAGS = re.compile(rf"--[a-z][a-z-]* (?:{_WORD})(?: --[a-z][a-z-]* (?:{_WORD}))*")
"""Finds a run of flags with their values, which must stay on one line."""
_BARE_ON_WINDOWS = re.compile(r"[\w=/:+.-]+", re.ASCII)
_SINGLE_QUOTES = re.compile("['\u2018-\u201b]")
"""PowerShell takes typographic ones too."""
_SPECIAL_TO_CMD = re.compile(r'[()%!^"<>&|]')


def flag(name: str, *values: str) -> str:
    """Give the flag once for each value."""
    return " ".join(f"{name} {quoted(value, users_shell())}" for value in values)


def users_shell() -> Shell:
    """On Windows, Git Bash sets MSYSTEM and cmd sets PROMPT."""
    if sys.platform == "win32" and "MSYSTEM" not in os.environ:
        return "cmd" if "PROMPT" in os.environ else "powershell"
    return "posix"


def quoted(word: str, shell: Shell) -> str:
    if shell == "posix":
        return shlex.quote(word) if word.isprintable() else _with_escapes(word)
    if _BARE_ON_WINDOWS.fullmatch(word):
        return word
    if shell == "powershell":
        return "'" + _SINGLE_QUOTES.sub(r"\g<0>\g<0>", word) + "'"
    # The space makes Python quote it for the program, and the carets hide all that from cmd.
    for_the_program = '"' + subprocess.list2cmdline([" " + word]).removeprefix('" ')
    return _SPECIAL_TO_CMD.sub(r"^\g<0>", for_the_program)


def _with_escapes(word: str) -> str:
    """A terminal never gets a control character, so the shell is told how to make it."""
    as_they_are = set(range(32, 127)) - set(b"'\\")
    spelt = (chr(byte) if byte in as_they_are else f"\\x{byte:02x}" for byte in word.encode())
    return f"$'{''.join(spelt)}'"
