"""The closed-class vocabulary of object descriptions. Nouns and verbs are open classes.

Each entry is (tag, value, regex). The tokenizer takes the longest match at each position, and the
earlier entry on a tie.
"""

import re

_NOUN_END_LOOKAHEAD = (
    r"(?= ?[.,;!?]|$| (?:and|on|in|near|next|to|with|by|is|it|that|the|there|facing|at|from|you)\b)"
)
ROOM_NAME = (
    r"(?:office|kitchen|apartment|(?:bath|bed|class|rest)room|(?!(?:other|next|same) )\w+ room)"
)
_ANTONYMS = {
    "close|near": "farthest",
    "far|distant|remote": "closest",
    "tall": "shortest",
    "short": "tallest",
    "big|large": "smallest",
    "small": "largest",
    "high": "lowest",
    "low": "highest",
    "long|wide": "narrowest",
    "narrow": "widest",
    "dark": "lightest",
    "bright|pale": "darkest",
}
ORTHOGRAPHY_RULES = [
    ("\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    (r"\b(it|that|there|what|where) ?' ?s\b", r"\1 is"),
    (r"\b(that|there|what|where)s\b", r"\1 is"),
    (r"\bits(?= (?:the|a|an|on|in|next|not|to|near|by|under|above|between|closest)\b)", "it is"),
    (r"\b(?:ca ?n ?'? ?t|cannot)\b", "can not"),
    (r"\bwo ?n ?' ?t\b", "will not"),
    (r"\b(is|are|was|does|do|did|has)nt\b", r"\1 not"),
    (r" ?n ?' ?t\b", " not"),
    (r" ?' ?re\b", " are"),
    (r" ?' ?m\b|(?<=\bi)m\b", " am"),
    (r"\b(i|we|you) ?'d\b", r"\1 would"),
    (r"\blet'?s\b(?! in\b)", "let us"),
    (r"\bthe (\w+) ?'s (left|right|top|bottom|middle) (?!side|end)", r"the \2 \1 "),
    (r"(?<=\w) ?'(?:s|ll|ve|d)\b", ""),
    (r"&", " and "),
    (r"\b(?:teh|hte)\b", "the"),
    (r"\bnon(?=red|white|black|blue|green|brown|gr[ae]y|yellow|wood)", "non "),
    (r"(?<=\d),(?=\d{3}\b)", ""),
    (r"(?<=\d),(?=\d\d? ?c?m)", "."),
    (r"(?<!\S)\.(?=\d)", "0."),
    (r"\b1[/\N{FRACTION SLASH}]2\b", "half"),
    (r"(?<=\d) ?[-\N{EN DASH}] ?(?=\d)", " to "),
    (r"(?<=\d)(?=[cm]?m\b|ft\b|feet|foot|inch|met|cent)", " "),
    (r"(?<=\d)'(?= )", " ft"),
    (r'(?<=\d)"(?= )', " inches"),
    (r"<=?|\N{LESS-THAN OR EQUAL TO}", " less than "),
    (r">=?|\N{GREATER-THAN OR EQUAL TO}", " more than "),
    (r" -- |\N{EM DASH}| \N{EN DASH} ", " , "),
]
"""(regex, replacement) pairs, applied in order to the lowercase text before word splitting."""

PARAPHRASE_RULES = [
    (r"\beverything\b", "all things"),
    (r"\b(?:does|do) not (stand|sit|lie|hang|rest|face|hold|support|cover|border)\b", r"not \1s"),
    (r"\b(?:does|do) not touch\b", "not touches"),
    (r"\bnothing on top\b(?! of)", "nothing on it"),
    (r"\bnothing\b(?! but)", "no thing"),
    (r"\b(?:i|we|you) (?:left(?! of)|put|lost|dropped|placed|forgot|misplaced|saw)\b", ""),
    (r"\b(?:(?<=is )anything|(?<=are )anything|anywhere|any colou?r) (?:but|except)\b", "not"),
    (
        r"\b((?:any|every|whichever|whatever|all(?! the way)|each)\w* (?:(?!but )\w+ ){0,8})(?:, )?"
        r"(?:but|besides|bar|save)(?: for)? (?=the |that |those |my |an? )",
        r"\1except ",
    ),
    (r"\b(?:least|less) (?:close|near)(?: to)? (?=the |my |an? )", "farthest from "),
    *[(rf"\b(?:least|less) (?:{words})\b", antonym) for words, antonym in _ANTONYMS.items()],
    (r"\b(?<!hangs )(?<!hanging )(?<!just )(?<!right )off (?:of )?(?=the |an? |my )", "not on "),
    (r"\b(?:outside(?: of)?|(?<=is )out of|(?<=are )out of) (?=the |an? |my )", "not in "),
    # "Left of the kitchen" is a position in the room, but "left of the kitchen sink" is a relation.
    (
        r"\b(of|in|into|inside|enter(?:ing)?|across) (?:the|this|an?|my) "
        + ROOM_NAME
        + _NOUN_END_LOOKAHEAD,
        r"\1 the room",
    ),
    (
        r"\b(left|right)((?:[ -]+hand)?(?:[ -]+(?:side|end|corner))?) of (?:the|this) room\b",
        r"\1\2",
    ),
    (r"\bfrom (?:the )?(left|right) to (?:the )?(?:left|right)\b", r"from the \1"),
    (r"\b(is|very) light(?= ?[.,]|$| and| in colou?r)", r"\1 pale"),
    (r"\blight(?=[ -]+(?:brown|gr[ae]y|blue|green|tan|beige|wood|pink|yellow))", "pale"),
    (r"\b(?:has|with) (?:an?|the) ((?:\w+ ){1,3})colou?r\b", r", is \1"),
    (r"\b(?:has|with) the colou?r\b|\b(?:the|its) colou?r (?:of (?=the )|(?=is ))", ""),
    (r"\bclose[ts] to\b", "closest to"),
    (r"\bf[au]rthermost\b", "farthest"),
    (r"\bby far\b", ""),
    (r"\band ?,", "and"),
    (r"\b(?:looks|shaped) like\b", "is"),
    (r"\bground\b", "floor"),
    (r"\b(is|located|sits|sitting) right (?=(?:in|at|on|where|near|up|against|across)\b)", r"\1 "),
    (
        r"\b(white|black)[ -](?=board)|\b(counter|table)[ -](?=top\b)|\b(back)[ -](?=pack)",
        r"\1\2\3",
    ),
    # "the nearest chair to the door" -> "the chair nearest to the door"
    (
        r"\b(closest|nearest|f[au]rthest)((?: (?!to |from |the |away |and |on |in )\w+){1,3})"
        r"(?: away)? (to|from)\b(?! the (?:left|right)\b)",
        r"\2 \1 \3",
    ),
]
"""(regex, replacement) pairs, applied in order to the space-separated words before tokenization."""

_COMPASS = r"(?:(?:north|south) ?(?:east|west)?|east|west)(?:ern)?"
_PREPOSITION = r"(?:(?:to|on|at|in|off|towards?|from|along|the) )?"
_INTENSIFIERS = r"(?:(?:far|very|immediate|direct|extreme|most|farthest|furthest) )*"
_SIDE_SUFFIX = r"(?: hand)?(?: side| end| edge| part| half| portion)?"
_PART_MODIFIERS = (
    r"(?:(?:far|very|immediate|f[au]rthe(?:st|r)|most|front|back|rear|top|bottom|upper|lower|long"
    rf"|short|middle|central|outer|inner|near|one|{_COMPASS}) )*"
)
_PART = r"(?:side|end|edge|part|half|portion|corner|section)"
_VIEWER = r"(?:you|me|us|(?:the |this )?(?:viewer|viewpoint|camera))"
_ARTICLE = r"(?:the |a )?"
_FARTHER = r"(?:farthest|furthest|farther|further|most distant)"
_ROOM = r"(?:the |this |a )?(?:room|space|area|scene)"
_VIEWER_SUBJECT = r"(?:(?:if|when|while|as|once) )?(?:you|i|we|one)(?: are| were| am| is)?"
_VIEWER_PREFIX = rf"(?:{_VIEWER_SUBJECT} |when |while |if )"
_LOOK_VERB = (
    r"(?:fac(?:e|ing)(?: towards?)?|(?:look|star|glanc)(?:e|ing|ed)?"
    r"(?: directly| straight)? (?:at|towards?|to|into|out(?: of)?|in|down at)|view(?:ing)?"
    r"|watching)"
    r"(?: the front of)?"
)
_POSTURE_VERB = r"(?:stand(?:ing)?|stood|sit(?:ting)?|sat|seated|l[ay]ying|lie|lay)"
_ENTER_VERB = (
    r"(?:enter(?:ing|ed)?|(?:walk|com|step|go)(?:e|ing|ed)? (?:in|into|through))"
    rf"(?: to)?(?: {_ROOM})?(?:(?: from| through)? the (?:door|doorway|entrance))?"
)


def _build_side_entries(side: str) -> list[tuple[str, str, str]]:
    """Return the entries for `side`, which is "left" or "right"."""
    return [
        (
            "relation",
            f"{side} side of",
            rf"(?:(?:on|at|in|along|near|by) )(?:top of )?the {_PART_MODIFIERS}{side}"
            rf"(?: ?most| hand)? {_PART_MODIFIERS}{_PART} of",
        ),
        (
            "relation",
            f"{side} of",
            rf"{_PREPOSITION}{_ARTICLE}{_PART_MODIFIERS}(?:direct |extreme )?{side}"
            rf"{_SIDE_SUFFIX} (?:of|from|to)",
        ),
        (
            "of it",
            f"{side} of",
            rf"(?:{_PREPOSITION}(?:its|their)|(?:to|on) it is) {_INTENSIFIERS}{side}{_SIDE_SUFFIX}",
        ),
        ("filler", "unparsed", rf"(?:facing|faces|turned|pointing) (?:to )?(?:the )?{side}"),
        (
            "position",
            side,
            rf"{_PREPOSITION}(?:the |your |my |our ){_INTENSIFIERS}{side}(?: ?most)?{_SIDE_SUFFIX}",
        ),
        ("position", side, rf"(?:to |on |from )?{_INTENSIFIERS}{side}(?: ?most)?{_SIDE_SUFFIX}"),
        ("position", side, rf"{_FARTHER}(?: over)? (?:to|on) (?:the |your )?{side}"),
    ]


RELATION_PATTERNS = {
    "closest to": r"(?:closest|closer|nearest|nearer|most near)(?: to| from| by)?",
    "farthest from": rf"(?:{_FARTHER}|far|distant|remote|separated?|isolated|miles|at a distance"
    r"|a (?:long|good) (?:way|distance))(?: away| off| removed)? from|away from|clear of"
    rf"|{_FARTHER}(?: away)? to",
    "near": r"near(?: to| by)?|nearby|close(?: to| by)|towards?|around|surrounded by|surrounding"
    rf"|{_COMPASS} of|surrounds?"
    r"|(?:pulled|pushed|rolled|moved) (?:slightly )?(?:away|out|back) from"
    r"|not (?:too |very |that |so )?far(?: away)? from|in the vicinity of|within reach of",
    "back to": r"(?:fac(?:ing|es)|turned) away from|(?:with )?(?:its|it is|their|the) backs?"
    r"(?: is| are)? (?:to|towards?|facing|faces)",
    "facing": r"fac(?:ing|es)(?: towards?)?",
    "next to": r"(?:right )?(?:next to|besides?|by|along(?:side)?|adjacent(?: to)?)"
    r"|adjoining|next|flanked by|neighbou?ring"
    rf"|(?:to|on|at|by|along) {_ARTICLE}{_PART_MODIFIERS}(?:side|edge|base|long end) of",
    "corner of": rf"(?:on|at|by|near|in) {_ARTICLE}{_PART_MODIFIERS}corner of",
    "end of": rf"(?:on|at|by|near) {_ARTICLE}{_PART_MODIFIERS}(?:end|foot|head) of",
    "at": r"at|against|touch(?:ing|es)|(?:attached|connected|(?:pulled|pushed) up) to"
    r"|covering|covers|abut(?:s|ting)|border(?:s|ing)|(?:affixed|fixed|plugged) (?:to|into)",
    "on": r"(?:right )?(?:(?:on |at )?(?:the )?top of|ontop(?: of)?|atop|upon|on|onto)"
    r"|supported by|hang(?:s|ing) (?:from|off)",
    "in": r"in|inside(?: of)?|within|into|part of|(?:in|on|at) the bottom of",
    "above": r"(?:right )?(?:above|over|higher than)",
    "under": r"(?:right )?(?:under(?:neath)?|below|beneath|lower than)",
    "supporting": r"support(?:ing|s)|hold(?:ing|s)|carr(?:ying|ies)|covered (?:in|with|by)",
    "with": r"with|has|have|having|includ(?:es|ing)|contain(?:s|ing)?|(?:full of|filled with)",
    "between": r"(?:right )?(?:in ?between|between|amid|among(?:st)?)",
    "middle of": r"(?:in |at |on |near )?(?:the )?(?:middle|cent(?:er|re)) of",
    "in front of": r"(?:right )?(?:(?:in|on|at|to) (?:the )?)?front of|infront(?: of)?"
    r"|before|ahead of",
    "behind": r"(?:right )?behind|(?:in|on|at|to) (?:the )?(?:back|rear) of|beyond|past",
    "opposite": r"(?:(?:on|at) the )?(?:opposite|other)(?: side| end| wall| corner)+"
    rf"(?: of {_ROOM})?(?: of| from| to| as)?|opposite(?: of| from| to)?|across"
    rf"(?: {_ROOM})?(?: from)?",
    "same wall as": r"(?:on |along |against )?the same (?:wall|side)(?: of the room)? (?:as|with)",
}

POSITION_PATTERNS = {
    "corner": rf"(?:in |at |near |by |into |towards? |on )?{_ARTICLE}"
    rf"(?:far |f[au]rthest |{_COMPASS} )?corners?(?: of {_ROOM})?",
    "room center": rf"(?:in |at |near |towards? |(?:closest|closer|nearest) to )?{_ARTICLE}"
    rf"(?:middle|cent(?:er|re)) of (?:{_ROOM}|the floor)|in the open",
    "middle": rf"(?:in |at )?{_ARTICLE}(?:middle(?: ?most)?|cent(?:er|re|ral))",
    "highest": r"(?:on |at )(?:the )?(?:very )?top|top(?: ?most)?|upper(?: ?most)?|high"
    r"(?:er|est)?(?: up)?"
    r"|overhead",
    "lowest": r"(?:on |at )(?:the )?(?:very )?bottom|bottom(?: ?most)?|low(?:er|est)?(?: ?most)?",
    "back": rf"(?:in |at |on |towards? |to )the {_INTENSIFIERS}(?:back|rear)(?: of {_ROOM})?"
    rf"|rear|distant|far ?away|{_FARTHER}(?: away| back)?"
    rf"(?: from {_VIEWER})?|(?:far |far away |away |distant )from {_VIEWER}",
    "front": rf"(?:in|at|on|towards?|to) (?:the )?front(?: of {_ROOM})?|front ?most"
    rf"|(?:closest|closer|close|nearest|near|next)(?: to)? {_VIEWER}|from {_VIEWER}",
    "end": r"(?:at|on) the (?:far |very )?end|from the end|(?:to )?last"
    r"|outer(?: ?most)?",
    "outermost": rf"{_COMPASS} ?most|(?:at|on) the (?:far |very )?end of {_ROOM}",
    "alone": r"(?:all )?(?:by|on) (?:it ?self|its own|them ?selves)|alone|lone|isolated"
    r"|solitary|single",
}

APPEARANCE_PATTERNS = {
    "largest": r"larg(?:e|er|est)|big(?:ger|gest)?|huge|giant|double",
    "smallest": r"small(?:er|est)?|little|tiny|tini(?:er|est)",
    "tallest": r"tall(?:er|est)?",
    "shortest": r"short(?:er|est)?",
    "longest": r"long(?:er|est)?|wide(?:r|st)?",
    "narrowest": r"narrow(?:er|est)?|thin(?:ner|nest)?|skinn(?:y|ier|iest)|slim(?:mer)?",
    "square": r"square|round(?:ed)?|circular|cylindrical",
    "oblong": r"rectang(?:le|ular)|oblong|oval",
    "dark": r"dark(?:er|est)?",
    "light": r"light(?:er|est)|bright(?:er|est)?|pale|light(?:ly)? colou?r(?:ed)?",
    "black": r"black(?:ish)?",
    "white": r"(?:off )?whit(?:e|ish)|ivory",
    "grey": r"gr[ae]y(?:ish)?|silver|stainless(?: steel)?|steel",
    "brown": r"brown(?:ish)?|wood(?:en)?|mahogany|oak",
    "beige": r"beige|tan|cream|khaki",
    "red": r"red(?:dish)?|maroon|burgundy|crimson",
    "orange": r"orange",
    "yellow": r"yellow(?:ish)?|gold(?:en)?",
    "green": r"green(?:ish)?|olive|lime",
    "teal": r"teal|turquoise|aqua|cyan",
    "blue": r"blu(?:e|ish)|navy",
    "purple": r"purple|violet|lavender",
    "pink": r"pink(?:ish)?",
}

_NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth"]

_STOP_WORDS = """
also just only directly immediately exactly slightly almost very quite really more most too
then so now here still even well please up down out off back front side sides way bit kind sort type
to for as if when while be been being could will would should may might must do does did
you your me us we i am yourself see seen seems find located situated placed positioned set
sit sits sitting sat stands standing lie lies lying laying lays rest rests resting hang hangs
hanging hung mounted leaning leans tucked pushed pulled stacked kept goes go going get made used
color colour colored coloured shape shaped size sized correct desired target
looks look appears about each both together much many lot lots few several such
where what how whose because though else other others either anywhere somewhere
walk walks turn turned mostly put option choice answer
room area space scene position location direction spot place viewer straight
soon after once since until again always ever yet present visible possible
whole entire specific particular he she him got
highlighted selected indicated specifically question view viewpoint various multiple
sets runs continues extends built found installed thrown push
"""
_UNSUPPORTED_WORDS = """
same different similar like open closed empty far close away forward ahead main nice through via
meet meets drawn lit inward inwards outward outwards upright vertically horizontally outside
parallel perpendicular old heavy favorite favourite wet cold good spare full clean fancy antique
moment minute time day weather joke name problem mistake idea mind today tomorrow why
"""
"""Words that carry meaning but are neither scored nor part of a noun."""

VISUAL_MODIFIERS = """
leather plastic metal metallic glass fabric cloth wicker marble ceramic porcelain granite cardboard
striped spotted checkered plaid floral patterned transparent upholstered padded cushioned framed
potted stuffed electric acoustic digital swivel
""".split()
"""Materials, patterns and subtypes. They stay in the noun, which the detector receives."""

PART_NOUNS = """
leg arm armrest wheel caster backrest backside back base handle knob lid top border trim edge pane
section panel surface finish pattern design stripe fabric material upholstery prism circle cylinder
cube width height length row aisle angle side part half level tier
""".split()
"""Nouns for an object's parts and properties. Object lists and detectors do not include them."""

ENTRIES: list[tuple[str, str, str]] = [
    ("stop", "", r"[.;!?:]"),
    ("comma", "", r"[,()]"),
    ("and", "", r"and|but|or|as well as|plus|(?:together|along) with"),
    ("that", "", r"that|which|who"),
    ("is", "", r"is|are|was|were"),
    ("there", "", r"there (?:is|are)|you (?:will |can |should )?(?:see|find)"),
    (
        "select",
        "",
        r"(?:select|choose|pick(?: out| up)?|find|locate|take|grab|fetch|bring(?: me)?|show"
        r"(?: me)?|(?:get|give|hand|pass) me"
        r"|point (?:to|at)|go with|click(?: on)?|(?:look|search)(?:ing)? for|where "
        r"(?:is|are)"
        r"|(?:you|i|we) (?:want|need|mean))",
    ),
    ("approach", "", r"(?:go|walk|head|move)(?: over| up)? to"),
    ("than", "", r"than"),
    (
        "is target",
        "",
        r"is (?:the (?:item|object|one|thing) (?:that )?|what )(?:we|you|i) "
        r"(?:(?:are|am) looking for|want|need)|is (?:the|our|your) (?:target|object)",
    ),
    (
        "not",
        "",
        r"not|never|neither|nor|except(?: for)?|excluding|(?:other|rather) than|nowhere|no where"
        r"|(?:apart|aside) from|instead of|no longer|hardly|scarcely|unlike|as opposed to"
        r"|by no means|in no way|not (?:at all|by any means|in any way|in the least|the least bit)",
    ),
    ("non", "", r"non|least|less"),
    ("no", "", r"no|zero|none of"),
    ("without", "", r"without|lack(?:s|ing)|missing|minus|(?:free|devoid|empty) of"),
    ("all", "", r"(?:all|both)(?: of)?(?: the)?|every|each(?: of the)?"),
    ("it", "", r"it|them|they|itself"),
    ("this", "", r"this|these"),
    ("the", "", r"the|those|its|their|my|our|his|her"),
    ("a", "", r"an?|some|any|whichever"),
    ("another", "", r"another|(?:the|an) other|(?:a|the) (?:similar|matching|identical)"),
    ("one", "", r"ones?|objects?|items?|things?|something|anything|whatever|stuff"),
    (
        "group",
        "",
        r"(?:set|pair|group|row|stack|pile|bunch|couple|cluster|line|piece|portion|section|bank"
        r"|foot|head|end|edge|side|roll|surface)s? of",
    ),
    ("of", "", r"(?:out )?of"),
    ("from", "", r"from"),
    (
        "facing",
        "",
        rf"{_VIEWER_PREFIX}(?:{_POSTURE_VERB} (?:and )?)?{_LOOK_VERB}",
    ),
    (
        "facing",
        "",
        rf"{_VIEWER_PREFIX}{_POSTURE_VERB} (?:in front of|at the (?:foot|end) of)",
    ),
    (
        "standing",
        "",
        rf"{_VIEWER_PREFIX}{_POSTURE_VERB} (?:at|in|on|by|near|next to|behind)",
    ),
    ("standing", "", r"(?:with )?(?:your|my) back (?:is )?(?:to|towards?|against|facing)"),
    (
        "standing",
        "",
        rf"{_VIEWER_PREFIX}?(?:look(?:ing)?(?: in)?|seen|viewed) from|{_POSTURE_VERB} back to",
    ),
    (
        "centered",
        "",
        rf"{_VIEWER_PREFIX}{_POSTURE_VERB} in the (?:middle|cent(?:er|re))(?: of {_ROOM})?",
    ),
    ("entering", "", rf"(?:{_VIEWER_SUBJECT} |when |while |upon |on |after )?{_ENTER_VERB}"),
    ("entering", "", r"(?:looking in |looking |as seen )?from the (?:entrance|entry|doorway)"),
    *_build_side_entries("left"),
    *_build_side_entries("right"),
    *[("position", name, pattern) for name, pattern in POSITION_PATTERNS.items()],
    *[("relation", name, pattern) for name, pattern in RELATION_PATTERNS.items()],
    *[("appearance", name, pattern) for name, pattern in APPEARANCE_PATTERNS.items()],
    *[("number", str(n), f"{word}|{n}") for n, word in enumerate(_NUMBERS, start=2)],
    *[
        ("ordinal", str(n), f"{word}|{n}(?:st|nd|rd|th)")
        for n, word in enumerate(_ORDINALS, start=1)
    ],
    ("filler", "", r"(?:in|of|inside|within) (?:the|this|a) (?:room|scene)"),
    (
        "filler",
        "",
        r"can (?:be|see|find)|(?:you|we|i) (?:can|stand)|(?:living|dining|sitting) (?:room|area)",
    ),
    (
        "filler",
        "",
        "|".join([*_STOP_WORDS.split(), "at least", "more or less", "such as", "at all"]),
    ),
    (
        "filler",
        "unparsed",
        rf"(?:facing|faces) (?:away|forwards?|down|up|(?:in|out)(?:wards?)?|{_VIEWER})",
    ),
    ("filler", "unparsed", "|".join([*_UNSUPPORTED_WORDS.split(), _COMPASS, "[ck][ai]tty corner"])),
]

CLAUSE_INITIAL_ENTRIES: list[tuple[str, str, str]] = [
    ("facing", "", rf"(?:{_POSTURE_VERB} (?:and )?)?{_LOOK_VERB}"),
    ("facing", "", rf"(?:{_POSTURE_VERB}|from) (?:in front of|(?:at )?the (?:foot|end|front) of)"),
    ("centered", "", rf"(?:{_POSTURE_VERB} in|from) the (?:middle|cent(?:er|re)) of {_ROOM}"),
    ("standing", "", rf"{_POSTURE_VERB} (?:at|in|by|near|next to|behind|on)|from"),
]
"""Viewpoint entries that match only at the start of a clause: "facing the bed, ..."."""

GRAMMAR_WORDS = frozenset(re.findall(r"[a-z]{4,}", " ".join(entry[2] for entry in ENTRIES)))
"""The words of four or more letters in `ENTRIES`, as spelling correction candidates."""

ATTRIBUTE_NAMES = (*APPEARANCE_PATTERNS, "left", "right", *POSITION_PATTERNS)
RELATION_NAMES = (*dict.fromkeys(n for tag, n, _ in ENTRIES if tag == "relation"), "distance from")
