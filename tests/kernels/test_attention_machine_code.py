"""The Gluon kernels have no interpreter, but they compile without a GPU, and their machine code can be analysed."""

import json
import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")
INSTRUCTION_PATTERN = re.compile(r"/\*\w+\*/\s+(?:@!?U?P\d\s+)?(\S+)\s*(.*?);")


def parse_registers(operand, register_count):
    match = re.fullmatch(r"R(\d+)", operand)
    return set(range(int(match[1]), int(match[1]) + register_count)) if match else set()


def get_written_register_count(opcode):
    if ".128" in opcode:
        return 4
    return 2 if ".64" in opcode or opcode == "CS2R" or "WIDE" in opcode else 1


def find_races(code):
    """Find writes to a register that a pending WGMMA uses, and buffers released before all warps have synchronised."""
    races = []
    pending_groups = []  # the registers of each committed WGMMA group, oldest first
    uncommitted_registers = set()
    is_synchronised = True
    for opcode, operand_text in INSTRUCTION_PATTERN.findall(code):
        operands = operand_text.strip().split(", ")
        if "GMMA" in opcode:
            uncommitted_registers |= parse_registers(operands[0], 32) | parse_registers(operands[1], 4)
            if operands[-1] == "gsb0":
                pending_groups.append(uncommitted_registers)
                uncommitted_registers = set()
        elif opcode == "WARPGROUP.DEPBAR.LE":
            max_pending_count = int(operands[-1], 16)
            pending_groups = pending_groups[-max_pending_count:] if max_pending_count else []
            is_synchronised = False
        elif opcode.startswith(("ST", "BAR")):
            is_synchronised = opcode.startswith("BAR")
        elif opcode.startswith("SYNCS.ARRIVE") and opcode.endswith("A1T0"):
            if not is_synchronised:
                races.append(f"{opcode} {operand_text}")
        else:
            written_registers = parse_registers(operands[0], get_written_register_count(opcode))
            if written_registers & uncommitted_registers.union(*pending_groups):
                races.append(f"{opcode} {operand_text}")
    return races


@pytest.fixture(scope="module")
def machine_code():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output([sys.executable, "-m", "tests.support.hopper"], env=environment))


def test_wgmma_overlaps_other_work_without_races(machine_code):
    assert len(machine_code) == 5
    for name, code in machine_code.items():
        assert "DEPBAR.LE gsb0, 0x1" in code, f"ptxas serialised the WGMMAs of {name}"
        assert not find_races(code), name


@pytest.mark.parametrize("removed_instruction", ["DEPBAR.LE gsb0, 0x0", "BAR.SYNC"])
def test_race_detector_finds_a_removed_wait(machine_code, removed_instruction):
    for code in machine_code.values():
        assert find_races("\n".join(line for line in code.splitlines() if removed_instruction not in line))
