"""NVIDIA's common cards, and their names as people and nvidia-smi write them. It does not import torch."""

import difflib
import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from glmtune.core.errors import InputError, first_few
from glmtune.core.system.sizes import MIB


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_mib: int
    """As nvidia-smi shows it, which is less than the advertised size where ECC takes a part."""
    capability: tuple[int, int]
    half_tflops: float
    """Dense, in 16 bits with float32 accumulation. On a GeForce that is half of the rate with float16 accumulation."""
    float32_tflops: float
    memory_gb_a_second: int
    pcie_gb_a_second: int
    nvlink_gb_a_second: int = 0
    """Like PCIe's, in one direction. A bridge, which most machines lack, does not count."""

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * MIB


# Of the cards that a name may mean, the first is taken: the usual one, or else that with the least memory.
GPUS = [
    Gpu("P40", 23040, (6, 1), 11.8, 11.8, 346, 16),  # Without tensor cores, 16 bits are widened to float32.
    Gpu("P100", 16384, (6, 0), 9.3, 9.3, 732, 16),
    Gpu("V100 16GB SXM", 16384, (7, 0), 125, 15.7, 900, 16, 150),
    Gpu("V100 16GB PCIe", 16384, (7, 0), 112, 14, 900, 16),
    Gpu("V100 32GB SXM", 32768, (7, 0), 125, 15.7, 900, 16, 150),
    Gpu("V100 32GB PCIe", 32768, (7, 0), 112, 14, 900, 16),
    Gpu("V100S", 32768, (7, 0), 130, 16.4, 1134, 16),
    Gpu("T4", 15360, (7, 5), 65, 8.1, 320, 16),
    Gpu("A10", 23028, (8, 6), 125, 31.2, 600, 32),
    Gpu("A10G", 23028, (8, 6), 70, 35, 600, 32),
    Gpu("A30", 24576, (8, 0), 165, 10.3, 933, 32),
    Gpu("A40", 46068, (8, 6), 149.7, 37.4, 696, 32),
    Gpu("A100 40GB SXM", 40960, (8, 0), 312, 19.5, 1555, 32, 300),
    Gpu("A100 40GB PCIe", 40960, (8, 0), 312, 19.5, 1555, 32),
    Gpu("A100 80GB SXM", 81920, (8, 0), 312, 19.5, 2039, 32, 300),
    Gpu("A100 80GB PCIe", 81920, (8, 0), 312, 19.5, 1935, 32),
    Gpu("A800 SXM", 81920, (8, 0), 312, 19.5, 2039, 32, 200),
    Gpu("A800 PCIe", 81920, (8, 0), 312, 19.5, 1935, 32),
    Gpu("A800 40GB", 40960, (8, 0), 312, 19.5, 1555, 32),
    Gpu("L2", 23034, (8, 9), 96.5, 24.1, 300, 32),
    Gpu("L4", 23034, (8, 9), 121, 30.3, 300, 32),
    Gpu("L20", 46068, (8, 9), 119.5, 59.8, 864, 32),
    Gpu("L40", 46068, (8, 9), 181, 90.5, 864, 32),
    Gpu("L40S", 46068, (8, 9), 362, 91.6, 864, 32),
    Gpu("H20", 97871, (9, 0), 148, 44, 4000, 64, 450),
    Gpu("H20 141GB", 143771, (9, 0), 148, 44, 4800, 64, 450),
    Gpu("H100 SXM", 81559, (9, 0), 989, 67, 3350, 64, 450),
    Gpu("H100 PCIe", 81559, (9, 0), 756, 51, 2000, 64),
    Gpu("H100 NVL", 95830, (9, 0), 835, 60, 3900, 64),
    Gpu("H800 SXM", 81559, (9, 0), 989, 67, 3350, 64, 200),
    Gpu("H800 PCIe", 81559, (9, 0), 756, 51, 2000, 64),
    Gpu("H200 SXM", 143771, (9, 0), 989, 67, 4800, 64, 450),
    Gpu("H200 NVL", 143771, (9, 0), 835, 60, 4800, 64),
    Gpu("B200", 183359, (10, 0), 2250, 75, 7700, 64, 900),
    Gpu("GTX 1080 Ti", 11264, (6, 1), 11.3, 11.3, 484, 16),
    Gpu("TITAN Xp", 12288, (6, 1), 12.1, 12.1, 548, 16),
    Gpu("RTX 2080 Ti", 11264, (7, 5), 53.8, 13.4, 616, 16),
    Gpu("RTX 2080 Ti 22GB", 22528, (7, 5), 53.8, 13.4, 616, 16),
    Gpu("RTX 3060", 12288, (8, 6), 25.5, 12.7, 360, 32),
    Gpu("RTX 3060 Ti", 8192, (8, 6), 32.4, 16.2, 448, 32),
    Gpu("RTX 3070", 8192, (8, 6), 40.6, 20.3, 448, 32),
    Gpu("RTX 3070 Ti", 8192, (8, 6), 43.5, 21.7, 608, 32),
    Gpu("RTX 3080", 10240, (8, 6), 59.5, 29.8, 760, 32),
    Gpu("RTX 3080 12GB", 12288, (8, 6), 61.3, 30.6, 912, 32),
    Gpu("RTX 3080 20GB", 20480, (8, 6), 59.5, 29.8, 760, 32),
    Gpu("RTX 3080 Ti", 12288, (8, 6), 68.2, 34.1, 912, 32),
    Gpu("RTX 3090", 24576, (8, 6), 71, 35.6, 936, 32),
    Gpu("RTX 3090 Ti", 24564, (8, 6), 80, 40, 1008, 32),
    Gpu("RTX 4060", 8188, (8, 9), 30.2, 15.1, 272, 16),
    Gpu("RTX 4060 Ti 8GB", 8188, (8, 9), 44.1, 22.1, 288, 16),
    Gpu("RTX 4060 Ti 16GB", 16380, (8, 9), 44.1, 22.1, 288, 16),
    Gpu("RTX 4070", 12282, (8, 9), 58.3, 29.1, 504, 32),
    Gpu("RTX 4070 Super", 12282, (8, 9), 71, 35.5, 504, 32),
    Gpu("RTX 4070 Ti", 12282, (8, 9), 80.2, 40.1, 504, 32),
    Gpu("RTX 4070 Ti Super", 16376, (8, 9), 88.2, 44.1, 672, 32),
    Gpu("RTX 4080", 16376, (8, 9), 97.5, 48.7, 717, 32),
    Gpu("RTX 4080 Super", 16376, (8, 9), 104.4, 52.2, 736, 32),
    Gpu("RTX 4080 Super 32GB", 32760, (8, 9), 104.4, 52.2, 736, 32),
    Gpu("RTX 4090", 24564, (8, 9), 165.2, 82.6, 1008, 32),
    Gpu("RTX 4090 48GB", 49140, (8, 9), 165.2, 82.6, 1008, 32),
    Gpu("RTX 4090 D", 24564, (8, 9), 147, 73.5, 1008, 32),
    Gpu("RTX 4090 D 48GB", 49140, (8, 9), 147, 73.5, 1008, 32),
    Gpu("RTX 5060", 8151, (12, 0), 38.4, 19.2, 448, 32),
    Gpu("RTX 5060 Ti 8GB", 8151, (12, 0), 47.4, 23.7, 448, 32),
    Gpu("RTX 5060 Ti 16GB", 16311, (12, 0), 47.4, 23.7, 448, 32),
    Gpu("RTX 5070", 12227, (12, 0), 61.7, 30.9, 672, 64),
    Gpu("RTX 5070 Ti", 16303, (12, 0), 87.9, 43.9, 896, 64),
    Gpu("RTX 5080", 16303, (12, 0), 112.6, 56.3, 960, 64),
    Gpu("RTX 5090", 32607, (12, 0), 209.5, 104.8, 1792, 64),
    Gpu("RTX 5090 D", 32607, (12, 0), 148.4, 104.8, 1792, 64),  # The 5090's rate, scaled by their "AI TOPS".
    Gpu("RTX 5090 D v2", 24455, (12, 0), 148.4, 104.8, 1344, 64),
    Gpu("RTX A4000", 16376, (8, 6), 76.7, 19.2, 448, 32),
    Gpu("RTX A5000", 24564, (8, 6), 111.1, 27.8, 768, 32),
    Gpu("RTX A6000", 49140, (8, 6), 154.8, 38.7, 768, 32),
    Gpu("RTX 5880 Ada", 49140, (8, 9), 277, 69.3, 960, 32),
    Gpu("RTX 6000 Ada", 49140, (8, 9), 364, 91.1, 960, 32),
    Gpu("RTX PRO 6000", 97887, (12, 0), 503.8, 126, 1792, 64),
]

