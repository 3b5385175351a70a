// What copying and summing rows have in common.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "layout.cuh"
#include "ptx.cuh"

namespace ep {

// One warp's piece of shared memory for bulk copies. A warp loads it, waits, and empties it, and
// the block's other warps fill the gaps: up to 224 KB are in flight on an SM.
class Buffer {
 public:
  __device__ explicit Buffer(int bytes) : bytes_(EP_HAS_TMA ? bytes : 0) {
#if EP_HAS_TMA
    extern __shared__ __align__(128) char buffers[];
    __shared__ uint64_t barriers[kNumWarps];
    data_ = buffers + warp_idx() * bytes;
    barrier_ = &barriers[warp_idx()];
    if (lane_idx() == 0) barrier_init(barrier_, 32);
    fence_proxy_shared();
    __syncwarp();
#endif
  }

  __device__ int bytes() const { return bytes_; }  // 0: use vector loads

  // After a wait for a flag, before bulk loads of what it published.
  __device__ void acquire() const {
#if EP_HAS_TMA
    fence_proxy_global();
#endif
  }

  // Before the end of the kernel, which frees the buffer.
  __device__ void finish() const {
#if EP_HAS_TMA
    bulk_wait();
#endif
  }

  // Before a flag: this thread's bulk stores have landed in full.
  __device__ void drain() const {
#if EP_HAS_TMA
    bulk_wait();
    fence_proxy_global();
#endif
  }

#if EP_HAS_TMA
  __device__ char* data() const { return data_; }

  // All lanes call this, each with its own piece or with 0 bytes.
  template <Use kUse = kMayReuse>
  __device__ void start_load(int offset, const char* source, int bytes) {
    bulk_wait_read();
    __syncwarp();  // no lane and no bulk store still reads the buffer
    barrier_arrive(barrier_, bytes);
    if (bytes > 0) bulk_load<kUse>(data_ + offset, source, bytes, barrier_);
  }

  // Waits for memory, not for a peer, so it needs no deadline.
  __device__ void wait() {
    while (!barrier_try_wait(barrier_, parity_)) {
    }
    parity_ ^= 1;
  }

 private:
  char* data_;
  uint64_t* barrier_;
  uint32_t parity_ = 0;
#endif

 private:
  int bytes_;
};

// The size of the fewest equal pieces, of at most `most` bytes, that cover a row. Both are
// multiples of 16.
__device__ inline int piece_bytes(int row_bytes, int most) {
  if (row_bytes <= most) return row_bytes;
  const int unit = most >= 128 ? 128 : 16;
  const int num_units = ceil_div(row_bytes, unit);
  return unit * ceil_div(num_units, ceil_div(num_units, most / unit));
}

// Calls `body` with the widest vector type that divides a row.
template <typename Body>
__device__ void with_vector(int row_bytes, Body body) {
  if (row_bytes % 16 == 0) return body(uint4{});
  if (row_bytes % 8 == 0) return body(uint2{});
  if (row_bytes % 4 == 0) return body(uint32_t{});
  body(uint16_t{});
}

// The elements of type T in one Vector, widened to float.
template <typename T, typename Vector>
struct Floats {
  static constexpr int kSize = sizeof(Vector) / sizeof(T);
  float values[kSize] = {};

  __device__ void add(Vector vector, float weight) {
    T elements[kSize];
    memcpy(elements, &vector, sizeof(vector));
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = fmaf(weight, float(elements[i]), values[i]);
  }

  __device__ Vector round() const {
    T elements[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) elements[i] = T(values[i]);
    Vector vector;
    memcpy(&vector, elements, sizeof(vector));
    return vector;
  }
};

__device__ inline int grid_thread() { return blockIdx.x * kNumThreads + threadIdx.x; }
__device__ inline int grid_threads() { return gridDim.x * kNumThreads; }

__device__ inline int num_staying_blocks(const Channel& channel) {
  return gridDim.x - channel.num_spare_blocks;
}

__device__ inline bool is_spare_block(const Channel& channel) {
  return blockIdx.x >= num_staying_blocks(channel);
}

constexpr uint8_t kNanByte = 0xff;  // makes a NaN in every dtype

// memset, by threads `thread` of `num_threads`.
__device__ inline void fill(void* start, int64_t bytes, uint8_t byte, int thread, int num_threads) {
  if (start == nullptr) return;
  uint8_t* begin = static_cast<uint8_t*>(start);
  const int64_t head = min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(begin) % 16));
  const int64_t num_vectors = (bytes - head) / 16, tail = head + 16 * num_vectors;
  const uint32_t bits = byte * 0x01010101u;
#pragma unroll 1
  for (int64_t i = thread; i < num_vectors; i += num_threads) {
    reinterpret_cast<uint4*>(begin + head)[i] = {bits, bits, bits, bits};
  }
  if (thread < head) begin[thread] = byte;
  if (tail + thread < bytes) begin[tail + thread] = byte;
}

}  // namespace ep
