// Runs the kernels on a CPU, for tests. A block's threads are real threads and __syncthreads is a
// real barrier, so ThreadSanitizer sees the races that a GPU would have. Blocks run one by one.
#pragma once

#include <algorithm>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

struct Index {
  unsigned x;
};
static thread_local Index threadIdx, blockIdx;
static thread_local cudaError_t last_error;
static thread_local std::barrier<>* block_barrier;

static void __syncthreads() { block_barrier->arrive_and_wait(); }
static cudaError_t cudaSetDevice(int) { return cudaSuccess; }
static cudaError_t cudaGetLastError() { return last_error; }
static const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class Body>
void launch_on_host(int64_t blocks, unsigned threads, Body body) {
  last_error = threads > 1024 ? cudaErrorInvalidConfiguration : cudaSuccess;
  if (last_error) return;
  std::barrier<> barrier(threads);
  std::vector<std::jthread> block;
  for (unsigned thread = 0; thread < threads; ++thread)
    block.emplace_back([&, thread] {
      block_barrier = &barrier;
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        body();
        barrier.arrive_and_wait();  // the next block takes over the shared memory
      }
    });
}

using __half = _Float16;

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  __nv_bfloat16(float x) {
    const uint32_t all = std::bit_cast<uint32_t>(x);
    bits = std::isnan(x) ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;  // to nearest, even
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};