_FILLER = r"nvidia|geforce|tesla|[gr]tx|gpu|generation|blackwell|workstation|server|edition|hbm\de?|英伟达|显卡|显存"
_SPELLINGS = {
    r"\bh20 3e\b": "h20 141gb",
    r"\bpci e\b": "pcie",
    r"(?:sxm\d? )?nvlink": "sxm",
    r"\b(h[18]00.*)hbm3\b": r"\1 sxm",
    r"(40[78]0(?: ?ti)?) ?s\b": r"\1 super",
}
_OF_AMD = r"amd|radeon|instinct|\bmi ?\d{2,3}|\brx ?\d{4}"
_WITHOUT_CUDA = (
    r"ascend|huawei|atlas|\b910|\b310p|npu|cambricon|mlu|moore|\bmtt|hygon|dcu|biren|metax|iluvatar|kunlun|enflame|tpu|"
    r"gaudi|intel|\barc\b|apple|\bm[1-5]\b|\bmps\b|昇腾|升腾|华为|寒武纪|摩尔|海光|壁仞|沐曦|天数|昆仑|燧原"
)
_BY_HAND = "leave out --gpu, and give --device cuda and its memory as --memory-limit"
_LONGEST_NAME = 100
_LEAST_SHOWN = 0.925
"""Of a card's advertised memory, the least that nvidia-smi shows."""


