"""Attribution and licenses of the models used by a rendered dataset."""

from egoground.synth.catalogue import ModelCatalog
from egoground.synth.library import LibraryModel


def format_credits(catalog: ModelCatalog) -> str:
    """Return CREDITS.md: the class, creator, license and split of each model in `catalog`."""
    table_rows = []
    for split, class_sources in catalog.models.items():
        for class_name, sources in class_sources.items():
            for source in sources:
                attribution = ["your own file", "as you hold it"]
                if isinstance(source, LibraryModel):
                    attribution = [source.creator, source.read_license()]
                table_rows.append(
                    [catalog.classes[class_name].label, source.key, *attribution, split]
                )
    header = "# Credits\n\nThese rooms were rendered by `egoground synth`. "
    if not table_rows:
        return header + "Everything in them is drawn by egoground."
    if isinstance(catalog.sources[0], LibraryModel):
        header += (
            "The models are from Sweet Home 3D's furniture libraries "
            "(https://www.sweethome3d.com), as converted by Emmanuel Puybaret. Each licence is the "
            "one in the model's own notice, or else its library's; see "
            "https://creativecommons.org/licenses/by/3.0/ and "
            "https://creativecommons.org/publicdomain/zero/1.0/. "
        )
    table = [["Class", "Model", "Creator", "Licence", "Split"], ["---"] * 5, *sorted(table_rows)]
    lines = ("| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |" for cells in table)
    return (
        f"{header}Rooms draw on the models below, resized and often recoloured. Everything else "
        "is drawn by egoground.\n\n" + "\n".join(lines)
    )
