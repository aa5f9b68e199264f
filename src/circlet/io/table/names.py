"""Infer what a column holds from its name."""

import re
from dataclasses import dataclass


def _compile_words(words: str) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(words.split())})s?")


_TIME_WORDS = _compile_words(
    "time timestamp datetime ts elapsed epoch unix unixtime utc gmt uptime tick clock jd mjd created updated "
    "index idx sample frame row step seq sequence zeit zeitstempel temps tiempo tempo tijd horodatage"
)
_TIME_UNITS = _compile_words("t s sec second ms msec milli millisecond us micro ns min h")
_CALENDAR_WORDS = _compile_words(
    "date year yr month day doy dow weekday week quarter season hour hh minute second (yy)?yymm(dd)?(hh)?(mm)?(ss)? "
    "yyyy dd hhmm(ss)? datum jahr monat tag stunde fecha ano año mes dia día hora annee année mois jour heure"
)
_SERIES_WORDS = _compile_words(
    "sensor device channel ch station stn site node probe logger meter machine host subject patient participant "
    "animal trial run session experiment series variable parameter metric measurement quantity tag topic name "
    "location city country region symbol ticker well lead axis unit"
)
_IDENTIFIER_WORDS = _compile_words(
    "id uid uuid guid identifier key serial sn no nr number zip zipcode postal postcode plz cep fips code sku ean "
    "isbn phone account customer user order batch lot port address version "
    "(device|sensor|station|site|node|user|customer|order|subject|patient|object|record|item|product|session|trip)"
    "(id|no|nr|num|code)"
)
_CATEGORY_WORDS = _compile_words(
    "label class status flag event marker trigger state stage mode type category group quality qc qa anomaly alarm "
    "annotation condition sex gender"
)
_MEASUREMENT_WORDS = _compile_words(
    "[abcpquvwxyz] [agm][xyz] val value reading raw adc signal amplitude amp intensity count level temp temperature "
    "hum humidity rh pressure press volt voltage current power energy flow rate speed velocity rpm acc accel "
    "acceleration gyro mag force load torque strain weight mass distance height depth altitude position angle "
    "latency duration lux light ppm co pm rssi ecg ekg eeg emg ppg bpm pulse price sale demand concentration"
)
_UNIT_PATTERN = re.compile(r"[(\[]([^)\]]*)[)\]]|\s/\s*(\S+)$")
_WORD_PATTERN = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")


@dataclass(frozen=True)
class NameEvidence:
    """What the words of a column's name suggest. Several fields may be true."""

    is_time: bool
    is_calendar: bool
    is_identifier: bool
    is_category: bool
    is_series_key: bool
    is_measurement: bool


def parse_name(name: str) -> NameEvidence:
    """Classify the words of `name`, in snake case, camel case or prose. A unit, as in "Flow (m3/s)", is not a word."""
    stem = _UNIT_PATTERN.sub(" ", name).strip()
    words = [word.lower() for word in _WORD_PATTERN.findall(stem)] or [""]
    is_rate = "/" in stem or "per" in words
    is_numbered = stem[-1:].isdigit()  # sensor1 and ch2 are columns of a wide table, not keys

    def has_word(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.fullmatch, words))

    is_identifier = bool(_IDENTIFIER_WORDS.fullmatch(words[-1])) or words[0] == "id" or stem.endswith("#")
    is_key = bool(_SERIES_WORDS.fullmatch(words[-1]))
    is_measurement = has_word(_MEASUREMENT_WORDS) or stem != name.strip() or is_rate or (is_key and is_numbered)
    is_time = has_word(_TIME_WORDS) or has_word(_CALENDAR_WORDS) or bool(_TIME_UNITS.fullmatch(words[0]))
    return NameEvidence(
        is_time=(is_time or words[-1] == "at") and not is_rate,
        is_calendar=has_word(_CALENDAR_WORDS) and not is_measurement,
        is_identifier=is_identifier and stem == name.strip(),
        is_category=bool(_CATEGORY_WORDS.fullmatch(words[-1])),
        is_series_key=(is_key and not is_numbered) or (is_identifier and (has_word(_SERIES_WORDS) or len(words) == 1)),
        is_measurement=is_measurement,
    )
