// Vectors of WEFT_LANES lanes. The compiler gives them arithmetic, comparisons and `?:`.
#pragma once

#include <cstring>

#include "kernels.h"

namespace weft::WEFT_PATH {

constexpr int kLanes = WEFT_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

template <class T = Floats>
inline T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats splat(float x) { return x - Floats{}; }
inline Words splat(uint32_t x) { return x - Words{}; }

inline Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

// Rounds to the nearest bfloat16, which it leaves in the low half of each lane.
inline Words bfloat16_bits(Floats x) {
  const Words bits = Words(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : splat(0x7fc0u);
}

}  // namespace weft::WEFT_PATH
