// y = x W^T for few rows of x, as in a decoding step. BLAS would first repack W, which takes as
// long as the product. Here W is read once, in place, and each SIMD vector spans rows of x.
// Both dimensions of W must be multiples of kLanes.
#include <vector>

#include "simd.h"

namespace {

constexpr int kTile = kLanes == 16 ? 8 : 4;  // rows of W whose sums stay in registers

struct alignas(4 * kLanes) Square {
  Vec rows[kLanes];
};

inline void transpose(Square& square) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int done = 1; done < kLanes; done *= 2) {
    const Square old = square;
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      square.rows[i] = every_other<0>(old.rows[2 * i], old.rows[2 * i + 1], lanes);
      square.rows[i + kLanes / 2] = every_other<1>(old.rows[2 * i], old.rows[2 * i + 1], lanes);
    }
  }
}

// kGroups groups of kLanes rows of x, times kLanes rows of W. Both x and y are transposed.
template <int kGroups>
void multiply(const Square* x, const float* w, int64_t inputs, Square* y) {
  const Vec* columns = x->rows;
  for (int first = 0; first < kLanes; first += kTile, w += kTile * inputs) {
    Vec sums[kTile][kGroups] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < inputs; ++k) {
      // Prefetch the next tile, one cache line of 16 floats at a time.
      if (k % (16 / kTile) == 0) __builtin_prefetch(w + kTile * (inputs + k), 0, 2);
      for (int i = 0; i < kTile; ++i)
        for (int g = 0; g < kGroups; ++g) sums[i][g] += w[i * inputs + k] * columns[g * inputs + k];
    }
    for (int i = 0; i < kTile; ++i)
      for (int g = 0; g < kGroups; ++g) y[g].rows[first + i] = sums[i][g];
  }
}

}  // namespace

extern "C" void linear(int64_t rows, int64_t inputs, int64_t outputs, int64_t threads,
                       const float* x, const float* weight, float* y) {
  const int64_t groups = (rows + kLanes - 1) / kLanes, squares = inputs / kLanes;
#pragma omp parallel num_threads(threads)
  {
    std::vector<Square> columns(groups * squares), sums(groups);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t s = 0; s < squares; ++s)
        columns[row / kLanes * squares + s].rows[row % kLanes] = vecs(x + row * inputs)[s];
    for (Square& square : columns) transpose(square);
#pragma omp for schedule(guided, 4)
    for (int64_t first = 0; first < outputs; first += kLanes) {
      const float* w = weight + first * inputs;
      for (int64_t g = 0; g < groups;) {
        // The registers hold three groups, and one alone is slow.
        const int64_t left = groups - g, count = left == 4 ? 2 : std::min<int64_t>(left, 3);
        (count == 1 ? multiply<1> : count == 2 ? multiply<2> : multiply<3>)(
            &columns[g * squares], w, inputs, &sums[g]);
        g += count;
      }
      for (Square& square : sums) transpose(square);
      for (int64_t row = 0; row < rows; ++row)
        *vecs(y + row * outputs + first) = sums[row / kLanes].rows[row % kLanes];
    }
  }
}
