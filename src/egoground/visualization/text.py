"""Text formatting of answers."""

from textwrap import indent

import numpy as np

from egoground.grounders.answer import Anchor, Answer
from egoground.visualization.tables import format_table


def format_answer(answer: Answer) -> str:
    """Return the sentence, its parse notes and a table of the boxes, for a terminal."""
    rows = [["rank", "score", "center (m)", "size (m)", "Z-X-Y angles (rad)"]]
    for index, box_params in enumerate(answer.boxes.to_9dof().round(2) + 0.0):
        cells = (
            " ".join(f"{value:{width}.2f}" for value in vector)
            for vector, width in zip(np.split(box_params, 3), (7, 5, 6), strict=True)
        )
        rows.append([str(index + 1), f"{answer.scores[index]:.2f}", *cells])
    if answer.ids is not None:
        for row, object_id in zip(rows, ("id", *answer.ids), strict=True):
            row.append(replace_unprintable(str(object_id)))
    table = format_table(rows, ("right", "right", "center", "center", "center", "left"))
    lines = [answer.text, *(f"  {note}" for note in format_parse_notes(answer))]
    table_lines = [indent(table, "  ")] if len(answer.boxes) else []
    return "\n".join([*map(replace_unprintable, lines), *table_lines])


def format_status(answer: Answer) -> str:
    """Return the status, with the confidence and the parse if the grounder has a parser."""
    if (reading := answer.reading) is None:
        return answer.status
    return f"{answer.status}, confidence {reading.confidence:.2f}; read as: {reading.summary}"


def format_parse_notes(answer: Answer) -> list[str]:
    """Return the status line, and lines that describe `answer.reading` if there is one."""
    if (reading := answer.reading) is None:
        return [format_status(answer)]
    values_by_label = {
        "clauses": [f"{clause.text} {clause.score:.2f}" for clause in reading.clauses],
        "action": [reading.action] if reading.action else [],
        "destination": [_format_anchor(reading.destination)] if reading.destination else [],
        "not found": reading.missing,
        "ignored words": reading.unread,
    }
    lines = (f"{label}: {', '.join(values)}" for label, values in values_by_label.items() if values)
    return [format_status(answer), *lines]


def _format_anchor(anchor: Anchor) -> str:
    center = ", ".join(f"{value:.2f}" for value in anchor.box.center[0].round(2) + 0.0)
    return f"{anchor.noun} at {center} m"


def format_box_params(answer: Answer, index: int) -> list[str]:
    """Return a line each for the id (if any), center, size and angles of box `index`."""
    center, size, angles = (
        ", ".join(f"{value:.2f}" for value in vector)
        for vector in np.split(answer.boxes[index].to_9dof()[0].round(2) + 0.0, 3)
    )
    lines = [f"center {center} m", f"size {size} m", f"Z-X-Y angles {angles} rad"]
    return lines if answer.ids is None else [f"id {answer.ids[index]}", *lines]


def replace_unprintable(text: str) -> str:
    """Replace unprintable characters by spaces, so that no escape sequence reaches a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
