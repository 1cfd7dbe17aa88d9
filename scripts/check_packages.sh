#!/bin/sh
# Installs the committed code in three ways, each in a clean environment outside the checkout, and
# compresses a model with each: the wheel without a compiler, the source archive, and a git URL.
# The packages are left in the folder that is given.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
dist=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m venv tools
tools/bin/pip install --quiet build auditwheel patchelf
git clone --quiet "$root" source
tools/bin/python -m build --outdir built source >build.log  # The wheel is built from the archive.
rm -f "$dist"/compress_toolkit-*
cp built/*.tar.gz "$dist"
PATH="$work/tools/bin:$PATH" auditwheel repair --wheel-dir "$dist" built/*.whl

check() {
    rm -rf env out
    python3 -m venv env
    env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$1"
    env/bin/compress run HuggingFaceTB/SmolLM2-135M-Instruct -o out --effort fast --scheme W8A16 >run.log
    env/bin/compress inspect out --verify --json | grep '"cpu_path": "native"'
    env/bin/compress generate out "Why is the sky blue?" --max-new-tokens 16
}

(export CC=false CXX=false && check "$dist"/*.whl)
check "$dist"/*.tar.gz
check "git+file://$root"
