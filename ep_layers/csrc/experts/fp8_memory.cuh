// What the FP8 GEMMs keep in place of Shared::staging: their own staging, and each stage's scales.
#pragma once

#include "activations.cuh"
#include "fp8_instructions.cuh"
#include "pipeline.cuh"

namespace ep::experts {

// Staging is eight planes, which begin on different banks. Each has 512 bytes for each warp.
constexpr int kPlaneShare = 2 * kTileColumns;
constexpr int kPlanePitch = kMultiplierWarps * kPlaneShare + 16;

// A step's scales, where the sum runs along the rows.
struct RowScales {
  float rows[kMultiplierWarps][8][2];  // a warp's rows r and r + 8
  float halves[2];                     // of b
};

// A step's scales in a weight gradient. Each row's products are to be multiplied by `common`, and
// divided by a power of two.
struct CommonScale {
  uint4 shifts[kScaleBlock / 32]
              [4];  // for each byte that StepsOverRows loads in a slice, by lane % 4
  float common;
};

constexpr int kScalesBytes = round_up<int>(sizeof(RowScales), 16);
static_assert(sizeof(CommonScale) <= kScalesBytes);
static_assert(offsetof(Shared, staging) + 8 * kPlanePitch + kStages * kScalesBytes <=
              kFp8SharedBytes);

__device__ inline uint32_t planes_of(int warp) { return staging_of(0) + warp * kPlaneShare; }

__device__ inline uint32_t scales_of(Stage stage) {
  return staging_of(0) + 8 * kPlanePitch + stage.index() * kScalesBytes;
}

// Eight of a warp's rows of sums, rounded to bfloat16.
struct RoundedRows {
  uint32_t pairs[32];

  RoundedRows() = default;

  __device__ __forceinline__ RoundedRows(const Accumulator& sums, int half) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float* pair = sums.values + 4 * i + 2 * half;
      pairs[i] = pack_pair<nv_bfloat16>(pair[0], pair[1]);
    }
  }
};

// Puts row r of RoundedRows::pairs in plane r.
__device__ __forceinline__ void stage_rows(uint32_t planes, const uint32_t* pairs) {
  const uint32_t first = planes + lane_idx() % 8 * kPlanePitch + lane_idx() / 8 * 16;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) store_matrices<false>(first + i * 64, pairs + 4 * i);
  __syncwarp();
}

}  // namespace ep::experts
