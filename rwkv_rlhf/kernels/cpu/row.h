// A Row holds one value for each channel of a head, and supports element-wise arithmetic.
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

// Applies a function of vectors element-wise to rows. Scalar operands are broadcast.
template <class Function, class... Operands>
Row map(Function function, const Operands&... operands) {
  Row row;
  for (int j = 0; j < kVecs; ++j) row.part[j] = function(part(operands, j)...);
  return row;
}

template <class B> Row operator+(const Row& a, const B& b) { return map(std::plus(), a, b); }
template <class B> Row operator-(const Row& a, const B& b) { return map(std::minus(), a, b); }
template <class B> Row operator*(const Row& a, const B& b) { return map(std::multiplies(), a, b); }
