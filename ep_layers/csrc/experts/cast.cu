// The kernels of cast.h.
#include <cfloat>

#include "../host.h"
#include "cast.h"
#include "fp8_scale.cuh"

namespace ep::experts {
namespace {

constexpr int kAcross = kScaleBlock / 8;  // threads
constexpr int kCastThreads = kAcross * kAcross;

// A block of threads casts a block of a matrix, and each thread 8 × 8 of its values.
__global__ void __launch_bounds__(kCastThreads, 3) cast_blocks(const CastArgs args) {
  __shared__ uint32_t largest_of_warps[kCastThreads / 32];
  __shared__ uint2 columns[kScaleBlock][kAcross];
  const int x = threadIdx.x % kAcross, y = threadIdx.x / kAcross;
  const int wide = args.columns / kScaleBlock, high = args.rows / kScaleBlock;
  const int block_column = blockIdx.x % wide, block_row = blockIdx.x / wide % high;
  const int64_t expert = blockIdx.x / wide / high, matrix = expert * args.rows * args.columns;
  const int64_t top = block_row * kScaleBlock, left = block_column * kScaleBlock;
  const int64_t first = (top + 8 * y) * args.columns + left + 8 * x;
  const uint4* source = static_cast<const uint4*>(args.source) +
                        (args.table ? args.table[expert] : matrix / 8) + first / 8;

  uint4 vectors[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) vectors[i] = __ldcs(source + i * (args.columns / 8));
  uint32_t largest = 0;  // compared as bits, so that a NaN wins
#pragma unroll
  for (const uint4& vector : vectors) {
    for (uint32_t pair : {vector.x, vector.y, vector.z, vector.w}) {
      largest = __vmaxu2(largest, pair & 0x7fff7fff);
    }
  }
  largest = __reduce_max_sync(kAllLanes, max(largest << 16, largest & 0xffff0000));
  if (lane_idx() == 0) largest_of_warps[warp_idx()] = largest;
  __syncthreads();
#pragma unroll
  for (uint32_t other : largest_of_warps) largest = max(largest, other);
  const float scale = larger(__fdiv_rn(__uint_as_float(largest), 448), FLT_MIN);
  const float inverse = __frcp_rn(scale);
  if (threadIdx.x == 0 && args.values) args.scales[blockIdx.x] = scale;

  uint32_t words[8][2];
  char* values = static_cast<char*>(args.values) + matrix + first;
#pragma unroll
  for (int i = 0; i < 8; ++i, values += args.columns) {
    Eight<nv_bfloat16> row(vectors[i]);
#pragma unroll
    for (float& value : row.values) value *= inverse;
    words[i][0] = cast_four(row[0], row[1], row[2], row[3]);
    words[i][1] = cast_four(row[4], row[5], row[6], row[7]);
    store_if(args.values, values, uint2{words[i][0], words[i][1]});
  }
  if (!args.transposed_values) return;

  if (threadIdx.x == 0) {
    args.transposed_scales[(expert * wide + block_column) * high + block_row] = scale;
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    // Byte j of four rows. Neighbouring columns share their first two permutations.
    const auto of_rows = [&](int i) {
      const uint32_t pairs = j % 4 < 2 ? 0x5140 : 0x7362;
      return __byte_perm(__byte_perm(words[i][j / 4], words[i + 1][j / 4], pairs),
                         __byte_perm(words[i + 2][j / 4], words[i + 3][j / 4], pairs),
                         j % 2 ? 0x7632 : 0x5410);
    };
    columns[8 * x + j][y ^ x] = {of_rows(0), of_rows(4)};  // the exchange spreads the banks
  }
  __syncthreads();
  values = static_cast<char*>(args.transposed_values) + matrix + (left + 8 * y) * args.rows + top;
#pragma unroll
  for (int j = 0; j < 8; ++j, values += args.rows) {
    reinterpret_cast<uint2*>(values)[x] = columns[8 * y + j][x ^ y];
  }
}

constexpr int kVectorsPerThread = 4;

__global__ void __launch_bounds__(kCastThreads) cast_tokens(const TokenCastArgs args) {
  const int64_t first = int64_t{blockIdx.x} * kVectorsPerThread * kCastThreads + threadIdx.x;
  const int64_t end = args.num_blocks * kAcross;
  uint4 vectors[kVectorsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t index = first + i * kCastThreads;
    if (index < end) vectors[i] = __ldcs(static_cast<const uint4*>(args.source) + index);
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t index = first + i * kCastThreads;
    Values values(vectors[i]);
    store_cast(index < end, values, Scale(find_largest(values).in_half), args.values, args.scales,
               8 * index);
  }
}

__global__ void __launch_bounds__(kSampleWords) sample_weights(const SampleArgs args) {
  const int64_t step = (blockIdx.x == 0 ? args.up_words : args.down_words) / kSampleWords;
  const uint32_t word = (blockIdx.x == 0 ? args.up : args.down)[threadIdx.x * step];
  uint32_t& kept = args.sample[blockIdx.x * kSampleWords + threadIdx.x];
  if (!args.has_changed) {
    kept = word;
  } else if (kept != word) {
    *args.has_changed = 1;
  }
}

template <typename Args>
void launch(void (*kernel)(Args), int blocks, int threads, const Args& args, int device,
            uintptr_t stream) {
  DeviceGuard guard(device);
  kernel<<<blocks, threads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(args);
  check(cudaGetLastError(), "kernel launch");
}

}  // namespace

std::array<const void*, 3> cast_kernels() {
  return {reinterpret_cast<const void*>(cast_blocks), reinterpret_cast<const void*>(cast_tokens),
          reinterpret_cast<const void*>(sample_weights)};
}

void launch_cast(const CastArgs& args, int device, uintptr_t stream) {
  const int blocks = args.num_experts * (args.rows / kScaleBlock) * (args.columns / kScaleBlock);
  launch(cast_blocks, blocks, kCastThreads, args, device, stream);
}

void launch_token_cast(const TokenCastArgs& args, int device, uintptr_t stream) {
  constexpr int kShare = kVectorsPerThread * kCastThreads / kAcross;
  launch(cast_tokens, (args.num_blocks + kShare - 1) / kShare, kCastThreads, args, device, stream);
}

void launch_sample(const SampleArgs& args, int device, uintptr_t stream) {
  launch(sample_weights, 2, kSampleWords, args, device, stream);
}

}  // namespace ep::experts
