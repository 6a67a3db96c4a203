#!/usr/bin/env bash
# Runs tests on a Windows Python under Wine. It needs wine and micromamba, and sets up the rest once.
set -euo pipefail
cd "$(dirname "$0")/.."

home=${JITGEN_WINE_HOME:-$PWD/build/wine}
python=$home/python/python.exe
export WINEPREFIX=$home/prefix WINEDEBUG=-all
export WINEDLLOVERRIDES="winedbg.exe=d;mscoree=d;mshtml=d;ucrtbase=n,b" # NumPy needs the real C library
export WINEPATH=Z:$home/python/Library/bin
export KMP_AFFINITY=disabled # PyTorch's OpenMP would call what Wine lacks
unset PYTHONDONTWRITEBYTECODE

trap 'wineserver --kill || true' EXIT # it would go on writing to the prefix

install() {
    "${PIP:-pip}" install --quiet --no-compile --target "$home/python/Lib/site-packages" \
        --platform win_amd64 --python-version 3.11 --only-binary=:all: "$@"
}

if [[ ! -e $home/ready ]]; then
    rm -rf "$home"
    # Python 3.12 aborts in Wine 8.
    micromamba create -qy -p "$home/python" --platform win-64 -c conda-forge python=3.11
    install cffi iced-x86 ml_dtypes numpy platformdirs py-cpuinfo six onnx onnxruntime scipy \
        "dask[array]" pandas xarray tzdata \
        pytest pytest-xdist colorama sympy networkx jinja2 fsspec filelock typing_extensions
    install --no-deps torch==2.13.0 # pip would take its dependencies for this system's
    wineboot --init
    wine winecfg -v win10
    touch "$home/ready"
fi
# Through a pipe, since Python under Wine cannot write to every kind of standard output.
wine "$python" -m pytest -p no:cacheprovider "$@" </dev/null 2>&1 | cat
