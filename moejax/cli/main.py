"""The entry point. Commands import JAX only when they run, so that help is instant."""

import gc
import io
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from moejax.cli import commands, reproduce
lazy from moejax.execution.distributed import connect

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(reproduce.app, name="reproduce")
app.add_typer(commands.app)

#: The flag for each Python parameter that the library's messages name.
_FLAGS = {
    name: "--" + name.replace("_", "-")
    for name in [
        "corpus",
        "decimal",
        "encoding",
        "sheet",
        "speaker_name",
        "speaker_pattern",
        "tier",
        "max_iter",
        "adapt_rows",
    ]
}
_FLAGS |= {"text_columns": "--text", "n_init": "--starts", "n_experts": "--experts", "n_components": "--components"}
# A plain word such as `tier` is a parameter only before an equals sign.
_PARAMETER = re.compile(rf"(?<![-\w/'])({'|'.join(name if '_' in name else f'{name}(?==)' for name in _FLAGS)})\b(=?)")


@app.callback(invoke_without_command=True)
def configure(
    context: typer.Context,
    distributed: Annotated[bool, typer.Option("--distributed", help="Join a job on several hosts.")] = False,
    coordinator: Annotated[str | None, typer.Option(help="HOST:PORT of process 0; Slurm needs none.")] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="The number of processes in the job.")] = None,
    process: Annotated[int | None, typer.Option(min=0, help="This process's index.")] = None,
    certificate: Annotated[Path | None, typer.Option(help="This process's PEM certificate, for mutual TLS.")] = None,
    private_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
    authority: Annotated[Path | None, typer.Option(help="The PEM certificate of the signing authority.")] = None,
) -> None:
    """Mixtures of experts, Gaussian-mixture networks and speaker adaptation."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
    elif distributed or coordinator:
        connect(coordinator, processes, process, certificate=certificate, private_key=private_key, authority=authority)


def _format_for_shell(message: str) -> str:
    """Put a message on one line, and name flags in place of Python parameters."""

    def replace(match: re.Match) -> str:
        has_value = match[2] and re.match(r"[\w']", match.string[match.end() :])
        return _FLAGS[match[1]] + " " * bool(has_value)

    return _PARAMETER.sub(replace, " ".join(message.split()))


def _show_warning(message: Warning | str, *arguments: Any, **options: Any) -> None:
    typer.echo(f"warning: {_format_for_shell(str(message))}", err=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A mistake in the input is one line and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return app(arguments, prog_name="moejax", standalone_mode=False) or 0
        except typer.TyperException as error:
            message = error.format_message()
        except (ValueError, OSError, MemoryError) as error:
            message = str(error)
    typer.echo(f"error: {_format_for_shell(message)}", err=True)
    return 2


def run() -> None:
    """Run the program. Garbage collection during imports and at exit would take a third of a short run."""
    gc.disable()  # `console.run_with_progress` enables it again.
    status = main()
    gc.freeze()
    sys.exit(status)
