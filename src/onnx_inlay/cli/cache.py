import time
from pathlib import Path

import click

from onnx_inlay.cli import options
from onnx_inlay.cli.output import show


@click.group()
def cache() -> None:
    """Warm, list or clear packed weights and built pieces.

    Example: inlay cache list
    """


@cache.command()
@click.argument("models", nargs=-1, required=True, type=options.PATH, metavar="MODEL...")
@click.option(
    "--no-exact", "exact", flag_value=False, default=True, help="For sessions with exact=False."
)
def warm(models: tuple[Path, ...], exact: bool) -> None:
    """Build each model's entry now, so that no later load has to.

    Example: inlay cache warm model.onnx
    """
    from onnx_inlay.runtime.warming import warm_up

    for model in models:
        show(f"{model}: {warm_up(model, exact=exact)}")


@cache.command("list")
def list_entries() -> None:
    """List the entries and what each was built for, least recently used first.

    Example: inlay cache list
    """
    from onnx_inlay.report.phrases import size
    from onnx_inlay.storage.store import Store

    store = Store()
    entries = store.entries()
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        show(f"{used}  {size(entry.size):>10}  {entry.kind:<9} {entry.label}")
        show("    " + ", ".join([f"entry {entry.short_name}", *entry.traits]))
    show(f"{size(sum(entry.size for entry in entries))} of {size(store.limit)} in {store.root}")


@cache.command()
def clear() -> None:
    """Remove every entry. Live sessions are not disturbed.

    Example: inlay cache clear
    """
    from onnx_inlay.report.phrases import size
    from onnx_inlay.storage.store import Store

    store = Store()
    freed = sum(entry.size for entry in store.evict(0))
    kept = len(store.entries())
    show(f"Freed {size(freed)}." + (f" {kept} in use were kept." if kept else ""))
