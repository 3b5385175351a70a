// The groups of local experts by which a transfer and a GEMM follow each other.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace ep {

// Each warp reports once for each group, so more groups would slow both kernels.
constexpr int kNumGroups = 16;

__host__ __device__ constexpr int experts_per_group(int num_local_experts) {
  return (num_local_experts + kNumGroups - 1) / kNumGroups;
}

// A GEMM counts a row as finished once for each tile of this many columns.
constexpr int kCountedColumns = 256;

}  // namespace ep