class _Name(NamedTuple):
    model: str
    gigabytes: int
    form: str


def find_gpu(name: str) -> tuple[Gpu, str | None]:
    """The card that --gpu names and, if it may as well mean others, a note that says so."""
    if not (cards := _matching(name)):
        raise _refusal(name)
    if len(cards) == 1 or _parsed(cards[0].name) == _parsed(name):
        return cards[0], None
    others = ", ".join(card.name for card in cards[1:])
    return cards[0], f"--gpu {' '.join(name.split())} is taken to be the {cards[0].name}. It may also mean: {others}."


def installed_gpu(name: str, memory_bytes: int) -> Gpu | None:
    """The card that the driver describes. Its name does not always tell its memory."""
    return min(_matching(name), key=lambda card: abs(card.memory_bytes - memory_bytes), default=None)


def _matching(name: str) -> list[Gpu]:
    wanted = _parsed(name)
    return [
        card
        for card in GPUS
        if (own := _parsed(card.name)).model == wanted.model
        and (not wanted.form or own.form in ("", wanted.form))
        and (not wanted.gigabytes or _LEAST_SHOWN <= card.memory_mib / 1024 / wanted.gigabytes <= 1.01)
    ]


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", unicodedata.normalize("NFKC", name[:_LONGEST_NAME]).lower())


def _parsed(name: str) -> _Name:
    text = _words(name)
    for written, usual in _SPELLINGS.items():
        text = re.sub(written, usual, text)
    text = re.sub(_FILLER, " ", text)
    form = re.search(r"(sxm|pcie|nvl)\d?", text)
    text = (text.replace(form[0], " ") if form else text).strip()
    size = re.search(r"(?<=[ di])(\d{1,3}) ?(gi?b|g)\b|(?<=\w\w) +(\d{2,3})$", text)
    model = text[: size.start()] + text[size.end() :] if size else text
    return _Name(model.replace(" ", ""), int(size[1] or size[3]) if size else 0, form[1] if form else "")


def _refusal(name: str) -> InputError:
    given, model = f"--gpu {first_few([name[:_LONGEST_NAME]])}", _parsed(name).model
    counted = name[:_LONGEST_NAME].strip().replace("双卡", "2卡")
    several = re.fullmatch(r"(\d{1,3}) ?[x×*卡张] ?(.+)|(.+?) ?[x×*] ?(\d{1,3})", counted, re.I)
    if several and (cards := _matching(several[2] or several[3])):
        count = several[1] or several[4]
        return InputError(f"{given}: that is a number of cards.", f'Give --gpu "{cards[0].name}" --nproc {count}.')
    if re.search(_OF_AMD, _words(name)):
        return InputError(
            f"{given}: torch's CUDA build cannot drive AMD's cards, and glmtune has never run on its ROCm build.",
            f"For a rough plan, {_BY_HAND}.",
        )
    if re.search(_WITHOUT_CUDA, _words(name)):
        return InputError(
            f"{given}: torch's CUDA build cannot drive this device, so glmtune cannot train on it.",
            "Name one of NVIDIA's cards, or give --device cpu.",
        )
    known = (_parsed(card.name).model for card in GPUS)
    models = dict.fromkeys(each for each in known if each[0].isdigit() or not model[:1].isdigit())  # 2060 is no H200.
    near = [model] if model in models else difflib.get_close_matches(model, models, 4, 0.55)
    names = [card.name for each in near for card in GPUS if _parsed(card.name).model == each]
    listed = f"The nearest are {', '.join(names)}" if names else "Known ones include T4, A100 80GB, H20 and RTX 4090"
    return InputError(f"{given}: glmtune does not know this card.", f"{listed}. For any other, {_BY_HAND}.")
