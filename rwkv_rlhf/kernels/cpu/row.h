// One value for each channel of a head, with the arithmetic of a tensor.
#pragma once

#include <functional>

#include "simd.h"

struct Row {
  Vec part[kVecs];
  float operator[](int i) const { return reinterpret_cast<const float*>(part)[i]; }
};

inline Row load(const float* floats) {
  Row row;
  for (int j = 0; j < kVecs; ++j) row.part[j] = vecs(floats)[j];
  return row;
}

inline void store(float* floats, const Row& row) {
  for (int j = 0; j < kVecs; ++j) vecs(floats)[j] = row.part[j];
}

inline void prefetch_row(const float* floats) {
  for (int i = 0; i < kSize; i += 16) __builtin_prefetch(floats + i);
}

inline Vec part(const Row& row, int j) { return row.part[j]; }
inline Vec part(float scalar, int) { return splat(scalar); }

// Applies a function of vectors to rows, and to scalars that stand for rows.
template <class Function, class... Operands>
Row map(Function function, const Operands&... operands) {
  Row row;
  for (int j = 0; j < kVecs; ++j) row.part[j] = function(part(operands, j)...);
  return row;
}

template <class B> Row operator+(const Row& a, const B& b) { return map(std::plus(), a, b); }
template <class B> Row operator-(const Row& a, const B& b) { return map(std::minus(), a, b); }
template <class B> Row operator*(const Row& a, const B& b) { return map(std::multiplies(), a, b); }
inline Row operator-(float a, const Row& b) { return map(std::minus(), a, b); }

inline float sum(const Row& row) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Vec sums = row.part[0];
  for (int j = 1; j < kVecs; ++j) sums += row.part[j];
  for (int left = kLanes; left > 1; left /= 2)
    sums = every_other<0>(sums, sums, lanes) + every_other<1>(sums, sums, lanes);
  return sums[0];
}

inline float mean(const Row& row) { return sum(row) / kSize; }

// These two keep NaN.
inline Row relu(const Row& row) {
  return map([](Vec x) { return x < 0 ? Vec{} : x; }, row);
}

inline Row sigmoid(const Row& row) {
  const auto of_vector = [](Vec x) {
    const Vec small = exp_negative(x < 0 ? x : -x);
    return (x < 0 ? small : splat(1)) / (1 + small);
  };
  return map(of_vector, row);
}
