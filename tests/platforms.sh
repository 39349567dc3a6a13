#!/bin/bash
# Runs the tests that need no torch on emulated Arm CPUs and under Wine, and installs what that takes.
# Usage, from the repository's root: tests/platforms.sh [PLATFORM [PYTEST ARGUMENTS]]
# It needs x86-64 Debian 12, with micromamba for Windows' Python.
set -euo pipefail

home="$PWD/build/platforms"
tests="tests/test_platform.py tests/kernels/test_parallel.py tests/kernels/test_attention.py
    tests/kernels/test_recurrent.py tests/kernels/test_graph.py tests/kernels/cpu/test_row_major.py
    tests/kernels/cpu/test_kernels.py::test_int8_parity tests/kernels/cpu/test_kernels.py::test_float_parity"

debian_install() {
    $([ "$(id -u)" = 0 ] || echo sudo) sh -c "apt-get -qq update && apt-get -qq install --no-install-recommends $*"
}

# Takes a folder, and pip's options for the platform.
install_wheels() {
    "${PYTHON:-python3}" -m pip install --quiet --no-warn-conflicts --upgrade --only-binary=:all: \
        --python-version 3.11 --constraint requirements-dev.txt --target "$@" \
        colorama filelock gguf hypothesis ml_dtypes numba numpy platformdirs psutil pyelftools pytest \
        rich threadpoolctl unicorn
}

install_arm() {
    command -v qemu-aarch64 >/dev/null || debian_install qemu-user
    [ "$home/arm/ready" -nt requirements-dev.txt ] && return
    mkdir -p "$home/arm/lists/partial" "$home/arm/debs"
    apt="apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists=$home/arm/lists"
    apt="$apt -oDir::Cache=$home/arm"
    $apt update
    (cd "$home/arm/debs" && $apt download python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libc6 \
        libgcc-s1 libstdc++6 libgomp1 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1)
    for package in "$home"/arm/debs/*.deb; do dpkg -x "$package" "$home/arm/system"; done
    install_wheels "$home/arm/site" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
    touch "$home/arm/ready"
}

install_windows() {
    command -v wine >/dev/null || debian_install wine wine64
    [ "$home/windows/ready" -nt requirements-dev.txt ] && return
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$home/windows/python" --platform win-64 \
        --override-channels --channel conda-forge python=3.11 llvm-openmp
    install_wheels "$home/windows/python/Lib/site-packages" --platform win_amd64
    touch "$home/windows/ready"
}

# Takes qemu's name for a CPU, the instruction set that qbench must find on it, and Python's arguments.
arm_python() (
    install_arm
    export QEMU_CPU="$1" QBENCH_TEST_ISA="$2" PYTHONHOME="$home/arm/system/usr" PYTHONPATH="$home/arm/site"
    shift 2
    qemu-aarch64 -L "$home/arm/system" "$home/arm/system/usr/bin/python3.11" "$@"
)

windows_python() (
    install_windows
    QBENCH_TEST_ISA=$("${PYTHON:-python3}" -c 'from qbench_kernels.codegen import isa; print(isa.current().name)')
    export QBENCH_TEST_ISA WINEPREFIX="$home/windows/wine" WINEDEBUG=-all
    export WINEDLLOVERRIDES="ucrtbase=n,b"  # Wine's own C library lacks functions that NumPy calls
    unset PYTHONPATH
    # Under Wine, Python starts only if its standard streams are pipes or a terminal.
    : | wine "$home/windows/python/python.exe" "$@" 2>&1 | cat
)

platform="${1:-all}"
shift || true
[ "$platform" = i8mm ] && tests="tests/kernels/cpu/test_i8mm.py $tests"
[ $# -gt 0 ] || [ "$platform" = all ] || set -- $tests
unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=2 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # an emulator takes long to load plugins
case "$platform" in
    cortex-a72) arm_python cortex-a72 portable -m pytest "$@" ;;
    neoverse-n1) arm_python neoverse-n1 neon -m pytest "$@" ;;
    i8mm) arm_python max,sve=off,pauth=off i8mm -m pytest "$@" ;;
    windows) windows_python -m pytest "$@" ;;
    all) for each in cortex-a72 neoverse-n1 i8mm windows; do "$0" "$each" "$@"; done ;;
    *) echo "$platform is none of cortex-a72, neoverse-n1, i8mm, windows and all" >&2 && exit 2 ;;
esac
