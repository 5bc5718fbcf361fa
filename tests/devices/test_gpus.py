"""The table of cards, and their names."""

import pytest

from glmtune.core.errors import InputError
from glmtune.core.system.sizes import GIB
from glmtune.devices.gpus import GPUS, find_gpu, installed_gpu

CLEAR = {
    "RTX 4090": ["4090", "rtx4090", " RTX-4090 ", "NVIDIA GeForce RTX 4090", "4090 24G", "英伟达４０９０显卡"],
    "RTX 4090 D": ["4090d", "NVIDIA GeForce RTX 4090 D", "RTX4090D-24GB", "4090D24G"],
    "RTX 4090 48GB": ["RTX 4090 48 GB", "4090-48g", "4090 (48GB)"],
    "RTX 5090 D v2": ["NVIDIA GeForce RTX 5090 D v2"],
    "RTX 4060 Ti 16GB": ["4060ti 16g", "4060Ti16G"],
    "RTX 4080 Super": ["4080S", "NVIDIA GeForce RTX 4080 SUPER"],
    "RTX 4080 Super 32GB": ["4080S 32G"],
    "GTX 1080 Ti": ["1080ti", "NVIDIA GeForce GTX 1080 Ti"],
    "A100 80GB SXM": ["A100-SXM4-80GB", "NVIDIA A100-SXM4-80GB", "a100_80g_sxm"],
    "A100 80GB PCIe": ["NVIDIA A100 80GB PCIe", "A100 PCI-E 80"],
    "A100 40GB PCIe": ["NVIDIA A100-PCIE-40GB"],
    "A800 SXM": ["NVIDIA A800-SXM4-80GB", "A800-80GB-NVLink", "A800 SXM4 NVLink"],
    "V100 32GB SXM": ["Tesla V100-SXM2-32GB"],
    "V100S": ["Tesla V100S-PCIE-32GB"],
    "T4": ["Tesla T4", "t4 16gb"],
    "A10": ["NVIDIA A10", "A10 24G", "A 10"],
    "A10G": ["NVIDIA A10G"],
    "L40S": ["NVIDIA L40S", "L40S 48GB"],
    "H20": ["NVIDIA H20", "H20 96GB", "H20-NVLink 96GB"],
    "H20 141GB": ["NVIDIA H20-3e"],
    "H100 SXM": ["NVIDIA H100 80GB HBM3", "H100 SXM5"],
    "H100 NVL": ["NVIDIA H100 NVL", "H100 94GB"],
    "B200": ["B200 180GB", "B200 192GB"],
    "RTX A6000": ["A6000", "NVIDIA RTX A6000"],
    "RTX 6000 Ada": ["6000 Ada", "NVIDIA RTX 6000 Ada Generation"],
    "RTX PRO 6000": ["NVIDIA RTX PRO 6000 Blackwell Server Edition"],
}


def test_names_are_read_as_people_and_the_driver_write_them():
    found = {written: find_gpu(written) for spellings in CLEAR.values() for written in spellings}
    wanted = {written: (name, None) for name, spellings in CLEAR.items() for written in spellings}
    assert {written: (card.name, note) for written, (card, note) in found.items()} == wanted


def test_each_card_is_found_by_its_own_name():
    assert [find_gpu(card.name) for card in GPUS] == [(card, None) for card in GPUS]


@pytest.mark.parametrize(
    ("written", "taken", "other"),
    [
        ("A100", "A100 40GB SXM", "A100 80GB SXM"),
        ("a100 80", "A100 80GB SXM", "A100 80GB PCIe"),
        ("4060 Ti", "RTX 4060 Ti 8GB", "RTX 4060 Ti 16GB"),
        ("H800", "H800 SXM", "H800 PCIe"),
    ],
)
def test_an_ambiguous_name_says_which_card_was_taken(written, taken, other):
    card, note = find_gpu(written)
    assert card.name == taken and f"taken to be the {taken}" in note and other in note


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("RTX 4095", "nearest are.*RTX 4090.*--memory-limit"),
        ("A100 64GB", "nearest are A100 40GB SXM.*A100 80GB"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "does not know"),
        ("", "Known ones.*--memory-limit"),
        ("\x1b[2J" + "9" * 10**6, r"^[^\x1b]{,500}$"),
        ("8x A100 80GB", "--nproc 8"),
        ("4090*2", '--gpu "RTX 4090" --nproc 2'),
        ("8卡A800", "--nproc 8"),
        ("双卡4090", "--nproc 2"),
        ("RTX 2060", "nearest are RTX [^H]*For any"),
        ("Ascend 910B", "cannot drive"),
        ("昇腾910B", "cannot drive"),
        ("MI300X", "ROCm"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_other_names_are_refused_with_what_to_do(written, said):
    with pytest.raises(InputError, match=f"(?s){said}"):
        find_gpu(written)


def test_an_installed_card_is_told_by_its_memory_too():
    assert installed_gpu("NVIDIA GeForce RTX 4090", 47 * GIB).name == "RTX 4090 48GB"
    assert installed_gpu("NVIDIA GeForce RTX 4060 Ti", 15 * GIB).name == "RTX 4060 Ti 16GB"
    assert installed_gpu("NVIDIA GeForce MX150", 2 * GIB) is None
