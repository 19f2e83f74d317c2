"""The CPUs and systems that code is made for.

LLVM aborts the process on some names that it does not know, so only names from these tables reach it.
A CPU's name at most tunes the code. The instructions used are exactly those in `Target.features`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from llvmlite import binding

from lstmc.backend.host_cpu import cache_bytes
from lstmc.backend.target import Target
from lstmc.errors import Error, suggestion
from lstmc.support.concurrency import COMPILER_LOCK

_SSE2 = frozenset({"sse", "sse2"})
_SSE4 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_AVX = _SSE4 | {"avx"}
_AVX2 = _AVX | {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_NEON = frozenset({"fp-armv8", "neon"})
_AVX2_VNNI, _AVX512_VNNI, _NEON_DOT = _AVX2 | {"avxvnni"}, _AVX512 | {"avx512vnni"}, _NEON | {"dotprod"}
_AVX512_BF16 = _AVX512_VNNI | {"avx512bf16"}
_ARMV7 = frozenset({"vfp3", "neon"})
_ARMV7_VFP4 = _ARMV7 | {"vfp4", "hwdiv-arm"}
# Some Cortex-M7 chips have no double precision, so neither core is taken to have it.
_CORTEX_M4, _CORTEX_M7 = frozenset({"vfp4d16sp"}), frozenset({"vfp4d16sp", "fp-armv8d16sp"})
_WASM = frozenset({"simd128", "nontrapping-fptoint", "sign-ext"})


def _cpus(*groups: tuple[frozenset[str], str]) -> dict[str, frozenset[str]]:
    return {name: features for features, names in groups for name in names.split()}


class Architecture(NamedTuple):
    """All that lstmc knows of one instruction set.

    systems: what follows the architecture and the vendor in a triple, without versions, to LLVM's spelling.
    cpus: the features of each. aliases: other names for them, "baseline" among them.
    llvm_cpu: the CPU that LLVM is told of, which adds no features to the baseline's.
    """

    spellings: tuple[str, ...]
    systems: Mapping[str, str]
    cpus: Mapping[str, frozenset[str]]
    aliases: Mapping[str, str]
    llvm_cpu: str = "generic"
    pointer_bytes: int = 8
    vector_bytes: int = 16  # of the baseline, as are the registers
    vector_registers: int = 16
    fma_ports: int = 2


_X86_CPUS = _cpus(
    (_SSE2, "x86-64 nocona core2 penryn bonnell atom k8 opteron athlon64 amdfam10 barcelona btver1"),
    (_SSE4, "x86-64-v2 nehalem corei7 westmere silvermont goldmont goldmont-plus tremont"),
    (_AVX, "sandybridge corei7-avx bdver1"),
    (_AVX | {"f16c"}, "ivybridge core-avx-i btver2"),
    (_AVX | {"f16c", "fma"}, "bdver2 bdver3"),
    (_AVX2, "x86-64-v3 haswell core-avx2 broadwell skylake bdver4 znver1 znver2 znver3"),
    (_AVX2_VNNI, "alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake gracemont"),
    (_AVX2_VNNI, "sierraforest grandridge clearwaterforest"),
    (_AVX512, "x86-64-v4 skylake-avx512 cannonlake"),
    (_AVX512_VNNI, "cascadelake icelake-client icelake-server tigerlake rocketlake"),
    (_AVX512_BF16, "cooperlake sapphirerapids emeraldrapids graniterapids diamondrapids znver4 znver5"),
)
_AARCH64_CPUS = _cpus(
    (_NEON, "generic cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73 a64fx carmel thunderx2t99 apple-a12"),
    (_NEON_DOT, "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a510 cortex-a520 cortex-a710"),
    (_NEON_DOT, "cortex-a715 cortex-a720 cortex-a725 cortex-x1 cortex-x2 cortex-x3 cortex-x4 cortex-x925"),
    (_NEON_DOT, "neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 ampere1 ampere1a"),
    (_NEON_DOT, "grace oryon-1 tsv110 apple-a13 apple-a14 apple-a15 apple-a16 apple-a17 apple-m1 apple-m2"),
    (_NEON_DOT, "apple-m3 apple-m4"),
)
_VENDORS = {"unknown", "pc", "apple", "w64", "none", "alpine", "redhat", "suse", "conda"}
_SYSTEMS = {
    **dict.fromkeys(["linux", "linux-gnu"], "unknown-linux-gnu"),
    "linux-musl": "unknown-linux-musl",
    "linux-android": "unknown-linux-android",
    **dict.fromkeys(["darwin", "macos", "macosx"], "apple-macosx11.0.0"),
    **dict.fromkeys(["ios-simulator", "ios-sim"], "apple-ios14.0.0-simulator"),
    **dict.fromkeys(["windows", "windows-msvc"], "pc-windows-msvc"),
    **dict.fromkeys(["windows-gnu", "mingw"], "pc-windows-gnu"),
}
_BARE_METAL = {"eabihf": "unknown-none-eabihf", "eabi": "unknown-none-eabi"}
ARCHITECTURES = {
    "x86_64": Architecture(
        ("x86_64", "amd64"),
        _SYSTEMS | {"ios": _SYSTEMS["ios-simulator"]},
        _X86_CPUS,
        {"baseline": "x86-64", "generic": "x86-64", "avx2": "x86-64-v3", "avx512": "x86-64-v4"},
        llvm_cpu="x86-64",
    ),
    "aarch64": Architecture(
        ("aarch64", "arm64"),
        _SYSTEMS | {"ios": "apple-ios13.0.0"},
        _AARCH64_CPUS,
        {"baseline": "generic", "neon": "generic"},
        vector_registers=32,
    ),
    "armv7": Architecture(
        ("armv7", "armv7a", "armv7l", "arm", "thumbv7neon"),
        {
            **dict.fromkeys(["linux", "linux-gnueabihf"], "unknown-linux-gnueabihf"),
            "linux-musleabihf": "unknown-linux-musleabihf",
            **dict.fromkeys(["linux-android", "linux-androideabi"], "unknown-linux-androideabi"),
            **_BARE_METAL,
        },
        _cpus((_ARMV7, "generic cortex-a8 cortex-a9"), (_ARMV7_VFP4, "cortex-a7 cortex-a15 cortex-a17")),
        {"baseline": "generic", "neon": "generic"},
        pointer_bytes=4,
        fma_ports=1,
    ),
    # It has no vectors. LLVM makes two of its 32 float registers stand for each.
    "thumbv7em": Architecture(
        ("thumbv7em", "armv7em"),
        _BARE_METAL,
        _cpus((_CORTEX_M4, "cortex-m4"), (_CORTEX_M7, "cortex-m7")),
        {"baseline": "cortex-m4"},
        llvm_cpu="cortex-m4",
        pointer_bytes=4,
        vector_bytes=8,
        fma_ports=1,
    ),
    "wasm32": Architecture(
        ("wasm32",),
        dict.fromkeys(["", "wasi", "wasip", "emscripten"], "unknown-unknown"),
        _cpus((_WASM, "generic")),
        {"baseline": "generic"},
        llvm_cpu="mvp",
        pointer_bytes=4,
    ),
}
PORTABLE = "portable"
# From the least to the most able. The last one decides the layout of the weights.
_PORTABLE_CPUS = ("x86-64", "x86-64-v3", "alderlake", "x86-64-v4", "icelake-server")


@functools.cache
def host_target() -> Target:
    with COMPILER_LOCK:
        triple, cpu, has = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features()
    architecture = _architecture(triple)
    if architecture not in ("x86_64", "aarch64"):
        raise Error(f"lstmc runs its code on x86-64 and aarch64, but this is {triple}; use backend='interpreter'")
    features = _NEON_DOT if has.get("dotprod") else _AARCH64_CPUS.get(cpu, _NEON)
    if architecture == "x86_64":
        # A virtual machine may hide what its CPU's name promises, so ask for each feature.
        present = {name for name, enabled in has.items() if enabled}
        features = _SSE2 | (
            (_AVX512_BF16 if present >= _AVX512 else _AVX2_VNNI if present >= _AVX2 else _AVX2) & present
        )
    target = _target(_canonical_triple(triple) or triple, cpu, features)
    l1_bytes, l2_bytes = cache_bytes(1), cache_bytes(2)
    return dataclasses.replace(target, l1_bytes=l1_bytes or target.l1_bytes, l2_bytes=l2_bytes or target.l2_bytes)


def resolve_target(triple: str | None, cpu: str | None) -> Target:
    """Find the target for a triple and a CPU.

    With neither, this machine. A triple without a CPU means the baseline of its architecture.
    """
    if triple is None and cpu is None:
        return host_target()
    canonical = host_target().triple if triple is None else _canonical_triple(str(triple))
    if canonical is None:
        raise Error(
            f"the target {triple!r} is not supported; give wasm32, or a CPU family and a system, as in "
            "x86_64-linux-gnu, aarch64-apple-ios, armv7-linux-gnueabihf or thumbv7em-none-eabihf"
        )
    architecture = canonical.partition("-")[0]
    name = "baseline" if cpu is None else str(cpu).lower()
    if name == "native":
        if not host_target().triple.startswith(architecture):
            raise Error(f"the CPU 'native' is this machine's, which is not {architecture}; name a CPU, or leave it out")
        return dataclasses.replace(host_target(), triple=canonical)
    known, aliases = ARCHITECTURES[architecture].cpus, ARCHITECTURES[architecture].aliases
    name = aliases.get(name, name)
    if name not in known:
        hint = suggestion(cpu, [*known, *aliases, "native", PORTABLE])
        raise Error(
            f"the CPU {cpu!r} is not known for {architecture}{hint}; "
            f"use native, {PORTABLE}, {', '.join(aliases)}, or one of {', '.join(known)}"
        )
    return _target(canonical, name, known[name])


def resolve_variants(triple: str | None, cpu: str | None) -> list[Target]:
    """The targets of one export, from the least able. Only portable code for x86-64 has several."""
    if str(cpu).lower() != PORTABLE:
        return [resolve_target(triple, cpu)]
    if not (baseline := resolve_target(triple, "baseline")).is_x86:
        return [baseline]
    variants = [resolve_target(triple, name) for name in _PORTABLE_CPUS]
    return [dataclasses.replace(variant, packs_like=variants[-1]) for variant in variants]


def is_bare_metal(target: Target) -> bool:
    return "-none-" in target.triple


def required_cpu(target: Target) -> str:
    """In words, what a CPU must have to run code made for the target."""
    levels = {
        _NEON: "any aarch64 CPU (NEON)",
        _NEON_DOT: "an aarch64 CPU with the dot product instructions (FEAT_DotProd)",
        _ARMV7: "any ARMv7-A CPU with NEON",
        _ARMV7_VFP4: "an ARMv7-A CPU with NEON, VFPv4 and integer division",
        _CORTEX_M4: "any Cortex-M4 or M7 with a floating-point unit",
        _CORTEX_M7: "a Cortex-M7 with a floating-point unit",
        _WASM: "any WebAssembly engine with 128-bit SIMD",
        _AVX2_VNNI: "an x86-64-v3 CPU with AVX-VNNI",
        _AVX512_VNNI: "an x86-64-v4 CPU with AVX-512 VNNI",
        _AVX512_BF16: "an x86-64-v4 CPU with AVX-512 VNNI and BF16",
        _SSE2: "any x86-64 CPU (SSE2)",
        _SSE4: "an x86-64-v2 CPU (SSE4.2)",
        _AVX2: "an x86-64-v3 CPU (AVX2, FMA, F16C)",
        _AVX512: "an x86-64-v4 CPU (AVX-512 F, BW, CD, DQ, VL)",
    }
    return levels.get(target.features, f"an x86-64 CPU with {', '.join(sorted(target.features - _SSE2)).upper()}")


def _architecture(triple: str) -> str | None:
    spelling = triple.partition("-")[0]
    return next((name for name, known in ARCHITECTURES.items() if spelling in known.spellings), None)


def _canonical_triple(triple: str) -> str | None:
    first, *rest = triple.lower().replace("x86-64", "x86_64").split("-")
    system = "-".join(part.rstrip("0123456789.") for part in rest if part not in _VENDORS)
    if (name := _architecture(first)) and system in ARCHITECTURES[name].systems:
        return f"{name}-{ARCHITECTURES[name].systems[system]}"
    return None


def _target(triple: str, cpu: str, features: frozenset[str]) -> Target:
    def has(*names: str) -> bool:
        return not features.isdisjoint(names)

    name = _architecture(triple)
    assert name
    architecture = ARCHITECTURES[name]
    return Target(
        triple,
        cpu,
        features,
        vector_bytes=64 if has("avx512f") else 32 if has("avx") else architecture.vector_bytes,
        vector_registers=32 if has("avx512f") else architecture.vector_registers,
        has_fma=has("fma", "fp-armv8", "vfp4", "vfp4d16sp"),
        fma_ports=architecture.fma_ports,
        # No feature or cache size tells these, so they are listed for the cores on which they were measured.
        reads_one_stream_fastest=cpu == "znver5",  # by 10 to 20%
        widens_faster_from_registers=cpu == "znver2" and has("f16c"),  # 1.1 cycles with its FMA, against 1.6
        has_quick_denormal_fma=cpu == "znver5" and has("fma"),
        architecture=name,
        pointer_bytes=architecture.pointer_bytes,
        has_float64_fma=has("fma", "fp-armv8", "vfp4"),
        has_rounding=has("sse4.1", "fp-armv8", "simd128"),
        has_nan_extrema=has("fp-armv8"),
        converts_float16=has("f16c", "fp-armv8", "vfp4", "vfp4d16sp"),
    )
