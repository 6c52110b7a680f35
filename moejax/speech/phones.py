"""Maps from TIMIT's 61 phones, ARPAbet with stress digits, or IPA to coarser classes."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd


def _invert(groups: dict[str, str]) -> dict[str, str]:
    return {phone: name for name, phones in groups.items() for phone in phones.split()}


def _parse_pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


#: Closures count as silence, affricates as stops, and semivowels as vowels.
BROAD = _invert(
    {
        "vowel": "iy ih eh ey ae aa aw ay ah ao oy ow uh uw ux er ax ix axr ax-h l el r w y",
        "nasal": "m n ng em en eng nx",
        "stop": "b d g p t k dx q jh ch",
        "fricative": "s sh z zh f th v dh hh hv",
        "silence": "h# pau epi bcl dcl gcl pcl tcl kcl sil sp spn silb sile",
    }
)
#: Lee and Hon's (1989) 39 classes. They delete the glottal stop; here it is silence, so that no frame is lost.
FOLDED = {phone: "sil" if name == "silence" else phone for phone, name in BROAD.items()}
FOLDED |= _parse_pairs("ao=aa ax=ah ax-h=ah axr=er hv=hh ix=ih el=l em=m en=n nx=n eng=ng zh=sh ux=uw q=sil")
MAPS = {"broad": BROAD, "39": FOLDED}

#: The ARPAbet phone of each IPA symbol of English, including the Montreal Forced Aligner's.
_IPA_TO_ARPABET = _parse_pairs(
    "i=iy ɪ=ih ɛ=eh e=ey eɪ=ey ej=ey æ=ae a=aa ɑ=aa ɒ=aa aʊ=aw aw=aw aɪ=ay aj=ay ʌ=ah ɐ=ah ɔ=ao ɔɪ=oy ɔj=oy o=ow oʊ=ow "
    "əʊ=ow əw=ow ʊ=uh u=uw ʉ=ux ɝ=er ɜ=er ə=ax ɨ=ix ɚ=axr ɫ=l ʎ=l ɹ=r j=y ŋ=ng ɲ=n ɱ=m ɡ=g c=k ɟ=g ʈ=t ɖ=d ɾ=dx ʔ=q "
    "dʒ=jh ʤ=jh tʃ=ch ʧ=ch ʃ=sh ʒ=zh θ=th ð=dh h=hh ç=hh ɦ=hv"
)
_IPA_VOWELS = "iyɨʉɯuɪʏʊeøɘɵɤoəɛœɜɞʌɔæɐaɶɑɒɚɝ"
#: The broad class of the other IPA letters.
_IPA_BROAD = {
    letter: name
    for name, letters in {
        "vowel": _IPA_VOWELS + "ʋɻɰɥʍɭʟʀ",
        "nasal": "ɳɴ",
        "stop": "ɢɓɗʄɠɽʦʣʨʥ",
        "fricative": "ɸβʂʐʝxɣχʁħʕɬɮɕʑ",
    }.items()
    for letter in letters
}
#: FAVE's noises such as `{NS}`, and other aligners' marks for a pause.
_NON_SPEECH = re.compile(r"\{[A-Za-z]{2,3}\}|<(sil|sp|eps|unk|noise|p:?|usb)>|ns|br|lg|cg|ls", re.IGNORECASE)


def _strip_diacritics(phone: str) -> str:
    """Remove IPA's marks for length, stress, tone and secondary articulation."""
    letters = unicodedata.normalize("NFD", phone).replace("c\u0327", "ç")
    return "".join(letter for letter in letters if unicodedata.category(letter) not in ("Mn", "Lm", "Sk"))


def is_vowel(phone: str) -> bool:
    """Return whether a label is a vowel in ARPAbet, IPA or SAMPA."""
    first_letter = _strip_diacritics(phone).lstrip("\"%'")[:1]
    return (
        bool(first_letter)
        and first_letter in _IPA_VOWELS.replace("y", "") + "AEIOUQ@{}3&"
        and not _NON_SPEECH.fullmatch(phone)
    )


