"""Reads text aloud in this folder's voice: python speak.py "Good morning." out.wav

From Python, Voice.load(folder).speak(text) gives samples at 16 kHz.
Needs: pip install torch numpy safetensors soundfile inflect
"""

import sys


class UserError(Exception):
    """A mistake that the user can mend. The message says how."""


def notice(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


import io
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor


AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".opus")
MEL_RATE = 16_000  # of all that the later sections analyse


def resample(wave: Tensor, rate: int, new_rate: int) -> Tensor:
    """The same sound at another sample rate."""
    if rate == new_rate:
        return wave
    from scipy.signal import resample_poly

    return torch.from_numpy(resample_poly(wave.numpy(), new_rate, rate)).float()


class _SoundFile(soundfile.SoundFile):
    """Also reads a file that was written as a stream, whose header gives no length."""

    @property
    def is_streamed(self) -> bool:
        return self.frames > 2**62

    def seekable(self) -> bool:
        return super().seekable() and not self.is_streamed

    def pieces(self) -> Iterator[Tensor]:
        while len(piece := self.read(1 << 16, "float32", always_2d=True)):
            yield torch.from_numpy(piece)


def _polarity(pieces: Iterable[Tensor]) -> Tensor:
    """For each channel, -1 if it is the loudest one upside down, and otherwise 1."""
    products = sum((piece.T @ piece for piece in pieces), torch.zeros(1, 1))
    sizes = products.diag().sqrt()
    return torch.where(products[sizes.argmax()] < -0.5 * sizes * sizes.max(), -1.0, 1.0)


def _samples(path: Path, file: _SoundFile, max_seconds: float) -> Tensor:
    """(samples, channels)"""
    if file.is_streamed:
        pieces = [torch.zeros(0, file.channels)]
        for piece in file.pieces():
            pieces.append(piece)
            if sum(map(len, pieces)) > max_seconds * file.samplerate:
                raise UserError(f"{path} lasts over {max_seconds:g} s. Cut it up.")
        return torch.cat(pieces)
    if (seconds := file.frames / file.samplerate) > max_seconds:
        raise UserError(f"{path} lasts {seconds:.1f} s, over {max_seconds:g} s. Cut it up.")
    if not file.frames and path.stat().st_size > 4096:
        raise UserError(f"{path} has a header that says it is empty. Save it again.")
    return torch.from_numpy(file.read(file.frames, "float32", always_2d=True))


def read_audio(path: Path, rate: int, max_seconds: float = 600.0) -> Tensor:
    """A file as mono samples at `rate`."""
    try:
        with path.open("rb") as handle, _SoundFile(handle) as file:
            samples = _samples(path, file, max_seconds)
    except (soundfile.SoundFileError, OSError):
        raise UserError(f"{path} is unreadable. Save it as WAV, FLAC, OGG or MP3.") from None
    wave = (samples * _polarity([samples])).mean(1)
    if not wave.isfinite().all():
        raise UserError(f"{path} is unreadable: some samples are not numbers. Save it again.")
    return resample(wave, file.samplerate, rate)


@contextmanager
def open_long(path: Path) -> Iterator[soundfile.SoundFile]:
    """A recording of any length, in which one can seek and whose channels can be averaged."""
    with path.open("rb") as handle, _SoundFile(handle) as file:
        signs = _polarity(file.pieces() if file.channels > 1 else ())
    with path.open("rb") as handle, _SoundFile(handle) as file:
        if file.seekable() and signs.min() > 0:
            yield file
            return
        with (
            TemporaryFile() as copy,
            soundfile.SoundFile(copy, "w+", file.samplerate, 1, "FLOAT", format="W64") as mono,
        ):
            for piece in file.pieces():
                mono.write((piece * signs).mean(1))
            mono.seek(0)
            yield mono


def write_audio(path: Path, wave: Tensor, rate: int = MEL_RATE) -> None:
    """Write mono samples, in the format that the suffix of `path` names."""
    if path.suffix.lower() not in AUDIO_SUFFIXES[:4]:
        raise UserError(f"Cannot write sound to {path}. End its name in .wav, .flac, .ogg or .mp3.")
    data = io.BytesIO()
    soundfile.write(data, wave.clamp(-1, 1).numpy(), rate, format=path.suffix[1:])
    path.write_bytes(data.getvalue())

def read_speech(path: str | Path, rate: int = MEL_RATE, max_seconds: float = math.inf) -> Tensor:
    """A clip without its quiet ends, at a standard level. A silent one is an error."""
    wave = read_audio(Path(path), rate, max_seconds)
    if not (wave.abs() >= 1e-3).any():
        raise UserError(f"{path} is silent. Record it again.")
    window = rate // 100  # of 10 ms. Five stay at each end
    loudness = F.pad(wave, (0, -len(wave) % window)).view(-1, window).square().mean(1).sqrt()
    loud = (loudness > 0.01 * loudness.max()).nonzero()
    start = max(int(loud[0]) - 5, 0) * window
    return wave[start : (loud[-1] + 6) * window] * (0.7 / wave.abs().max())

MEL_HOP = 160
MEL_BANDS = 80
_FFT = 1024
_WINDOW = 640
_FLOOR = 5e-3
_HERTZ = torch.fft.rfftfreq(_FFT, 1 / MEL_RATE)


@cache
def _filters() -> Tensor:
    """One triangle for each band, (bands, frequencies), each adding up to 1."""
    low, high = (math.log1p(hertz / 700) for hertz in (40, MEL_RATE / 2))
    edges = 700 * torch.linspace(low, high, MEL_BANDS + 2).expm1()[:, None]
    rising = (_HERTZ - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - _HERTZ) / (edges[2:] - edges[1:-1])
    return F.normalize(torch.minimum(rising, falling).clamp_min(0), p=1)


def _stft(wave: Tensor, span: int = _WINDOW) -> Tensor:
    """(frequencies, frames), from windows of `span` samples."""
    window = torch.hann_window(span)
    return wave.stft(_FFT, MEL_HOP, span, window, pad_mode="constant", return_complex=True)


def log_mel(wave: Tensor) -> Tensor:
    """Samples at 16 kHz to (frames, 80 bands), with 100 frames a second."""
    whole = F.pad(wave, (0, -len(wave) % MEL_HOP))
    return (_filters() @ _stft(whole)[:, :-1].abs() + _FLOOR).log().T

def _istft(spectrum: Tensor, span: int = _WINDOW) -> Tensor:
    return spectrum.istft(_FFT, MEL_HOP, span, torch.hann_window(span))


def mel_to_wave(mel: Tensor, rounds: int = 32) -> Tensor:
    """Samples at 16 kHz whose `log_mel` is close to `mel`."""
    loudness = F.pad((torch.linalg.pinv(_filters()) @ (mel.T.exp() - _FLOOR)).clamp_min(0), (0, 1))
    angles = torch.rand(loudness.shape, generator=torch.Generator().manual_seed(0))
    guess = before = torch.polar(loudness, 2 * math.pi * angles)
    for _ in range(rounds):
        measured = _stft(_istft(guess))
        guess = loudness * (measured + 0.99 * (measured - before)).sgn()
        before = measured
    return _istft(guess)

PITCH = MEL_BANDS  # the column after the envelope's
VOICED = PITCH + 1
FRAME = VOICED + 1  # the number of columns
_SPAN = 400
_QUIET = 3e-4


