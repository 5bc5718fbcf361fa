"""The terminal interface of `glmtune chat`, which streams each reply."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from glmtune.cli.output import prints_on_stderr
from glmtune.core.config.options import ChatOptions
from glmtune.core.errors import InputError
from glmtune.core.system.messages import escape_controls, say


def converse(options: ChatOptions) -> None:
    from glmtune.commands.chat import Chat

    with prints_on_stderr():
        chat = Chat(options)
    if options.prompt is not None:
        chat.reply(options.prompt, _show)
        return
    interactive = sys.stdin.isatty()
    for line in _lines(interactive):
        if line.strip() == "/clear":
            chat.history.clear()
            continue
        try:
            chat.reply(line, _show)
        except InputError as error:
            say(f"Error: {error}")
        except KeyboardInterrupt:
            print(flush=True)
            if not interactive:
                raise
            say("Stopped. The dialogue goes on without that turn.")


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() line editing, which Chinese text needs.
        say("/clear forgets the dialogue; Ctrl-C stops a reply; /exit or Ctrl-D ends the chat.")
    with suppress(EOFError):
        while (line := input("> " if interactive else "")).strip() != "/exit":
            if line.strip():
                yield line


def _show(delta: str, is_last: bool) -> None:
    print(escape_controls(delta), end="\n" if is_last else "", flush=True)
