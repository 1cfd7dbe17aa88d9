// Unaligned memory access and FP16, for scalar and vector code alike.
#pragma once

#include <cstdint>
#include <cstring>

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define ALWAYS_INLINE_LAMBDA __attribute__((always_inline))

namespace compress {
namespace {

template <class Value>
ALWAYS_INLINE Value load(const void* from) {
  Value value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
ALWAYS_INLINE void store(void* to, Value value) {
  memcpy(to, &value, sizeof value);
}

// For finite values. The product moves the exponent, and normalises subnormals.
ALWAYS_INLINE float from_half(uint16_t half) {
  const uint32_t bits = uint32_t(half & 0x8000) << 16 | uint32_t(half & 0x7FFF) << 13;
  return load<float>(&bits) * 0x1p112f;
}

// E4M3's bits are those of an FP16 that is 256 times smaller.
ALWAYS_INLINE float from_float8(uint8_t code) {
  return 256 * from_half(int8_t(code) * 128 & 0xBFFF);
}

ALWAYS_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
ALWAYS_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Calls body(Constant<value>), for Low <= value <= High.
template <int Low, int High, class Body>
ALWAYS_INLINE void with_constant(int value, Body body) {
  if (value == Low)
    body(Constant<Low>{});
  else if constexpr (Low < High)
    with_constant<Low + 1, High>(value, body);
}

}  // namespace
}  // namespace compress
