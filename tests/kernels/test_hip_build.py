"""What can be seen of a HIP build without an AMD card: its machine code, and how it starts."""

import os
import re
import shutil
import struct
import subprocess
from dataclasses import dataclass

import pytest

BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
LDS_BYTES = 64 << 10
UNITS = {"gfx110": "Rdna3", "gfx115": "Rdna3", "gfx120": "Rdna4"}
# Code objects do not say how much dynamic LDS a kernel gets. These assert at compile time that it
# is at most LDS_BYTES, or have a small constant, so they may have no static LDS beside it.
MATRIX_KERNELS = (
    "tiled_kernel",
    "tiled_attention_kernel",
    "matrix_ceiling_kernel",
    "index_kernel",
    "delta_prepare_kernel",
    "delta_scan_kernel",
    "block_scores_kernel",
    "gathered_kernel",
)
DOT_KERNEL = re.compile(r"[:_]dot_kernel\b|HalfDots")


@dataclass(frozen=True)
class Kernel:
    target: str
    name: str
    metadata: str
    code: str

    def __repr__(self):
        return f"{self.target}: {self.name}"

    def number(self, key):
        return int(re.search(rf"\.{key}: +(\d+)", self.metadata)[1])

    def is_a(self, *templates):
        return any(f"::{template}<" in self.name for template in templates)

    @property
    def is_fast(self):
        return self.is_a(*MATRIX_KERNELS) or DOT_KERNEL.search(self.name) is not None


def llvm(tool, *arguments):
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    path = shutil.which(tool, path=f"{rocm}/llvm/bin") or shutil.which(f"{tool}-19") or tool
    return subprocess.check_output([path, *arguments], text=True)


def code_objects(program):
    """(target, ELF file) for each source file and target."""
    for bundle in re.finditer(BUNDLE, program):
        (count,) = struct.unpack_from("<Q", program, bundle.end())
        entry = bundle.end() + 8
        for _ in range(count):
            offset, size, name_size = struct.unpack_from("<3Q", program, entry)
            name = program[entry + 24 : entry + 24 + name_size].decode()
            entry += 24 + name_size
            if target := re.search(r"gfx\w+", name):
                yield target[0], program[bundle.start() + offset :][:size]


def read_kernels(target, path):
    pieces = re.split(r"^\w+ <(\w+)>:$", llvm("llvm-objdump", "-d", path), flags=re.M)
    code = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    for metadata in llvm("llvm-readobj", "--notes", path).split("\n  - .args:")[1:]:
        symbol = re.search(r"\.symbol: +(\w+)\.kd", metadata)[1]
        name = subprocess.check_output(["c++filt", symbol], text=True).strip()
        yield Kernel(target, name, metadata, code[symbol])


@pytest.fixture(scope="module", autouse=True)
def hip_build(tessera):
    if "hip" not in subprocess.check_output([tessera, "--version"], text=True):
        pytest.skip("needs a HIP build")


@pytest.fixture(scope="module")
def kernels(tessera, tmp_path_factory):
    path = tmp_path_factory.mktemp("hip") / "code-object"
    found = []
    for target, elf in code_objects(tessera.read_bytes()):
        path.write_bytes(elf)
        found += read_kernels(target, path)
    assert found
    return found


@pytest.fixture(scope="module")
def rdna(kernels):
    """For each RDNA 3 or 4 target, its kernels, less the other generation's."""
    targets = {kernel.target for kernel in kernels if kernel.target[:6] in UNITS}
    if not targets:
        pytest.skip("this build has only portable kernels")

    def runs_on(kernel, target):
        foreign = kernel.is_a(*MATRIX_KERNELS) and UNITS[target[:6]] not in kernel.name
        return kernel.target == target and not foreign

    return [[kernel for kernel in kernels if runs_on(kernel, target)] for target in targets]


def test_fast_kernels_have_their_instructions(rdna):
    def instruction(kernel):
        if DOT_KERNEL.search(kernel.name):
            return "v_dot2"
        quantised = re.search(r"::tiled_kernel<[^,]+, true,|, int>\(", kernel.name)
        return "v_wmma_i32_16x16x16_iu8" if quantised else "v_wmma_f32_16x16x16_f16"

    for kernels in rdna:
        fast = [kernel for kernel in kernels if kernel.is_fast]
        for name in (*MATRIX_KERNELS, "dot_kernel", "pairwise_up_kernel", "weigh_dot_kernel"):
            assert any(f"::{name}" in kernel.name for kernel in fast), name
        assert [k for k in fast if instruction(k) not in k.code or "s_trap" in k.code] == []
        assert {kernel.number("wavefront_size") for kernel in fast} == {32}


def test_attention_loads_no_single_halves_from_lds(rdna):
    attention = [k for kernels in rdna for k in kernels if k.is_a("tiled_attention_kernel")]
    assert attention
    assert [kernel for kernel in attention if "ds_load_u16" in kernel.code] == []


def test_attention_stores_128_bits_at_a_time(rdna):
    attention = [k for kernels in rdna for k in kernels if k.is_a("tiled_attention_kernel")]
    assert attention
    assert [kernel for kernel in attention if "global_store_b128" not in kernel.code] == []


def test_operands_are_not_put_together_byte_by_byte(rdna):
    attention = [k for kernels in rdna for k in kernels if k.is_a("tiled_attention_kernel")]
    assert [kernel for kernel in attention if kernel.code.count("v_lshlrev_b16") > 8] == []


def test_no_kernel_spills(rdna):
    spills = ("vgpr_spill_count", "sgpr_spill_count")
    assert [k for kernels in rdna for k in kernels if any(map(k.number, spills))] == []


def test_fast_kernels_keep_their_arrays_in_registers(rdna):
    fast = [k for kernels in rdna for k in kernels if k.is_fast]
    assert [kernel for kernel in fast if kernel.number("private_segment_fixed_size") > 0] == []


def test_every_kernel_fits_in_lds(kernels):
    for kernel in kernels:
        static = kernel.number("group_segment_fixed_size")
        if kernel.is_a(*MATRIX_KERNELS, "merge_kernel"):  # It asserts the same bound.
            assert static == 0, kernel
        elif re.search(r"ds_(load|read)", kernel.code):
            assert 0 < static <= LDS_BYTES, f"nothing bounds the LDS of {kernel}"


def test_without_a_card_it_says_so_in_one_line(tessera, targets, synth_model):
    if targets[0].device != "cpu":
        pytest.skip("there is a card")
    command = [tessera, "serve", "-m", synth_model("tiny-qwen3"), "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    (line,) = (result.stdout + result.stderr).splitlines()
    assert "AMD" in line
    assert "--device cpu" in line


def test_it_serves_on_the_cpu(start_server, synth_model):
    server = start_server(synth_model("tiny-qwen3"), "--device", "cpu")
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True}
    assert server.post("/v1/chat/completions", body)["usage"]["completion_tokens"] == 4
