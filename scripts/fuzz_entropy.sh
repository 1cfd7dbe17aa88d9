#!/bin/sh
# Fuzzes the entropy decoder under AddressSanitizer and UBSan, for SECONDS (default 600).
# It needs Clang with libFuzzer, and an x86 CPU with AVX2.
set -eu
cd "$(dirname "$0")/.."
source=compress/kernels/cpu/src
build=$(mktemp -d)
trap 'rm -r "$build"' EXIT
compile="clang++ -std=c++20 -O1 -w -DUNROLL= -I$source -fsanitize=fuzzer,address,undefined"
compile="$compile -fno-sanitize-recover=all"
$compile -c $source/isa.cpp -DISA=portable -o "$build/portable.o"
$compile -c $source/isa.cpp -DISA=avx2 -mavx2 -mfma -mf16c -o "$build/avx2.o"
$compile -DHAS_portable -DHAS_avx2 scripts/fuzz_entropy.cpp $source/entropy/coder.cpp \
    $source/dispatch.cpp $source/threads.cpp "$build"/*.o -ldl -o "$build/fuzz"
"$build/fuzz" -max_total_time="${1:-600}" -timeout=10 -malloc_limit_mb=64 -max_len=256
