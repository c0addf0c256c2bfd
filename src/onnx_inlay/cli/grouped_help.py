"""Help that lists a command's flags by task."""

import click

_TASKS = {
    "Most compiles need": "output soc inputs quantize up_to dims",
    "Inputs and outputs": "shapes const keep_output channels_last integer_io",
    "Pictures": "image mean std bgr frame letterbox",
    "Accuracy": "min_snr metric min_metric range effort reference verify",
    "Speed, and where nodes run": "speed cpu max_partitions keep_idle rewrite options",
    "Chat models": "context prompt_chunk attention",
    "What to show": "whole node html annotate profile",
    "Files": "embed share_weights save_graph save_failures",
    "Gates for CI": "config min_share require_verified strict",
}
_REST = "Running the command"


class GroupedHelp(click.Command):
    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        flags = (each for each in self.get_params(context) if isinstance(each, click.Option))
        records = {flag.name: flag.get_help_record(context) for flag in flags}
        left = {name: record for name, record in records.items() if record}
        tasks = {title: names.split() for title, names in _TASKS.items()}
        for title in (*tasks, _REST):
            names = [name for name in tasks.get(title, [*left]) if name in left]
            if names:
                with formatter.section(title):
                    formatter.write_dl([left.pop(name) for name in names])
