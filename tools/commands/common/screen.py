"""Where commands print their tables."""

from rich.console import Console


def table_console(piped_width: int = 160) -> Console:
    """As wide as the terminal. A pipe or a file has no width, and rich would cut it to 80."""
    console = Console()
    if not console.is_terminal:
        console.width = piped_width
    return console
