// What becomes of a warp's 16 × 256 sums in a weight gradient that is kept in float32.
//
// Unrounded, they fit nowhere but in the accumulator. So they leave it for global memory at once,
// with no pieces, while the loader fills the stages for the next tile. The lanes of one instruction
// cover whole sectors of 32 bytes, also where the result is transposed.
#pragma once

#include "pipeline.cuh"

namespace ep::experts {

template <Gemm kGemm>
class WideEpilogue {
 public:
  static constexpr int kPieces = 0;

  __device__ WideEpilogue(const Problem& problem, int warp) : problem_(problem), warp_(warp) {}

  __device__ bool is_pending() const { return false; }
  __device__ void run_piece() {}

  // Brings what will be added to into the L2 cache, a few steps before the sums are complete.
  __device__ __forceinline__ void prefetch(Tile<kGemm> tile) const {
    constexpr int kApart = kTransposes ? 1 : 32;  // the columns that share a line of the cache
    const int row = top(tile) + (kTransposes ? 0 : lane_idx() / 2);
    const int first = tile.column(problem_) + (kTransposes ? lane_idx() : lane_idx() % 2 * kApart);
    const float* matrix = matrix_of(tile);
#pragma unroll
    for (int i = 0; i < kTileColumns; i += kTransposes ? 32 : 2 * kApart) {
      const bool exists = row < problem_.a_columns && first + i < problem_.width;
      prefetch_to_l2(matrix + (exists ? place(row, first + i) : 0));
    }
  }

  __device__ __forceinline__ void locate(Tile<kGemm> tile) {
    const int row = top(tile) + lane_idx() / 4, column = tile.column(problem_) + lane_idx() % 4 * 2;
    out_ = matrix_of(tile) + place(row, column);
    rows_left_ = problem_.a_columns - row, columns_left_ = problem_.width - column;
  }

  __device__ __forceinline__ void take(const Accumulator& sums) const {
    problem_.accumulates ? write<true>(sums) : write<false>(sums);
  }

 private:
  static constexpr bool kTransposes = kGemm == kTransposedWeightGrad;

  __device__ int top(Tile<kGemm> tile) const { return tile.top(warp_ / 4) + warp_ % 4 * 16; }
  __device__ float* matrix_of(Tile<kGemm> tile) const {
    return weight_grad_of<float>(problem_, tile.expert, problem_.width);
  }
  // Of the sum with this row and column, in its expert's matrix.
  __device__ int64_t place(int64_t row, int64_t column) const {
    return kTransposes ? column * problem_.a_columns + row : row * problem_.width + column;
  }

  template <bool kAdds>
  __device__ __forceinline__ void write(const Accumulator& sums) const {
    float* out = out_;
#pragma unroll
    for (int j = 0; j < kTileColumns / 8; ++j, out += place(0, 8)) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const bool exists = 8 * j < columns_left_ && 8 * h < rows_left_;
        const float low = sums.values[4 * j + 2 * h], high = sums.values[4 * j + 2 * h + 1];
        if constexpr (kTransposes) {
          write_if<kAdds>(exists, out + place(8 * h, 0), low);
          write_if<kAdds>(exists, out + place(8 * h, 1), high);
        } else {
          write_if<kAdds>(exists, out + place(8 * h, 0), low, high);
        }
      }
    }
  }

  const Problem& problem_;
  const int warp_;
  float* out_ = nullptr;  // of this lane's first sum
  int rows_left_ = 0, columns_left_ = 0;
};

}  // namespace ep::experts
