"""Load a user's function, named in an option as `FILE.py:NAME`.

Loading one runs its file. So the name must come from the user's command or YAML file, and never from a model folder,
an adapter or a data file.
"""

import hashlib
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from glmtune.core.errors import InputError, first_few, nearest
from glmtune.core.storage.files import read_text


class UserCodeError(Exception):
    """The user's function raised an exception. The message gives its kind, its text and the user's line."""


@dataclass(frozen=True)
class UserFunction:
    path: Path
    function: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            with redirect_stdout(sys.stderr):  # Standard output is for the command's result.
                return self.function(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            raise UserCodeError(_describe(error, self.path)) from error


def split_reference(reference: str) -> tuple[Path, str]:
    """The file and the name in `FILE.py:NAME`. Raises `ValueError`, worded for an option's error."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError("should be a Python file and a function in it, as in my_code.py:my_function")
    return Path(file), name


def absolute_reference(reference: str) -> str:
    path, name = split_reference(reference)
    return f"{path.absolute()}:{name}"


def source_digest(reference: str) -> str:
    """A hash of the file's text, for the key of anything that is cached from the function's results."""
    return hashlib.sha256(read_text(split_reference(reference)[0]).encode()).hexdigest()


def load_function(reference: str, flag: str) -> UserFunction:
    """Run the file, and return the function. `flag` names the option in errors."""
    path, name = split_reference(reference)
    source = read_text(path)
    module = ModuleType(f"glmtune_user_{hashlib.sha256(bytes(path.absolute())).hexdigest()[:12]}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module  # Dataclasses look their module up there.
    try:
        # Not through importlib, whose cached bytecode misses an edit made within the same second.
        with redirect_stdout(sys.stderr):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{flag} cannot be loaded: {_describe(error, path)}.", "Fix the file.") from error
    if not callable(function := vars(module).get(name)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        match = nearest(name, own)
        remedy = f"Did you mean {match}?" if match else f"It defines {first_few(own, 8) or 'none'}."
        raise InputError(f"{flag}: {path} has no function {name}.", remedy)
    return UserFunction(path, function)


def _describe(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines, text = [error.lineno], error.msg
    said = f": {text.strip().splitlines()[0][:300]}" if text.strip() else ""
    return f"{path}{f':{lines[-1]}' if lines else ''} raised {type(error).__name__}{said}"
