"""A learning curve drawn in block characters."""

from collections.abc import Mapping

import numpy as np
from rich.text import Text

EIGHTHS = " ▁▂▃▄▅▆▇█"
AXIS_WIDTH, HEIGHT = len("0.0000 ┤"), 9


def loss_chart(losses: Mapping[int, float], floor: float, width: int) -> Text:
    """Loss by examples learnt, as columns that stand on the floor: what is left to learn."""
    if not losses:
        return Text("waiting for the first window to close" + "\n" * (HEIGHT + 1), "dim")

    examples, values = np.array(sorted(losses.items())).T
    columns = max(width - AXIS_WIDTH, 1)
    gaps = np.interp(np.linspace(examples[0], examples[-1], columns), examples, values) - floor
    top = max(gaps.max(), 1e-4)

    chart = Text(no_wrap=True)
    for row in reversed(range(HEIGHT)):
        filled = np.clip(np.round((gaps / top * HEIGHT - row) * 8), 0, 8).astype(int)
        chart.append(f"{floor + top * (row + 1) / HEIGHT:6.4f} ┤", "dim")
        chart.append("".join(EIGHTHS[eighths] for eighths in filled) + "\n", "cyan")
    chart.append(f"{floor:6.4f} └{' floor '.center(columns, '─')}\n", "green")
    chart.append(f"log loss over {examples[-1]:,.0f} examples".rjust(width), "dim")
    return chart
