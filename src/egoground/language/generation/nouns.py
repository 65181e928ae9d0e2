"""Synonyms of class names, and groups of classes that a listener could confuse."""

from functools import cache

from egoground.language.plurals import get_head_noun, singularize_noun

_SYNONYMS = {
    "armchair": "arm chair, easy chair, chair",
    "backpack": "rucksack, bag",
    "bathtub": "tub, bath",
    "bicycle": "bike",
    "blackboard": "chalkboard",
    "bookcase": "bookshelf, shelf",
    "bookshelf": "bookcase, shelf",
    "cabinet": "cupboard",
    "coffee maker": "coffee machine",
    "coffee table": "table",
    "computer tower": "computer, pc",
    "copier": "copy machine, photocopier",
    "couch": "sofa",
    "counter": "countertop",
    "cushion": "pillow",
    "dining table": "table, dinner table",
    "dresser": "chest of drawers",
    "faucet": "tap",
    "file cabinet": "filing cabinet, cabinet",
    "floor lamp": "lamp, standing lamp",
    "kitchen cabinet": "cabinet, kitchen cupboard",
    "laptop": "laptop computer",
    "laundry basket": "hamper",
    "microwave": "microwave oven",
    "monitor": "screen, computer monitor",
    "mug": "cup",
    "nightstand": "bedside table, night stand",
    "office chair": "chair, swivel chair, desk chair",
    "ottoman": "footstool",
    "picture": "painting, framed picture",
    "pillow": "cushion",
    "plant": "potted plant, houseplant",
    "radiator": "heater",
    "refrigerator": "fridge",
    "rug": "carpet",
    "sculpture": "statue",
    "side table": "end table, table",
    "sink": "basin",
    "sofa": "couch",
    "speaker": "loudspeaker",
    "stove": "cooker",
    "table lamp": "lamp",
    "telephone": "phone",
    "television": "tv",
    "trash can": "bin, garbage can, wastebasket, trash bin",
    "tv": "television",
    "wardrobe": "closet, armoire",
    "washing machine": "washer",
}

_CONFUSABLE_CLASSES = """
chair, armchair, stool, seat, recliner
sofa, couch, loveseat, futon
ottoman, stool, footstool, pouf
table, desk
side table, nightstand, end table
cabinet, cupboard, wardrobe, closet, dresser, sideboard, chest of drawers
shelf, bookshelf, bookcase
tv, television, monitor, screen
lamp, light, chandelier
picture, painting, poster, photo, frame
pillow, cushion
cup, mug, glass
trash can, bin, wastebasket, bucket
bag, backpack, handbag
rug, carpet, mat, doormat
plant, flower
stove, oven, cooker
printer, copier
whiteboard, blackboard, bulletin board
curtain, blind
door, doorway
bed, crib, mattress
sink, washbasin, basin
computer, computer tower, laptop
washing machine, dryer
"""
_CONFUSABLE_GROUPS = [set(line.split(", ")) for line in _CONFUSABLE_CLASSES.strip().splitlines()]

NON_REFERABLE_NOUNS = {"wall", "floor", "ceiling", "object"}
"""Head nouns that are never a target or an anchor."""
MULTICOLORED_NOUNS = {
    "picture", "painting", "poster", "book", "plant", "flower", "window", "mirror", "fruit",
    "magazine", "bookshelf", "bookcase", "clothes", "toy", "food", "doorway",
}  # fmt: skip
"""Head nouns of objects whose mean color does not describe them."""
CONCAVE_NOUNS = {"bed", "sofa", "couch", "chair", "armchair", "bench", "shelf", "bookshelf",
                 "bookcase", "desk", "counter", "rack", "stand"}  # fmt: skip
"""Head nouns of objects with a support surface below the top of their box."""
OPEN_BASE_NOUNS = {"table", "desk", "bench", "counter", "sink"}
"""Head nouns of objects with free space at the bottom of their box."""
INTRINSIC_FRAME_NOUNS = {
    "bed", "sofa", "couch", "chair", "armchair", "bench", "toilet", "stool", "person",
}  # fmt: skip
"""Head nouns of anchors with an intrinsic left side, for which the viewpoint must be explicit."""
MASS_NOUNS = {"paper", "food", "fruit", "furniture", "equipment", "luggage", "soap"}


@cache
def get_synonyms(label: str) -> tuple[str, ...]:
    """Return `label` followed by its synonyms."""
    return (label, *filter(None, _SYNONYMS.get(label, "").split(", ")))


@cache
def get_confusion_keys(label: str) -> frozenset[str | int]:
    """Return head nouns and group indices. Labels with a common key are confusable."""
    nouns = {singularize_noun(label), get_head_noun(label)}
    group_indices = [index for index, group in enumerate(_CONFUSABLE_GROUPS) if nouns & group]
    return frozenset([*map(get_head_noun, get_synonyms(label)), *group_indices])
