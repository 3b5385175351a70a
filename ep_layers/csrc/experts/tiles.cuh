// What a tile is, and the order in which clusters draw the tiles.
//
// A cluster's tile has 256 columns and one box of 64 rows for each of its multiplying warpgroups.
// The boxes go to the blocks in turn, so a tile that is half full takes half the time. In a weight
// gradient a block's boxes are adjacent instead, so that one address serves both in a gather.
#pragma once

#include "../common/groups.h"
#include "gemm.h"
#include "hopper.cuh"

namespace ep::experts {

template <Gemm kGemm>
constexpr bool kIsWeightGrad = kGemm == kWeightGrad || kGemm == kTransposedWeightGrad;

__device__ inline bool is_gated(const Problem& problem) {
  return problem.activation != kSquaredRelu;
}

// How far one tile is from the next in the columns of `out`.
template <Gemm kGemm>
__device__ int column_pitch(const Problem& problem) {
  return kGemm == kUp && is_gated(problem) ? kTileColumns / 2 : kTileColumns;
}

// In kUp, how far the accumulator's second half is from its first in a row of pre-activations.
__device__ inline int second_half(const Problem& problem) {
  return is_gated(problem) ? problem.width : kTileColumns / 2;
}

// An expert's matrix in the result of a weight gradient.
template <typename T>
__device__ T* weight_grad_of(const Problem& problem, int64_t expert, const int& width) {
  const int64_t size = int64_t{problem.a_columns} * width;
  return static_cast<T*>(problem.out) +
         (problem.table ? problem.table[expert] * (16 / sizeof(T)) : expert * size);
}

// Of a Factor: the bundle that begins with this row of this segment.
__device__ inline int bundle_of(int row, int segment) { return row / kBundleRows + segment; }

template <Gemm kGemm>
struct Tile {
  int expert;  // -1: no tile is left
  int start;   // of the tile's rows, or in a weight gradient of the segment
  int end;     // of the segment
  int place;   // the column tile, and above bit 16 a weight gradient's row tile or else the group

  __device__ int column_tile() const { return place & 0xffff; }
  __device__ int group() const { return place >> 16; }
  __device__ int column(const Problem& problem) const {
    return column_tile() * column_pitch<kGemm>(problem);
  }

  // Where this block's box 0 or 1 begins in the accumulator's rows, and where those rows end.
  __device__ int top(int box) const {
    if (!kIsWeightGrad<kGemm>) return start + (box * cluster_size() + cluster_rank()) * kBox;
    return (((place >> 16) * cluster_size() + cluster_rank()) * 2 + box) * kBox;
  }
  __device__ int bottom(const Problem& problem) const {
    return kIsWeightGrad<kGemm> ? problem.a_columns : end;
  }

  // An empty segment takes one step, on zeros.
  __device__ int num_main_steps(const Problem& problem) const {
    return max(ceil_div(kIsWeightGrad<kGemm> ? end - start : problem.a_columns, kBox), 1);
  }
  // Those of the thin pair come last.
  __device__ int num_steps(const Problem& problem) const {
    return num_main_steps(problem) + (kIsWeightGrad<kGemm> ? 0 : ceil_div(problem.rank, kBox));
  }
};

// Tiles are numbered expert by expert. An expert's row tiles form bands, and a band is numbered
// column by column, so that clusters that run together read the same rows and weights.
//
// One warp of each cluster has a Schedule. Its numbers only grow, so it keeps a window of 32
// experts, one in each lane, and moves that forward.
template <Gemm kGemm>
class Schedule {
 public:
  __device__ explicit Schedule(const Problem& problem) : problem_(problem) {}

  __device__ int last_number() const { return number_; }

  __device__ Tile<kGemm> draw() {
    const int number = number_ =
        uniform(lane_idx() == 0 ? atomicInc(problem_.counter, 0x7fffffff) : 0);
    const int column_tiles = ceil_div(problem_.width, column_pitch<kGemm>(problem_));
    uint32_t later;
    while ((later = __ballot_sync(kAllLanes, number < tiles_end_)) == 0) {
      const int earlier = __shfl_sync(kAllLanes, tiles_end_, 31);
      window_ += 32;
      if (window_ >= kPasses * problem_.num_experts) {
        // Each cluster draws one number too many, so the last of those ends the counter's use.
        const int last = earlier + gridDim.x / cluster_size() - 1;
        if (number == last && lane_idx() == 0) *problem_.counter = 0;
        return {-1};
      }
      read_expert(window_ + lane_idx());
      tiles_end_ = earlier + inclusive_sum(row_tiles_ * column_tiles);
    }
    const int lane = __ffs(later) - 1;
    const auto of_expert = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
    const uint32_t row_tiles = of_expert(row_tiles_);
    const uint32_t own = number - (of_expert(tiles_end_) - row_tiles * column_tiles);
    const uint32_t most = kBandRows / tile_rows();
    const uint32_t band = ceil_div(row_tiles, ceil_div(row_tiles, most));
    const uint32_t top = own / (band * column_tiles) * band;
    const uint32_t height = min(band, row_tiles - top), in_band = own - top * column_tiles;
    const int row_tile = top + in_band % height, column_tile = in_band / height;
    Tile<kGemm> tile = {expert_of(window_ + lane), of_expert(start_), of_expert(end_), column_tile};
    if (kIsWeightGrad<kGemm>) {
      tile.place |= row_tile << 16;
    } else {
      tile.start += row_tile * tile_rows();
      if (kGemm == kDown) tile.place |= tile.expert / experts_per_group(problem_.num_experts) << 16;
    }
    return tile;
  }

 private:
  static constexpr int kBandRows = 2048;
  // A weight gradient's tile takes as long as its segment is, so a first pass takes the long ones.
  static constexpr int kPasses = kIsWeightGrad<kGemm> ? 2 : 1;

  __device__ static int tile_rows() { return 2 * kBox * cluster_size(); }

  __device__ int expert_of(int position) const {
    return position < problem_.num_experts ? position : position - problem_.num_experts;
  }

  __device__ void read_expert(int position) {
    const int num_experts = problem_.num_experts, expert = expert_of(position);
    row_tiles_ = 0;
    if (position >= kPasses * num_experts) return;
    const int first = kIsWeightGrad<kGemm> ? problem_.first_segment : 0;
    start_ = first + expert > 0 ? problem_.offsets[first + expert - 1] : 0;
    end_ = problem_.offsets[first + expert];
    const int length = end_ - start_;
    if (kIsWeightGrad<kGemm>) {
      const int count = first + num_experts, total = problem_.offsets[count - 1];
      const bool is_long = length / 2 > total / count;
      const bool skips_empty = problem_.accumulates || (first > 0 && total > 0);
      const bool is_left_out = length > problem_.longest || (length == 0 && skips_empty);
      if (is_long == (position < num_experts) && !is_left_out) {
        row_tiles_ = ceil_div(problem_.a_columns, tile_rows());
      }
    } else {
      row_tiles_ = ceil_div(length, tile_rows());
    }
  }

  const Problem& problem_;
  int window_ = -32, number_ = 0;
  int start_ = 0, end_ = 0, row_tiles_ = 0, tiles_end_ = 0;  // of this lane's expert
};

}  // namespace ep::experts
