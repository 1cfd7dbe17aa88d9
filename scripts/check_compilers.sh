#!/bin/sh
# Compiles and links the kernels with Clang, and for Windows with MinGW, with warnings as errors.
# It needs Debian's clang and g++-mingw-w64-x86-64-posix. The Python bindings are left out.
set -eu
cd "$(dirname "$0")/.."

check() {
    folder=build/$1
    shift
    cmake -GNinja -B "$folder" -DCMAKE_CXX_FLAGS=-Werror -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON "$@" \
        >/dev/null 2>&1
    cmake --build "$folder" --target outputs -- -k 0
}

check clang -DCMAKE_CXX_COMPILER=clang++
build/clang/outputs >/dev/null
check mingw -DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix \
    -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64