def _track_pitch(wave: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's pitch in Hz, from 60 to 500, and its periodicity, from 0 to about 1."""
    lags = torch.arange(MEL_RATE // 500, MEL_RATE // 60)
    power = _stft(wave, 720).T.abs().square() * (_HERTZ.gt(50) & _HERTZ.lt(2000))
    own = torch.fft.irfft(power)
    fading = torch.fft.irfft(torch.fft.rfft(torch.hann_window(720), _FFT).abs().square())
    likeness = own[:, lags] / (own[:, :1] + 1e-3 * own[:, 0].max()) / (fading[lags] / fading[0])
    best = (likeness - 0.06 * lags.log2()).argmax(1)
    hertz = F.pad((MEL_RATE / lags[best])[None], (2, 2), "replicate")[0].unfold(0, 5, 1)
    return hertz.median(1).values, likeness.gather(1, best[:, None])[:, 0]

def analyse(wave: Tensor) -> Tensor:
    """Samples at 16 kHz to (frames, 82), with 100 frames a second."""
    hertz, periodicity = _track_pitch(wave)
    voiced = periodicity > 0.55
    pitch = torch.full_like(hertz, math.log(150))
    if voiced.any():
        voiced &= (hertz / hertz[voiced].median()).log2().abs() < 0.9  # not an octave off
        known = voiced.nonzero()[:, 0]
        pitch = torch.from_numpy(np.interp(range(len(hertz)), known, hertz[known].log())).float()

    power = _stft(wave, _SPAN).T.abs().square().double() / torch.hann_window(_SPAN).square().sum()
    sums = F.pad(power.cumsum(1), (1, 0))
    bins = torch.arange(len(_HERTZ))
    half = (pitch.exp() / 2 * _FFT / MEL_RATE).round().long()[:, None]
    low = (bins - half).clamp_min(0)
    high = (bins + half).clamp_max(len(bins))
    smooth = ((sums.gather(1, high) - sums.gather(1, low)) / (high - low)).float().sqrt()
    return torch.column_stack([(smooth @ _filters().T + _QUIET).log(), pitch, voiced])

def _buzz(hertz: Tensor) -> Tensor:
    """All harmonics at one strength, with the power of unit noise. `hertz` is for each sample."""
    phase = (2 * math.pi * (hertz.double().cumsum(0) / MEL_RATE).frac()).float()
    buzz = torch.zeros_like(hertz)
    top = MEL_RATE / 2
    for number in range(1, int(top / hertz.min()) + 1):
        buzz += (number * phase).cos() * (number * hertz < top)
    return buzz * (2 * hertz / top).sqrt()


def synthesise(frames: Tensor, seed: int = 0) -> Tensor:
    """Frames (frames, 82) to samples at 16 kHz."""
    length = (len(frames) - 1) * MEL_HOP
    pitch = F.interpolate(frames[None, None, :, PITCH], length, mode="linear")[0, 0]
    hiss = torch.randn(length, generator=torch.Generator().manual_seed(seed % 2**64))
    share = frames[:, VOICED, None] * ((5000 - _HERTZ) / 800).sigmoid()
    buzz = _buzz(pitch.exp().clamp(40, 1000))
    source = share.sqrt() * _stft(buzz, _SPAN).T + (1 - share).sqrt() * _stft(hiss, _SPAN).T

    triangles = _filters() / _filters().amax(1, keepdim=True)
    envelope = (frames[:, :PITCH].exp() - _QUIET).clamp_min(0) @ triangles
    cepstrum = torch.fft.irfft((envelope + _QUIET).log())[:, : _FFT // 2]
    phase = 2 * torch.fft.rfft(cepstrum, _FFT).imag
    return _istft((source * torch.polar(envelope, phase)).T, _SPAN)


import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import filterfalse, pairwise
from typing import Any

@cache
def _inflect() -> Any:  # its own annotations refuse an int
    import inflect

    return inflect.engine()


def _cardinal(digits: str) -> str:
    return _inflect().number_to_words(int(digits.replace(",", "")), andword="").replace(",", "")


def _ordinal(digits: str) -> str:
    return _inflect().ordinal(_cardinal(digits))


def _digits(text: str) -> str:
    return " ".join(map(_cardinal, re.findall(r"\d", text)))


def _last_two(digits: str, if_zero: str) -> str:
    """The end of a year or of a time."""
    return "oh " * (digits[0] == "0") + _cardinal(digits) if digits.strip("0") else if_zero


def _year(digits: str) -> str:
    if digits.startswith("200"):
        return _cardinal(digits)
    return f"{_cardinal(digits[:2])} {_last_two(digits[2:], 'hundred')}"


def _number(text: str) -> str:
    """A long number, or one that starts with 0, is a code."""
    whole, *decimals = text.replace(",", "").split(".")
    say = _cardinal if re.fullmatch("[^0].{,14}", whole) else _digits
    return " point ".join([say(whole), *map(_digits, decimals)])


def _roman(numeral: str) -> str:
    """In digits."""
    values = [(1, 5, 10, 50, 100, 500, 1000)["IVXLCDM".index(letter)] for letter in numeral]
    return str(sum(-value if value < after else value for value, after in pairwise([*values, 0])))


def _numbered(name: str, numeral: str) -> str:
    return f"{name} {_roman(numeral)}"

def word_table(text: str) -> dict[str, str]:
    """From entries such as "km kilometers", with commas between them."""
    return dict(entry.strip().split(" ", 1) for entry in text.split(","))


def _any_of(words: str | Iterable[str]) -> str:
    listed = words.split() if isinstance(words, str) else words
    return f"(?:{'|'.join(map(re.escape, sorted(listed, key=len, reverse=True)))})"


_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_MONEY = word_table("""$ dollars, € euros, £ pounds, ¥ yen, ₹ rupees, Rs rupees, Rs. rupees, ₩ won,
₽ rubles, ₺ lira, ₪ shekels, ₱ pesos, ₫ dong, ₴ hryvnias, ₦ naira, ฿ baht, ₿ bitcoin, R$ reais,
US$ U.S. dollars, A$ Australian dollars, AU$ Australian dollars, C$ Canadian dollars,
CA$ Canadian dollars, NZ$ New Zealand dollars, HK$ Hong Kong dollars, S$ Singapore dollars,
USD U.S. dollars, AUD Australian dollars, CAD Canadian dollars, EUR euros, GBP pounds, JPY yen,
INR rupees, CHF Swiss francs, CNY yuan, RMB yuan, CN¥ yuan""")
_CENTS = word_table("dollars cents, euros cents, pounds pence, rupees paise")
_SCALES = word_table("""k thousand, m million, mm million, mn million, mil million, b billion,
bn billion, t trillion, tn trillion""")
_UNITS = word_table("""km kilometers, m meters, cm centimeters, mm millimeters, μm micrometers,
nm nanometers, mi miles, yd yards, yds yards, ft feet, in inches, ha hectares, kg kilograms,
g grams, mg milligrams, μg micrograms, mcg micrograms, lb pounds, lbs pounds, oz ounces, l liters,
L liters, ml milliliters, mL milliliters, dL deciliters, gal gallons, qt quarts, tsp teaspoons,
tbsp tablespoons, ns nanoseconds, μs microseconds, ms milliseconds, s seconds, sec seconds,
secs seconds, min minutes, mins minutes, h hours, hr hours, hrs hours, wk weeks, wks weeks,
mo months, yr years, yrs years, KB kilobytes, kB kilobytes, MB megabytes, GB gigabytes,
TB terabytes, kbps kilobits per second, Mbps megabits per second, Gbps gigabits per second,
mph miles per hour, kph kilometers per hour, mpg miles per gallon, rpm revolutions per minute,
bpm beats per minute, fps frames per second, ppm parts per million, psi pounds per square inch,
W watts, mW milliwatts, kW kilowatts, MW megawatts, GW gigawatts, Wh watt hours,
kWh kilowatt hours, MWh megawatt hours, hp horsepower, V volts, mV millivolts, kV kilovolts,
A amps, mA milliamps, mAh milliamp hours, Ω ohms, kΩ kilo ohms, Hz hertz, kHz kilohertz,
MHz megahertz, GHz gigahertz, dB decibels, J joules, kJ kilojoules, cal calories,
kcal kilocalories, N newtons, Nm newton meters, Pa pascals, kPa kilopascals, px pixels,
¢ cents, °C degrees celsius, °F degrees fahrenheit, ° degrees""")
_TITLES = word_table("""Mr mister, Mrs missus, Ms ms, Dr doctor, Drs doctors, Prof professor,
Mt mount, Capt captain, Sgt sergeant, Lt lieutenant, Cpl corporal, Cmdr commander,
Supt superintendent, Insp inspector, Msgr monsignor, Mme madame, Mlle mademoiselle, vs versus,
e.g for example, i.e that is, cf compare""")
_BEFORE_A_NAME = word_table("""Gen general, Col colonel, Maj major, Adm admiral, Brig brigadier,
Pvt private, Gov governor, Sen senator, Rep representative, Pres president, Amb ambassador,
Atty attorney, Rev reverend, Hon honorable, Fr father, Det detective, Ft fort""")
_BEFORE_A_NUMBER = word_table("""no number, nos numbers, fig figure, figs figures, vol volume,
ch chapter, chap chapter, sec section, art article, para paragraph, eq equation, p page, pp pages,
apt apartment, ste suite, rm room, rte route, ext extension, tel telephone, est established,
ca circa, c circa, op opus""")
_SHORT = word_table("""etc et cetera, approx approximately, misc miscellaneous, Jr junior,
Sr senior, Esq esquire, St street, Ave avenue, Rd road, Blvd boulevard, Ln lane, Ct court, Pl place,
Sq square, Hwy highway, Pkwy parkway, Bldg building, Inc incorporated, Ltd limited,
Corp corporation, Bros brothers, Assn association, Univ university, Dept department,
dept department, Govt government, govt government, Asst assistant, Ph.D P.H.D""")
_SIGNS = word_table("""% percent, & and, + plus, = equals, @ at, × times, ± plus or minus,
§ section, °C degrees celsius, °F degrees fahrenheit, ° degrees""")
_COMPASS = word_table("N north, S south, E east, W west")
_RULERS = _any_of("""Albert Alexander Alfonso Amenhotep Anne Baldwin Benedict Boniface Carlos
Catherine Charles Christian Clement Cleopatra Constantine Darius David Edward Elizabeth Felipe
Ferdinand Francis Frederick George Gregory Gustav Harald Harold Henri Henry Innocent Isabella Ivan
James John Joseph Leo Leopold Louis Ludwig Malcolm Margrethe Mary Mehmed Napoleon Nicholas Otto Paul
Pedro Peter Philip Pius Rama Ramesses Ramses Richard Robert Thomas Thutmose Urban Wilhelm
William""")
_RANKS = _any_of("King Queen Pope Emperor Empress Tsar Czar Kaiser Sultan Pharaoh Prince Duke")
_NUMBERED = _any_of("""act appendix article book bowl chapter class episode grade level part phase
scene schedule section stage table tier title type volume""")
_NO_STREETS = _any_of("Mount Port Dear Hello Hi Thanks Yes Ask Call Meet See Tell Visit")
_GOODS = _any_of("bill note coin fee fine ticket voucher bulb battery fuse bag bottle")
_PERIODS = _any_of("second minute hour day night week month year person")
_DETERMINERS = _any_of("a an the this these those my your his its our their each every")
_ADJECTIVES = _any_of("new old crisp big huge small single flat annual monthly proposed planned")
_FUNCTION_WORDS = _any_of("""a an the this that these those my your his her its our their each every
i you he she it we they there who which what when where while if because so then now and or but as
than of to in on at for from by with into over under per off up down out about after before since
until is are was were be been has have had can could will would should may might must do does did
not no just only also still back away apart ago more less extra long wide high tall deep thick
later earlier today yesterday tomorrow last next left spent paid lost went goes came please""")

def letter_names(letters: str) -> str:
    """The letters one by one. Only "a" would be taken for a word."""
    return " ".join(
        "ay" if letter == "a" else letter for letter in letters.lower() if letter != "."
    )


def _singular(words: str) -> str:
    odd = word_table("feet foot, inches inch, pence penny, paise paisa, reais real")
    return " ".join(odd.get(word, re.sub("(?<!u)s$", "", word)) for word in words.split())


def _counted(number: str, units: str) -> str:
    return f"{_number(number)} {_singular(units) if number == '1' else units}"


def _in_full(name: str) -> str:
    """The month or the day of the week that `name` is short for."""
    return next(full for full in f"{_MONTHS} {_DAYS}".split() if full.startswith(name[:3]))


def _days(numbers: str, between: str) -> str:
    return between.join(map(_ordinal, re.findall(r"\d+", numbers)))


def _date(month: str, day: str, year: str) -> str:
    if int(month) > 12:
        month, day = day, month
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return f"{day} {month} {year}"
    return f"{_MONTHS.split()[int(month) - 1]} {_ordinal(day)} {year}"


def _time(hour: str, minute: str) -> str:
    sharp = "o'clock" if int(hour) <= 12 else "hundred"
    return f"{_cardinal(hour)} {_last_two(minute, sharp)}"


def _scaled(number: str, scale: str) -> str:
    scale = scale.strip(" -").lower()
    return f"{_number(number)} {_SCALES.get(scale, scale)}"


def _money(sign: str, amount: str, scale: str) -> str:
    units = _MONEY[sign]
    small = _CENTS.get(units.split()[-1], "")
    whole, _, cents = amount.partition(".")
    if scale or (cents and not (small and len(cents) == 2)):
        return f"{_scaled(amount, scale)} {units}"
    large = _counted(whole or "0", units)
    if not cents.strip("0"):
        return large
    change = _counted(cents.lstrip("0"), small)
    return f"{large} and {change}" if whole.strip("0") else change


def _money_range(sign: str, low: str, scale: str) -> str:
    """The currency is said once, at the end, unless the first amount needs its own."""
    first = _money(sign, low, scale) if scale or re.search(r"\.\d\d$", low) else low
    return f"{first} to {sign}"


def _units(written: str) -> str:
    """In the plural. "sq ft" and "ft^2" are both square feet."""
    name = re.sub(r"sq|cu|fl|\^.|[-. ]", "", written)
    kinds = {"square": r"sq|\^2", "cubic": r"cu|\^3", "fluid": "fl"}
    return " ".join([*(k for k, sign in kinds.items() if re.search(sign, written)), _UNITS[name]])


def _fraction(top: str, bottom: str) -> str:
    if int(top) >= int(bottom) or not re.fullmatch(r"0?\d|16|32|64|10+", bottom):
        return f"{top} {bottom}"
    part = {"2": "half", "4": "quarter"}.get(bottom) or _ordinal(bottom).removeprefix("one ")
    return f"{_cardinal(top)} {part if top == '1' else _inflect().plural_noun(part)}"


def _as_adjective(before: str, amount: str) -> str:
    """An amount before a noun is singular, as in a five dollar bill."""
    return before + _singular(spell_out(amount)).replace(" and ", " ")

_NUMBER = (
    r"(?<!\d)(?:\d{1,3}(?:,\d\d){,6}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)*|(?<![\w.])\.\d+)"
)
_DOT = r"(?:\.(?!\s+[A-Z]|\s*$))?"  # that of an abbreviation, unless it also ends a sentence
_TH = "(?i:st|nd|rd|th)"
_MONTH = rf"(?:{_any_of(_MONTHS)}|(?:Jan|Feb|Mar|Apr|Ju[nl]|Aug|Sept?|Oct|Nov|Dec)\b{_DOT})(?!\w)"
_DAY = rf"(?:{_any_of(_DAYS)}|(?:Mon|Tues?|Weds?|Thu|Thurs?|Fri|Sat|Sun)\b{_DOT})(?!\w)"
_DAY_NUMBERS = rf"(\d\d?{_TH}?(?:[-–]\d\d?{_TH}?)?)"
_HALF = r" ?[apAP]\.?[mM]\b\.?"
_CLOCK = rf"(?:\d\d?(?:[:.]\d\d)?{_HALF}|\d\d?:\d\d|noon|midnight)"
_SIGN = rf"(?:(?<![A-Za-z]){_any_of(_MONEY)}|[$£€])"
_SCALE = r"(?:[ -]?(?i:thousand|[mb]illion|trillion|lakh|crore|k|m|[mbt]n|mil)|MM|[bBtT])\b(?!&)"
_ANY_UNIT = rf"(?:(?:sq|cu|fl)\.? ?)?{_any_of(_UNITS)}(?:\^[23])?(?![\w'&])"
_NO_UNIT = (
    r"s\b|[AJLN]\b(?<!\.\d.)"  # the 1990s, and seat 12A
    r"|[ -]in\b(?!\^|\.,? [a-z])|in\d"  # one in five
    r"|[ -]?[AJLNVW]\.? (?:[A-Z][a-z]|\d)| A (?!(?:of|at|and|or|to|fuse|charger|current)\b)"
    r"|[ -]?[A-Za-z][-.][A-Za-z]| ms [A-Z][a-z]"
)
_UNIT = rf"(?!{_NO_UNIT})[ -]?{_ANY_UNIT}(?:\.(?= [a-z]|,))?"
_AMOUNT = rf"(?>{_SIGN}{_NUMBER}(?:{_SCALE})?|{_NUMBER}{_UNIT})"
_NOUN = rf"(?!(?i:{_FUNCTION_WORDS})\b|\w+(?:[^e]ed|ly|[^su]s)\b)[A-Za-z]"
_NAME = rf"(?!(?i:{_FUNCTION_WORDS})\b)[A-Z][\w']+"
_STREET = rf"(?:(?!{_DAY}|{_MONTH}|{_NO_STREETS}\b)(?=.[a-z]){_NAME}|\d+{_TH})"
_ADDRESS = rf"{_STREET} (?:St|Street|Ave|Avenue|Rd|Road|Dr|Drive|Blvd)\b"
_PARTICLES = "van|von|de|di|du|da|al|el|le|la|and Mrs"  # small letters that may follow a title
_ROMAN = r"(?=[IVXLCDM])M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})\b(?<=[A-Z])"
_SMALL_ROMAN = rf"(?=[IVX]+\b(?!-[a-z]|'[^s]|&|\.\w)){_ROMAN}"
_NO_INITIAL = rf"(?![IVX]\. {_NAME})"

_RULES: dict[str, str | Callable[..., str]] = {
    # Roman numerals
    rf"\b((?i:{_NUMBERED}s?)) (?=[IVXL]{{2}})(?!XL\b)({_ROMAN})": _numbered,
    rf"\b(?=[A-Z][a-z]|\w+ (?!I \w))((?i:{_NUMBERED}|world war)) ({_SMALL_ROMAN})": _numbered,
    r"\bWW ?(II?)\b": lambda numeral: f"World War {_roman(numeral)}",
    (
        rf"\b({_RANKS}(?: {_NAME}){{1,2}}(?! I (?!(?:of|in|is|and|was|\w+ed)\b))"
        rf"|{_RULERS}(?: [A-Z]\.)?(?: {_NAME})?(?= I[IV])"
        rf"|(?!Malcolm X\b){_RULERS}(?! I (?!of\b))"
        rf"|(?:^|(?<=[.!?] )){_RULERS}(?= I (?:was|\w+ed)\b))"
        rf" {_NO_INITIAL}({_SMALL_ROMAN})"
    ): lambda name, numeral: f"{name} the {_ordinal(_roman(numeral))}",
    rf"\b({_NAME} (?=[IVX]{{2}})|(?=[IVX]{{2}})(?!IV\b|VI\b))(?!XXX?\b)({_SMALL_ROMAN})": _numbered,
    rf"\b(?=M[CDM][IVXLCDM]{{2}})({_ROMAN})": _roman,
    # Abbreviations
    r"\.(?=(?:[\w-]+\.)?(?:com|org|net|edu|gov|io)\b)|(?<=www)\.": " dot ",
    rf"\b(\d+) ([NSEW])\.?(?= {_ADDRESS})": lambda number, way: f"{number} {_COMPASS[way]}",
    rf"\b({_any_of(_BEFORE_A_NAME)})\.(?= (?:{_NAME}|[A-Z]\.))": _BEFORE_A_NAME.__getitem__,
    rf"\b(?!(?:19|20)\d\d )(\d+ (?:{_STREET} ){{1,3}})Dr\b{_DOT}": r"\1drive",
    rf"\b({_STREET} )Dr\b(?!\.? (?:{_NAME}|(?:[A-HJ-Z]|{_PARTICLES})\b)){_DOT}": r"\1drive",
    rf"\b({_STREET} )St\b{_DOT}": r"\1street",
    r"\bSt\.? (?=[A-Z])": "saint ",
    rf"\b({_any_of(_TITLES)})\b\.?": _TITLES.__getitem__,
    rf"\b({_any_of(_SHORT)})\b{_DOT}": _SHORT.__getitem__,
    rf"(?<=[a-z&] )Co\b(?=\.){_DOT}": "company",
    (
        r"(?<![\w.'])(?<!\d )(?!no\. \d+ [a-z]|art\.|C\.)"
        rf"((?i:{_any_of(_BEFORE_A_NUMBER)}))\. ?(?=\d)"
    ): lambda short: _BEFORE_A_NUMBER[short.lower()],
    r"#(?=\d)": " number ",
    # Dates and times
    r"\b(\d{4})([-/.])(\d\d?)\2(\d\d?)(?:\b|T(?=\d))(?!\.\d)": lambda y, _, m, d: _date(m, d, y),
    r"\b(\d\d?)/(\d\d?)/(\d{4}|\d\d)\b": _date,
    r"\b(\d\d?)-(\d\d?)-([12]\d{3})\b": _date,
    (
        r"(?<![\w.])(?<!ersion )([0-3]?\d)\.([0-3]?\d)\."
        r"((?:1[5-9]|20)\d\d|(?<=on \d\d\.\d\d\.)\d\d)\b(?!\.\d)"
    ): lambda day, month, year: _date(month, day, year),
    rf"\b(\d\d?)-({_MONTH})-(?=\d\d)": r"\1 \2 ",
    rf"\b({_DAY}|{_MONTH})[-–]({_DAY}|{_MONTH})": lambda first, last: (
        f"{_in_full(first)} to {_in_full(last)}"
    ),
    rf"\b({_MONTH} \d\d?{_TH}?) ?[-–—] ?(?={_MONTH})": r"\1 to ",
    rf"(\d{_TH}? {_MONTH}) ?[-–—] ?(?=\d\d?{_TH}? {_MONTH})": r"\1 to ",
    rf"\b(?<!the )({_DAY})(?=,? (?:\d\d?/|{_CLOCK}|(?:\d\d?{_TH}? )?{_MONTH}))": _in_full,
    rf"\b((?:Tues?|Thurs?|Fri|Feb|Aug|Sept|Oct|Nov|Dec|(?<=on )(?:Mon|Wed|Sat)))\b{_DOT}": _in_full,
    rf"\b({_MONTH}) {_DAY_NUMBERS}\b(?![:.]\d)(?:,(?= \d{{4}}))?": lambda month, days: (
        f"{_in_full(month)} {_days(days, ' to ')}"
    ),
    rf"\b(?:[Tt]he )?{_DAY_NUMBERS} (?:of )?({_MONTH})": lambda days, month: (
        f"the {_days(days, ' to the ')} of {_in_full(month)}"
    ),
    rf"\b({_MONTH})(?= \d{{4}})": _in_full,
    rf"\b({_CLOCK}) ?[-–—] ?(?={_CLOCK})": r"\1 to ",
    rf"\b(\d\d?) [-–—] (?={_CLOCK})": r"\1 to ",
    r"\b([12]\d{3}) [-–—] (?=[12]\d{3}\b)": r"\1 to ",
    r"((?<=\d )(?:AD|BCE?|CE)\b|\bAD(?= \d))": letter_names,
    # Amounts
    rf"({_SIGN})({_NUMBER})({_SCALE})?(?:[-–]\1?| [-–—] \1)(?=\d)": _money_range,
    r"(?!\d\d0-[1-9]\d\d0)(\(?\b(?:\d{3}\)?[-. ] ?)?\d{3}-\d{4})\b": _digits,  # a telephone's
    rf"(\d(?:{_HALF}|{_TH}|%| ?{_ANY_UNIT}|{_SCALE})?)[-–](?={_SIGN}?\d)": r"\1 to ",
    rf"(?<![\w)])[-−](?={_SIGN}?\d)": " minus ",
    rf"\b(\d\d?)(?:[:.](\d\d))? ?([apAP])\.?[mM]\b{_DOT}": lambda hour, minute, half: (
        f"{_cardinal(hour)} {_last_two(minute, '')} {letter_names(half)} m"
    ),
    r"\b(\d\d?):(\d\d)\b": _time,
    rf"(\d(?:{_SCALE}| ?{_ANY_UNIT})?)/(?=(?![A-Z]\b){_ANY_UNIT}|{_PERIODS}\b|L\b)": r"\1 per ",
    rf"(?<=per )(?![A-KM-Z]\b|in\b)({_ANY_UNIT})": lambda unit: _singular(_units(unit)),
    rf"\b((?i:an?) )({_AMOUNT})(?= [A-Za-z])(?! (?:to|or|per)\b)": _as_adjective,
    rf"\b((?i:{_DETERMINERS}) (?:{_ADJECTIVES} )?)({_AMOUNT})(?= {_NOUN})": _as_adjective,
    rf"(?<![\w.,/])()({_AMOUNT})(?= {_GOODS}s?\b)": _as_adjective,
    rf"({_SIGN}) ?({_NUMBER})({_SCALE})?": _money,
    rf"({_NUMBER})({_SCALE})? ?({_any_of(_MONEY)})(?!\w)": lambda amount, scale, sign: _money(
        sign, amount, scale
    ),
    r"\b(\d)['′] ?(\d\d?)(?:[\"”]|''|′′)": r"\1 ft \2 inches",
    r"(\d ?ft\.? \d\d? ?in)\b": r"\1ches",
    r"\b(\d+ ?h) ?(\d\d?) ?m(?:in)?\b": r"\1 \2 min",
    r"(?<=\d )(?=\d/\d\b)": "and ",
    rf"(?<=and )(\d)/(\d)({_UNIT})": lambda a, b, unit: f"{_fraction(a, b)} {_units(unit)}",
    rf"\b(\d)/(\d\d?)({_UNIT})": lambda a, b, unit: f"{_fraction(a, b)} {_singular(_units(unit))}",
    rf"\b(\d\d?)/(\d\d?|1000?)(?:{_TH}s?)?\b": _fraction,
    rf"\b(\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,15}}){_TH}\b": _ordinal,
    rf"({_NUMBER})(bn|[MB](?<=\.\d.)|[kKmMB](?= (?:people|users|views|copies|years)))\b": _scaled,
    rf"({_NUMBER})(m)(?= (?!{_FUNCTION_WORDS}\b)[a-z]+[^s\W]s\b)": _scaled,
    rf"(?<=[a-z]illion )({_ANY_UNIT})(?<!\bin)(?<!\b.)": _units,
    rf"({_NUMBER})(?=-)({_UNIT})": lambda number, unit: _singular(_counted(number, _units(unit))),
    rf"({_NUMBER})({_UNIT})": lambda number, unit: _counted(number, _units(unit)),
    r"\^([23])\b": {"2": "squared", "3": "cubed"}.__getitem__,
    r"\b(1[1-9]\d0|20\d0|[2-9]0)'?s\b": lambda decade: (
        re.sub("y$", "ie", (_year if decade[2:] else _cardinal)(decade)) + "s"
    ),
    r"\b(10|100|1,?000)s\b": lambda power: _number(power).removeprefix("one ") + "s",
    r"(?<![\d,.])(1[1-9]\d\d|20\d\d)\b(?![,.]\d)": _year,
    f"({_NUMBER})": _number,
    # Letters and signs
    rf"\b((?:[A-Za-z]\.)+[A-Za-z])\b{_DOT}": letter_names,
    r"\b([A-HJ-Z])\.(?= [A-Z])": letter_names,  # an initial
    r"(?<=[a-z] )(A|US)\b": letter_names,
    r"\b([Aa])(?= *(?:[.,;:!?]|$))": letter_names,  # an article would have a noun after it
    f"({_any_of(_SIGNS)})": _SIGNS.__getitem__,
}


def _said(rule: Callable[..., str], match: re.Match[str]) -> str:
    return f" {rule(*match.groups(''))} "


def spell_out(text: str) -> str:
    """English `text` with its numbers, signs and abbreviations as words, and with no accents."""
    text = re.sub("(?=[¼-¾⅐-⅞])", " ", text).replace("²", "^2").replace("³", "^3")
    text = unicodedata.normalize("NFKD", text).replace("⁄", "/")
    text = "".join(filterfalse(unicodedata.combining, text))
    for pattern, rule in _RULES.items():
        text = re.sub(" +", " ", text).strip()
        text = re.sub(pattern, partial(_said, rule) if callable(rule) else rule, text)
    return re.sub(r" +(?= |[.,;:!?](?!\w)|'s\b)", "", text).strip()


import lzma
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from string import ascii_lowercase
from typing import Self

import torch
from torch import Tensor


_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
PHONEMES = f"{_VOWELS} B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH".split()
_CAN_SOUND = word_table("""c K S CH SH, d D T JH, f F V, g G JH ZH F, h HH, j JH Y HH, l L AH+L,
m M AH+M, n N NG, p P F, q K, r R ER, s S Z SH ZH, t T TH DH CH SH, w W V, x K+S G+Z K+SH Z,
z Z S T+S ZH""") | dict.fromkeys("aeiouy", f"Y+UW Y+UH Y+AH Y+ER W+AH {_VOWELS} Y W")


def _by_letter(word: str, phonemes: list[str]) -> list[str] | None:
    """What each letter of `word` sounds as, which may be nothing; None if the table cannot say."""
    if not word:
        return None if phonemes else []
    for option in [*_CAN_SOUND.get(word[0], word[0].upper()).split(), ""]:
        size = option.count("+") + bool(option)
        if "+".join(phoneme.rstrip("012") for phoneme in phonemes[:size]) == option:
            rest = _by_letter(word[1:], phonemes[size:])
            if rest is not None:
                return [" ".join(phonemes[:size]), *rest]
    return None

# The dictionary lists the rarer reading of these first.
_COMMONER = word_table("live L IH1 V, read R IY1 D, use Y UW1 Z")
# How a final s sounds after each of these phonemes. After any other it is Z.
_FINAL_S = word_table("""S IH0 Z, Z IH0 Z, SH IH0 Z, ZH IH0 Z, CH IH0 Z, JH IH0 Z,
P S, T S, K S, F S, TH S""")


@lru_cache(1)
def _entries(packed: bytes) -> dict[str, str]:
    return dict(re.findall(r"(\S+) (.*)", lzma.decompress(packed).decode())) | _COMMONER


class Lexicon:
    """The phonemes of any word in the letters a to z, with spaces between them."""

    def __init__(self, file: Path) -> None:
        self.entries = _entries(file.read_bytes())
        self._words = f" {' '.join(self.entries)} "

    def __call__(self, word: str) -> str:
        small = word.lower()
        if small in self.entries:
            return self.entries[small]
        stem = re.sub("'?s$", "", word)
        if stem != word and ("'" in word or stem.isupper() or stem.lower() in self.entries):
            sounds = self(stem)
            return f"{sounds} {_FINAL_S.get(sounds.split()[-1], 'Z')}"
        if len(parts := re.split("(?<=[a-z])(?=[A-Z])", word)) > 1:
            return " ".join(map(self, parts))
        small = small.replace("'", "")
        is_spelt = not re.search("[aeiouy]", small) or (word.isupper() and len(small) < 5)
        guess = "" if is_spelt else self.guess(small)
        return guess or " ".join(map(self, letter_names(small).split()))

    def guess(self, word: str) -> str:
        """By analogy with the dictionary's other words, and with one main stress."""
        sounds = " ".join(self._vote(word, place) for place in range(len(word)))
        sounds = re.sub(r"\b(\w+)( +\1\b)+", r"\1", sounds)
        for weaker in "20":
            if "1" not in sounds:
                sounds = sounds.replace(weaker, "1", 1)
        return sounds.replace("1", "2", sounds.count("1") - 1).strip()

    def _vote(self, word: str, place: int) -> str:
        padded = f" {word} "
        votes = Counter[str]()
        for size in range(7, 0, -1):
            for start in range(len(padded) - size + 1):
                before = place + 1 - start  # the letters of the stretch that come before this one
                if before not in range(size):
                    continue
                for match in islice(re.finditer(padded[start : start + size], self._words), 12):
                    at = match.start() + before
                    first = self._words.rfind(" ", 0, at) + 1
                    other = self._words[first : self._words.find(" ", at)]
                    if other != word and (own := _by_letter(other, self.entries[other].split())):
                        votes[own[at - first]] += (1 + before) * (size - before) * 4**size
            if votes.total() > 12 * 4**size:
                break
        return max(votes, key=votes.__getitem__, default="")

SILENCE = "_"  # symbol 0 of every model
_PAUSES = {"\n": 0.6, ".!?…。।؟": 0.35, ";:—–()": 0.2, ",、،": 0.1}  # seconds, the longest first
_MARKS = "".join(_PAUSES)
_MOST_WORDS = 30


def phrases(text: str, english: bool) -> list[tuple[list[str], float]]:
    """The words of each phrase, and the seconds of silence after it."""
    text = re.sub("[’‘ʼ]", "'", re.sub("[\u00ad\u200b-\u200d\ufeff]", "", text))
    plain = ""
    for paragraph in re.split(r"\n\s*\n", text):
        line = re.sub(" -+ |--+", " — ", " ".join(paragraph.split()))
        plain += f"{spell_out(line) if english else unicodedata.normalize('NFKC', line)}\n"
    plain = "".join(
        c if unicodedata.category(c)[0] in "LMN" or c in f"'{_MARKS}" else " " for c in plain
    )
    found = []
    for phrase, marks in re.findall(f"([^{_MARKS}]*)([{_MARKS}' ]+)", plain):
        words = re.findall("[^' ]+(?:'+[^' ]+)*", phrase)
        pause = next(seconds for kind, seconds in _PAUSES.items() if re.search(f"[{kind}]", marks))
        for left in range(math.ceil(len(words) / _MOST_WORDS), 0, -1):  # parts of like length
            size = len(words) // left
            found.append((words[:size], pause if left == 1 else 0.0))
            del words[:size]
    return found

_SMALL_WORDS = """a an the of to in on at for from by with and or but as than that is are was were
be been am has have had can will would i you he she it we they me him her us them my your his its
our their"""
STRESSES = 5  # none, 0, 1, 2 and a small word's
EDGES = 4  # neither, start, end and both


@dataclass(frozen=True)
class Pronouncer:
    """Words to tokens. With no `lexicon` the symbols are letters."""

    symbols: Sequence[str]
    lexicon: Lexicon | None = None
    own: Mapping[str, str] = field(default_factory=dict)  # the user's pronunciations
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # for phonemes never trained on

    def sounds(self, word: str) -> list[str]:
        """A word's phonemes or letters, without those that the model has no symbol for."""
        parts = self.own.get(word.lower(), word).replace("-", " ").split()
        if not self.lexicon:
            return [letter for letter in "".join(parts).lower() if letter in self.symbols]
        if word.lower() in self.own and _are_phonemes(parts):
            return parts
        plain = (re.sub("[^A-Za-z']", "", part).strip("'") for part in parts)
        return " ".join(map(self.lexicon, plain)).split()

    def words(self, text: str) -> list[str]:
        return [word for words, _ in phrases(text, bool(self.lexicon)) for word in words]

    def unknown(self, words: Sequence[str]) -> str:
        """The characters that `sounds` would leave out."""
        used = "".join(word for word in map(str.lower, words) if word not in self.own)
        known = ascii_lowercase if self.lexicon else self.symbols
        return "".join(sorted(set(used).difference(known, "'")))

    def tokens(self, words: Sequence[str]) -> Tensor:
        """(tokens, 3), with silence at both ends."""
        rows = []
        for word, following in pairwise([*words, ""]):
            sounds = self.sounds(word)
            if sounds == ["DH", "AH0"] and re.match(r"\w+\d", " ".join(self.sounds(following))):
                sounds = ["DH", "IY0"]  # "the" before a vowel
            is_small = len(words) > 1 and word.lower() in _SMALL_WORDS.split()
            for place, sound in enumerate(sounds):
                stress = (4 if is_small else 1 + int(sound[-1])) if sound[-1] in "012" else 0
                edge = (place == 0) + 2 * (place == len(sounds) - 1)
                name = sound.rstrip("012")
                rows.append([self.symbols.index(self.stand_ins.get(name, name)), stress, edge])
        return torch.tensor([[0, 0, 0], *rows, [0, 0, 0]])

    def taught(self, line: str) -> Self:
        """With one more pronunciation: `word = respelling`, or `word = PHONEMES`."""
        word, _, sound = map(str.strip, line.partition("="))
        read = self.words(word)
        parts = sound.replace("-", " ").split()
        if len(read) != 1 or not parts:
            raise UserError(
                f"{line.strip()!r} is no pronunciation. Write one word, = and its sound, "
                "as in nginx = engine ex."
            )
        if self.unknown(parts) and not (self.lexicon and _are_phonemes(parts)):
            raise UserError(
                f"Cannot say {sound!r}. Respell it in the voice's letters or, in English, use "
                f"these phonemes: {' '.join(PHONEMES)}."
            )
        return replace(self, own={**self.own, read[0].lower(): sound})


def _are_phonemes(parts: Sequence[str]) -> bool:
    return all(re.sub("(?<=[AEIOU].)[012]$", "", part) in PHONEMES for part in parts)


import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn


def chain_of(tokens: Tensor) -> Tensor:
    """Tokens (L, 3) to the numbers of their states, in order: (3L,)."""
    return (3 * tokens[:, :1] + torch.arange(3)).flatten()


def gaussian_scores(features: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """Frames' features (T, F) and states' Gaussians (S, F) to log-likelihoods (T, S)."""
    precision = 1 / variances
    fixed = (means.square() * precision + variances.log()).sum(1)
    cross = features @ (means * precision).T
    return cross - (features.square() @ precision.T + fixed) / 2

def viterbi(scores: Tensor, sources: NDArray[np.int64], costs: ArrayLike = 0.0) -> Tensor:
    """The best path (T,) through scores (T, S). `sources` and `costs` are (moves, S)."""
    rows = scores.numpy()  # NumPy is quicker than torch on many tiny steps
    best = np.full(scores.size(1), -np.inf)  # Q at the present frame
    best[0] = rows[0, 0]
    totals = []  # for each later frame, the total of each move into each state
    for row in rows[1:]:
        totals.append(best[sources] - costs)
        best = totals[-1].max(0) + row
    path = [len(best) - 1]
    for moves in reversed(totals):
        state = path[-1]
        path.append(sources[moves[:, state].argmax(), state])
    return torch.tensor(path[::-1])

def fit_gaussians(
    features: Tensor, states: Tensor, prior_means: Tensor, prior_variances: Tensor
) -> tuple[Tensor, Tensor]:
    """Frames' features (N, F) and their states (N,) to each state's means and variances (S, F)."""
    counts = 10 + states.bincount(minlength=len(prior_means))[:, None]
    means = (10 * prior_means).index_add(0, states, features) / counts
    squares = (features - means[states]).square()
    variances = (10 * prior_variances).index_add(0, states, squares) / counts
    return means, variances.maximum(0.05 * squares.mean(0))

class ConvBlock(nn.Module):
    """A residual convolution along x (batch, length, width), whose `mask` is False on padding."""

    def __init__(self, width: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.conv = nn.Conv1d(width, width, kernel, padding="same")

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        mixed = self.conv((self.norm(x) * mask[..., None]).mT).mT  # Conv1d wants the length last
        return x + self.dropout(F.gelu(mixed.contiguous()))  # GELU is far slower on a transpose

def true_prosody(frames: Tensor, lengths: Tensor) -> Tensor:
    """Frames (batch, T, 82) and the tokens' lengths (batch, L) to targets (batch, L, 3)."""
    values = torch.stack([frames[..., PITCH], frames[..., :PITCH].mean(-1)], -1)
    running = F.pad(values.cumsum(1), (0, 0, 1, 0))  # begins with a row of zeros
    borders = F.pad(lengths.cumsum(1), (1, 0))[..., None].expand(-1, -1, 2)
    sums = running.gather(1, borders).diff(dim=1)
    lengths = lengths.clamp_min(1)[..., None]  # a padding token has no frames
    return torch.cat([(lengths / 8).log(), sums / lengths], -1)

def regulate_length(x: Tensor, durations: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Vectors (batch, S, D) and durations (batch, S) to (batch, length, D), and the progress."""
    ends = durations.cumsum(1)
    times = torch.arange(length, device=x.device).repeat(len(x), 1)
    state = torch.searchsorted(ends, times, right=True).clamp_max(ends.size(1) - 1)
    left = ends.gather(1, state) - times - 0.5  # from the frame's middle to its state's end
    progress = 1 - left / durations.gather(1, state).clamp_min(1)
    return x.gather(1, state[..., None].expand(-1, -1, x.size(2))), progress

class VoiceModel(nn.Module):
    """Tokens (batch, L, 3), padded with -1, to standardised frames (batch, T, 82)."""

    def __init__(
        self,
        symbols: int,
        speakers: int,
        embed_dim: int,
        encoder_layers: int,
        decoder_layers: int,
        dropout: float,
    ) -> None:
        super().__init__()

        def stack(layers: int, kernel: int) -> nn.ModuleList:
            return nn.ModuleList(ConvBlock(embed_dim, kernel, dropout) for _ in range(layers))

        self.symbol = nn.Embedding(symbols, embed_dim)
        self.speaker = nn.Embedding(speakers, embed_dim)
        self.stress = nn.Embedding(STRESSES, embed_dim)
        self.edge = nn.Embedding(EDGES, embed_dim)
        self.encoder = stack(encoder_layers, 3)
        self.predictor = stack(2, 3)
        self.decoder = stack(decoder_layers, 5)
        self.place = nn.Linear(2, embed_dim)
        self.prosody_head = nn.Linear(embed_dim, 6)
        self.prosody = nn.Linear(3, embed_dim)
        self.progress = nn.Linear(4, embed_dim)
        self.split = nn.Linear(embed_dim, 3 * embed_dim)
        self.pair = nn.Linear(2 * embed_dim, embed_dim)
        self.head = nn.Linear(embed_dim, 2 * FRAME)
        for table in (self.speaker, self.stress, self.edge):
            nn.init.normal_(table.weight, std=0.3)  # so that the symbol counts most at first

    def encode(self, tokens: Tensor, speaker: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Vectors (batch, L, D), predicted prosody (batch, L, 3) and logits (batch, L, 3)."""
        mask = tokens[..., 0] >= 0
        symbol, stress, edge = tokens.clamp_min(0).unbind(-1)
        x = self.symbol(symbol) + self.stress(stress) + self.edge(edge)
        x = x + self.speaker(speaker)[:, None]
        for block in self.encoder:
            x = block(x, mask)
        count = mask.cumsum(1)
        from_ends = torch.stack([count, count[:, -1:] - count], -1)
        y = x.detach() + self.place((-from_ends / 8).exp())
        for block in self.predictor:
            y = block(y, mask)
        return x, *self.prosody_head(y).float().chunk(2, -1)

    def decode(self, x: Tensor, prosody: Tensor, durations: Tensor, length: int) -> Tensor:
        """An even `length` of frames, whose voicing is a logit. `durations` is (batch, 3L)."""
        x = self.split(x + self.prosody(prosody)).reshape(*durations.shape, -1)  # (batch, 3L, D)
        x, progress = regulate_length(x, durations, length)  # (batch, T, D)
        mask = progress < 1
        cosines = (torch.pi * progress[..., None] * torch.arange(1, 5, device=x.device)).cos()
        x = (x + self.progress(cosines)) * mask[..., None]
        x = self.pair(x.reshape(len(x), length // 2, -1))
        for block in self.decoder:
            x = block(x, mask[:, ::2])
        return self.head(x).reshape(len(x), length, FRAME).float()

def voice_loss(
    model: VoiceModel, tokens: Tensor, speaker: Tensor, durations: Tensor, frames: Tensor
) -> Tensor:
    """Summed errors (batch, 4): envelope, source, durations, and the rest of the prosody."""
    lengths = durations.sum(2)  # (batch, L)
    prosody = true_prosody(frames, lengths)
    x, predicted, logits = model.encode(tokens, speaker)
    made = model.decode(x, prosody, durations.flatten(1), frames.size(1))

    is_frame = torch.arange(frames.size(1), device=x.device) < lengths.sum(1, keepdim=True)
    error = (made - frames).abs()
    voicing = F.binary_cross_entropy_with_logits(
        made[..., VOICED], frames[..., VOICED], reduction="none"
    )
    squares = (predicted - prosody).square() * (lengths > 0)[..., None]
    shares = -(logits.log_softmax(-1) * durations).sum(-1) / lengths.clamp_min(1)
    terms = [
        error[..., :PITCH].mean(-1) * is_frame,
        0.1 * (error[..., PITCH] + voicing) * is_frame,
        squares[..., 0],
        squares[..., 1:].mean(-1) + shares,
    ]
    return torch.stack([term.sum(1) for term in terms], 1)

def predict_durations(prosody: Tensor, logits: Tensor, speed: float) -> Tensor:
    """The predictor's outputs, each (batch, L, 3), to each state's frames: (batch, 3L)."""
    lengths = (8 * prosody[..., :1].exp()).clamp(3, 50) * 1.2 / speed
    lengths = (lengths * logits.softmax(-1)).clamp_min(min(1, 1 / speed))
    ends = lengths.flatten(1).cumsum(1).round().long()
    return F.pad(ends, (1, 0)).diff()

@torch.no_grad()
def generate_frames(
    model: VoiceModel, tokens: Tensor, speaker: int, scales: Tensor, speed: float
) -> Tensor:
    """One phrase's tokens (L, 3) to the vocoder's frames (T, 82), on the CPU."""
    tokens = tokens[None].to(model.head.weight.device)
    x, prosody, logits = model.encode(tokens, tokens.new_tensor([speaker]))
    durations = predict_durations(prosody, logits, speed)
    total = int(durations.sum())
    made = model.decode(x, prosody, durations, total + total % 2)[0, :total].cpu()
    mean, deviation = scales  # of this speaker
    frames = mean + deviation * made
    frames[:, VOICED] = (2 * made[:, VOICED]).sigmoid()
    return frames


import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor


@dataclass(frozen=True)
class Voice:
    """Reads any text aloud. Make one with `Voice.load(export)`."""

    model: VoiceModel
    pronouncer: Pronouncer
    speakers: list[str]
    scales: Tensor  # (speakers, 2, 82): the mean and the spread of each number of a frame
    rate = MEL_RATE

    @classmethod
    def untrained(cls, folder: Path, dropout: float = 0.0) -> Self:
        """The voice of some assets or of an export, with random weights."""
        record = json.loads((folder / "voice.json").read_text("utf-8"))
        lexicon = Lexicon(folder / "cmudict.txt.xz") if record["language"] == "en" else None
        return cls(
            VoiceModel(**record["shape"], dropout=dropout),
            Pronouncer(record["symbols"], lexicon, record["pronunciations"], record["stand_ins"]),
            record["speakers"],
            load_file(folder / "scales.safetensors")["scales"],
        )

    @classmethod
    def load(cls, export: str | Path, device: str | torch.device = "cpu") -> Self:
        folder = Path(export).expanduser()
        voice = cls.untrained(folder)
        voice.model.load_state_dict(load_file(folder / "model.safetensors"))
        voice.model.to(device).eval()
        return voice

    def stream(
        self,
        text: str,
        speaker: str | None = None,
        speed: float = 1.0,
        pitch: float = 0.0,
        pronounce: Sequence[str] = (),
        seed: int = 0,
    ) -> Iterator[Tensor]:
        """The samples of each phrase in turn, with the pause before it. `pitch` is in semitones."""
        speaker = speaker or self.speakers[0]
        if speaker not in self.speakers:
            known = ", ".join(self.speakers)
            raise UserError(f"There is no speaker called {speaker!r}. Choose from: {known}.")
        if not (0.25 <= speed <= 3 and abs(pitch) <= 12):
            raise UserError("Give a speed from 0.25 to 3, and a pitch from -12 to 12 semitones.")
        pronouncer = reduce(Pronouncer.taught, pronounce, self.pronouncer)
        found = phrases(text, english=bool(pronouncer.lexicon))
        every = [word for words, _ in found for word in words]
        if not any(map(pronouncer.sounds, every)):
            cause = f"This voice can say nothing of {text[:60]!r}" if text.strip() else "No text"
            raise UserError(f"{cause}. Give a prompt with words in the voice's language.")
        if missing := pronouncer.unknown(every):
            notice(f"Leaving out {missing!r}, which this voice cannot say. Write it in words.")
        number = self.speakers.index(speaker)
        gap = 0.0
        for words, pause in found:
            if len(tokens := pronouncer.tokens(words)) > 2:
                frames = generate_frames(self.model, tokens, number, self.scales[number], speed)
                frames[:, PITCH] += pitch * math.log(2) / 12
                wave = synthesise(frames, seed)
                wave *= 0.95 / wave.abs().max().clamp_min(0.95)
                yield F.pad(wave, (round(gap / speed * self.rate), 0))
                gap = pause

    def speak(
        self,
        text: str,
        speaker: str | None = None,
        speed: float = 1.0,
        pitch: float = 0.0,
        pronounce: Sequence[str] = (),
        seed: int = 0,
    ) -> Tensor:
        """All of `stream` as one wave, at `rate` samples a second."""
        return torch.cat(list(self.stream(text, speaker, speed, pitch, pronounce, seed)))


if __name__ == "__main__":
    import argparse

    import soundfile

    parser = argparse.ArgumentParser(description="Read a text aloud.")
    parser.add_argument("text")
    parser.add_argument("out", help="a .wav, .flac, .ogg or .mp3 file")
    parser.add_argument("--speaker")
    parser.add_argument("--speed", type=float, default=1.0)
    parser.add_argument("--pitch", type=float, default=0.0, help="in semitones")
    parser.add_argument("--pronounce", nargs="*", default=(), metavar="WORD=SOUND")
    options = vars(parser.parse_args())
    out = options.pop("out")
    try:
        soundfile.write(out, Voice.load(Path(__file__).parent).speak(**options), Voice.rate)
    except UserError as error:
        sys.exit(f"error: {error}")
