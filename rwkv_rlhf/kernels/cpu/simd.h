// A vector of floats as wide as the processor and HEAD_SIZE allow, in GCC's and Clang's notation.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#if defined(__AVX512F__)
constexpr int kWidest = 16;
#elif defined(__AVX__)
constexpr int kWidest = 8;
#else
constexpr int kWidest = 4;
#endif

constexpr int kSize = HEAD_SIZE;
constexpr int kLanes = std::min(kWidest, kSize & -kSize);
constexpr int kVecs = kSize / kLanes;  // vectors in one head

// Both may point into any array of floats.
typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Vec* vecs(float* floats) { return reinterpret_cast<Vec*>(floats); }
inline const Vec* vecs(const float* floats) { return reinterpret_cast<const Vec*>(floats); }

inline Vec splat(float x) { return x - Vec{}; }

// e^x for x <= 0, within fp32 rounding: 2^n times a Taylor series of the remainder. Keeps NaN.
inline Vec exp_negative(Vec x) {
  constexpr float kRound = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + kRound;
  const Vec n = shifted - kRound;
  const Vec rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * rest + term;
  const Vec power = (Vec)((((Ints)shifted + 127) & 255) << 23);
  return x < -87.f ? Vec{} : series * power;
}

template <int kFirst, int... kLane>
inline Vec every_other(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * kLane + kFirst)...});
#endif
}

// Lane i of the result is the sum of rows[i]. Far cheaper than summing each row by itself.
template <int kRows = kLanes>
inline Vec sum_rows(const Vec* rows) {
  if constexpr (kRows == 1) {
    return *rows;
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    const Vec a = sum_rows<kRows / 2>(rows), b = sum_rows<kRows / 2>(rows + kRows / 2);
    return every_other<0>(a, b, lanes) + every_other<1>(a, b, lanes);
  }
}
