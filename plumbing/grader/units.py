"""Units: the suffixes that the canonical form omits, and the known units in an answer."""

import re

# A unit is a word in \text, a common abbreviation, or a plain word that is unlikely to be a product of variables.
UNIT_SUFFIX = re.compile(
    r"((\\text ?\{( ?([a-zA-Z]{2,}\b|[mgshLCFNKJWVA]\b|[./*]))+ ?\}"
    r"|(?<=[\d }/])([cmk]m|[km]g|ml|ft|yd|lbs?|oz|mph|hrs?|per|sq|pct)\b|(?<= )Ω"
    r"|(?<= )(?=[a-z]{4})[a-z]+[aeiou][a-z]*\b)(\^[23]|\^\{[23]\})?[ /]*"
    r"|[°%] ?|(?<=\d)(Ω|st|nd|rd|th|\^\{\\text\{(st|nd|rd|th)\}\}))$"
)
# Words that change the value, and therefore are never omitted.
NON_UNIT_WORD = re.compile(
    r"\b(\w+illion|thousand|hundred|dozen|half|halves|quarter|third|fourth|fifth|sixth|seventh|eighth|ninth|ten|one|two"
    r"|three|four|five|six|seven|eight|nine|bn|or|and|not?|more|less|fewer|least|most|than|over|under|above|below|plus"
    r"|minus|negative|squared|cubed|doubled|root|sqrt|factorial|pi|alpha|beta|theta|sin|cos|tan|log|ln|base|binary|mod"
    r"|[ap]\.?m|b\.?c|bce|north\w*|south\w*|east|west|left|right|up|down|\w*clockwise|loss|decrease"
    r"|lower|higher|twelfth|\w+teenth|\w+ieth|\w+uary|march|april|may|june|july|august|\w+[mo]ber"
    r"|jan|feb|mar|apr|ju[nl]|aug|sept?|oct|nov|dec|lakh|crore)(th)?s?\b",
    re.IGNORECASE,
)
# Each unit's spellings, in the singular. A single letter is a unit only in \text; elsewhere it is a variable.
UNIT_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches, ft foot
    feet, yd yard, mi mile, acre, ha hectare, mg milligram, g gram, kg kilogram, oz ounce, lb pound, ton tonne, ml
    milliliter millilitre, L liter litre, gal gallon, quart, pint, cup, ms millisecond, s sec second, min minute, h hr
    hour, day, week, month, yr year, decade, century centuries, ° deg degree, rad radian, C celsius, F fahrenheit, K
    kelvin, % percent pct, dollar usd, cent, euro, sterling, yen, N newton, J joule, kj kilojoule, W watt, kw
    kilowatt, V volt, A amp ampere, Ω ohm, hz hertz, pa pascal, kpa kilopascal, mol mole
"""
UNIT_SYMBOLS = {name: names.split()[0] for names in UNIT_SPELLINGS.split(",") for name in names.split()}
SI_UNIT = re.compile(r"[pnumckMGT]?(m|g|s|A|V|W|J|N|B|Hz|Pa|Wh|eV|cal)")
EXPONENT_WORDS = {"square": "2", "sq": "2", "cubic": "3", "cu": "3"}
UNIT_TOKEN = re.compile(r"(?:\b(square|sq|cubic|cu)\.? )?((?<![\\a-zA-Z])[a-zA-Z]+|[°%Ω/])\}?(?:\^\{?([23]))?")
CURRENCY_NAMES = {"€": "euros", "£": "sterling", "¥": "yen"}
CURRENCY_AMOUNT = re.compile(r"([€£¥]|\\\$|^\$(?!.*\$)) ?([\d.,]*\d)")  # a second unescaped $ would close a formula


def parse_units(text: str) -> set[str]:
    """Return the known units in normalized `text`, each with its exponent: {"m", "/s2"} for m/s^2."""
    text = text.replace("mph", "mi/hr").replace("kph", "km/hr")
    text_mode_words = re.findall(r"\w+", " ".join(re.findall(r"\\text ?\{([^{}]*)", text)))
    units, denominator_prefix = set[str](), ""
    for exponent_word, word, exponent in UNIT_TOKEN.findall(text):
        if word in ("/", "per") and units:
            denominator_prefix = "/"
        if len(word) > 1:
            symbol = UNIT_SYMBOLS.get(word.lower()) or UNIT_SYMBOLS.get(word.lower().removesuffix("s"))
            symbol = symbol or (word if word in text_mode_words and SI_UNIT.fullmatch(word) else None)
        else:
            symbol = UNIT_SYMBOLS.get(word) if word in text_mode_words or word in "°%Ω" else None
        if symbol:
            units.add(denominator_prefix + symbol + EXPONENT_WORDS.get(exponent_word, exponent))
    return units


def spell_out_currencies(answer: str) -> str:
    """Rewrite €5 as 5 euros, since normalization deletes currency signs."""
    return CURRENCY_AMOUNT.sub(lambda match: f"{match[2]} {CURRENCY_NAMES.get(match[1], 'dollars')}", answer)
