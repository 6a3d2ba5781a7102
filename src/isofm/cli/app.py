"""The table of commands, and the entry point, which maps exceptions to exit codes."""

import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

from isofm.cli.compare import compare_recipes
from isofm.cli.demo import run_demo
from isofm.cli.distill import distill_model
from isofm.cli.evaluate import evaluate_samples
from isofm.cli.export import export_model
from isofm.cli.info import print_info
from isofm.cli.output import log_to_stderr, print_error
from isofm.cli.parameters import format_flag
from isofm.cli.report import write_report
from isofm.cli.reproduce import reproduce_paper
from isofm.cli.sample import write_samples
from isofm.cli.train import train_model
from isofm.utils.errors import IsofmError, parameter_formatter, translate_memory_errors

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "train": train_model,
    "distill": distill_model,
    "info": print_info,
    "sample": write_samples,
    "eval": evaluate_samples,
    "compare": compare_recipes,
    "report": write_report,
    "reproduce": reproduce_paper,
    "export": export_model,
}
"""In the order that help lists them. A function's signature and docstring define its flags and help."""

EXIT_FAILURE, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130


def create_app() -> App:
    app = App(
        name="isofm",
        help="Train generative flow models that need one network evaluation per sample.",
        help_format="plaintext",
        default_parameter=Parameter(negative=(), consume_multiple=1, json_list=False, json_dict=False),
        result_action="return_none",
    )
    for index, (name, command) in enumerate(COMMANDS.items()):
        app.command(command, name=name, sort_key=index)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. An expected failure prints a message without a traceback, and raises `SystemExit`.

    Args:
        arguments: The command line without the program name; by default, `sys.argv[1:]`.
    """
    token = parameter_formatter.set(format_flag)
    try:
        with log_to_stderr(), translate_memory_errors("Out of memory."):
            create_app()(arguments, exit_on_error=False, print_error=False)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except (CycloptsError, IsofmError, OSError) as error:
        print_error(str(error))
        sys.exit(EXIT_USAGE if isinstance(error, CycloptsError) else EXIT_FAILURE)
    finally:
        parameter_formatter.reset(token)
