// AVX-512 with BF16 and VNNI: Zen 4 and Sapphire Rapids, and later.
#pragma once

#include <immintrin.h>

#define WEFT_LANES 16
#include "simd/types.h"

namespace weft::WEFT_PATH {

constexpr int kSums = 24;  // registers that a product may fill with sums
constexpr int kByteBias = 0;

#define WEFT_MULTIPLIES_PAIRS
// Adds the products of two pairs of bfloat16 in each lane.
inline Floats dot_pairs(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

// Adds the products of four unsigned weights, each less kByteBias, and four signed inputs.
inline Ints dot_bytes(Ints sum, Words weights, Words inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(inputs)));
}

// The same for weights below 16, with no bias.
inline Ints dot_nibbles(Ints sum, Words weights, Words inputs) {
  return dot_bytes(sum, weights, inputs);
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// Both give `b` if either is NaN.
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

inline Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
inline Ints widen(Bytes unsigned_x) { return Ints(_mm512_cvtepu8_epi32(__m128i(unsigned_x))); }
inline Floats from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
inline Halves to_float16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline Halves to_bfloat16(Floats x) { return Halves(_mm512_cvtneps_pbh(x)); }
inline Bytes to_bytes(Ints x) { return Bytes(_mm512_cvtepi32_epi8(__m512i(x))); }

// Interleaves the lanes of a and b: the first halves into `low`, the second into `high`.
inline void zip(Words a, Words b, Words& low, Words& high) {
  const Ints order{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
  high = Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(order + 8), __m512i(b)));
}

// Swaps each lane with the one whose index differs in `bit`.
inline Floats swap_lanes(Floats x, int bit) {
  return _mm512_permutexvar_ps(__m512i(lane_numbers() ^ bit), x);
}

}  // namespace weft::WEFT_PATH