def _is_case_sensitive(phones: Collection[str]) -> bool:
    """Return whether the labels are SAMPA or the like, in which `S` is not `s`, and not ARPAbet."""
    spoken = [phone for phone in phones if BROAD.get(phone.lower()) != "silence" and not _NON_SPEECH.fullmatch(phone)]
    if any(len(phone) > 1 and phone.isupper() and phone.lower().rstrip("012") in BROAD for phone in spoken):
        return False
    return not all(phone.upper() == phone and phone.lower() in BROAD for phone in spoken)


def _list_spellings(phone: str, is_case_sensitive: bool) -> list[str]:
    """Return the spellings under which a phone may be found in a map, the closest first."""
    spellings = [phone, phone.rstrip("012")]
    is_arpabet = spellings[1].lower() in BROAD and (len(spellings[1]) > 1 or not is_case_sensitive)
    if is_arpabet:
        spellings += [phone.lower(), spellings[1].lower(), spellings[1].upper()]
    return spellings + ["sil"] * bool(_NON_SPEECH.fullmatch(phone))


def convert_to_arpabet(phones: Collection[str]) -> dict[str, str | None]:
    """Return each label's lower-case ARPAbet phone, or `None` if it has none."""
    is_case_sensitive, converted = _is_case_sensitive(phones), {}
    for phone in phones:
        letters = _strip_diacritics(phone)
        spellings = [*_list_spellings(phone, is_case_sensitive), _IPA_TO_ARPABET.get(letters), letters]
        converted[phone] = next((spelling for spelling in spellings if spelling in BROAD), None)
    return converted


def _find_ipa_class(phone: str) -> str | None:
    """Return the broad class of an IPA label with no English counterpart, from its first letter."""
    letters = _strip_diacritics(phone)
    if not 0 < len(letters) <= 3 or not all(
        letter in _IPA_BROAD or letter in _IPA_TO_ARPABET or letter in BROAD for letter in letters
    ):
        return None
    if len(letters) > 1 and letters[0] not in _IPA_VOWELS + "pbtdkɡʈɖ":
        return None
    return _IPA_BROAD.get(letters[0]) or BROAD[_IPA_TO_ARPABET.get(letters[0], letters[0])]


def map_phones(phones: Any, mapping: str | Mapping[str, str] = "broad") -> np.ndarray:
    """Return each phone's class.

    Args:
        phones: The labels. ARPAbet may have stress digits and either letter case; other alphabets keep their case.
        mapping: `"broad"`, `"39"` or your own map. The first two also accept IPA and marks such as `{NS}`.

    Returns:
        The classes.
    """
    if isinstance(mapping, str) and mapping not in MAPS:
        raise ValueError(f"The built-in phone maps are {list(MAPS)}; got {mapping!r}.")
    table = MAPS[mapping] if isinstance(mapping, str) else mapping
    codes, distinct = pd.factorize(pd.Series(phones), use_na_sentinel=False)
    labels = list(map(str, distinct))
    if table in MAPS.values():
        arpabet = convert_to_arpabet(labels)
        classes = [
            table.get(arpabet[label] or "") or (_find_ipa_class(label) if table == BROAD else None) for label in labels
        ]
    else:
        is_case_sensitive = _is_case_sensitive(labels)
        classes = [
            next((table[s] for s in _list_spellings(label, is_case_sensitive) if s in table), None) for label in labels
        ]
    if unknown := sorted(label for label, name in zip(labels, classes, strict=True) if name is None):
        raise ValueError(f"The phone map has no class for {unknown[:40]}.")
    return np.array(classes, object)[codes]


def match_phones(phones: Collection[str], known_phones: Collection[str]) -> dict[str, str]:
    """Map labels that are not in `known_phones` to the same phone, or its class of 39, as spelled there."""
    known = {arpabet: phone for phone, arpabet in reversed(convert_to_arpabet(known_phones).items()) if arpabet}
    # A pause is not one of TIMIT's closures, which share its class.
    by_class = {FOLDED[arpabet]: phone for arpabet, phone in known.items() if FOLDED[arpabet] != "sil"}
    if pauses := [known[pause] for pause in ("sil", "h#", "pau", "sp") if pause in known]:
        by_class["sil"] = pauses[0]
    matches = {}
    for phone, arpabet in convert_to_arpabet(phones).items():
        if phone not in known_phones and arpabet and (match := known.get(arpabet) or by_class.get(FOLDED[arpabet])):
            matches[phone] = match
    return matches
