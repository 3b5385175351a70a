// How a GEMM runs beside the dispatch that brings its rows, or the combine that takes its results.
//
// All three are on one stream, and the later kernel starts by programmatic dependent launch: only
// once every block of the earlier one is running or has ended. Waits go only from the later kernel
// to the earlier, which by then needs nothing from another rank. So they need no deadline, and the
// result is the same if the GPU runs the two in turn.
#pragma once

#include "../common/groups.h"
#include "../common/probe.cuh"
#include "tiles.cuh"

namespace ep::experts {

static_assert(kCountedColumns == kTileColumns);

template <Gemm kGemm>
constexpr bool kMayFollow = kGemm == kUp || kGemm == kDownBackward;
template <Gemm kGemm>
constexpr bool kMayLead = kGemm == kDown;

// For the warp that draws the tiles. No other warp touches global memory before it has a tile.
class LandedGroups {
 public:
  __device__ explicit LandedGroups(const Problem& problem) : problem_(problem) {}

  // If the dispatch has ended, another kernel may have come between the two.
  __device__ void wait_for_plan() {
    if (!problem_.landed) return;
    if (__any_sync(kAllLanes, load_acquire_gpu(problem_.landed + kNumGroups))) {
      follow_previous_kernel();
    }
    wait_for(0);
  }

  // A row comes with the first of its token's experts, so the earlier groups count too.
  __device__ void wait_for(int expert) {
    if (!problem_.landed) return;
    const int last = expert / experts_per_group(problem_.num_experts);
    if (last < num_landed_) return;
    const uint32_t* flag = problem_.landed + min(lane_idx(), last);
    while (!__all_sync(kAllLanes, load_acquire_gpu(flag))) __nanosleep(256);
    __syncwarp();
    num_landed_ = last + 1;
  }

 private:
  const Problem& problem_;
  int num_landed_ = 0;
};

// For the same warp: decides whether its cluster ends early, to leave its SMs to the combine.
//
// The cluster that draws tile 0 stays to the end. The combine cannot start while a cluster has yet
// to, and should then find its SMs free. So in the grid's last quarter, one that starts late ends
// too.
class Yielding {
 public:
  __device__ explicit Yielding(const Problem& problem) : problem_(problem) {}

  // Whether this tile, with this number, is the cluster's last.
  template <Gemm kGemm>
  __device__ bool ends_with(Tile<kGemm> tile, int number) {
    if (first_number_ < 0) first_number_ = number;
    if (problem_.num_yielding == 0 || first_number_ == 0) return false;
    const bool is_late =
        first_number_ >= gridDim.x / cluster_size() && 4 * blockIdx.x >= 3 * gridDim.x;
    return (is_late || first_number_ <= problem_.num_yielding) &&
           tile.start >= problem_.yields_from * uniform(problem_.offsets[problem_.num_experts - 1]);
  }

 private:
  const Problem& problem_;
  int first_number_ = -1;
};

// For a multiplying warp: counts the rows that it has stored, once for each group of experts.
class FinishedRows {
 public:
  __device__ FinishedRows(const Problem& problem, int warp) : problem_(problem), warp_(warp) {}

  // Call it for every tile, and for the end, once all earlier tiles' results have been stored.
  template <Gemm kGemm>
  __device__ __forceinline__ void move_to(Tile<kGemm> tile) {
    if (!kMayLead<kGemm> || !problem_.finished) return;
    const int group = tile.expert < 0 ? -1 : tile.group();
    if (group != group_) {
      __syncwarp();
      fence_gpu();
      add_relaxed_if(count_ > 0 && lane_idx() == 0, problem_.finished + group_, count_);
      group_ = group, count_ = 0;
    }
    count_ += min(max(tile.end - tile.top(warp_ / 4) - warp_ % 4 * 16, 0), 16);
  }

 private:
  const Problem& problem_;
  const int warp_;
  int group_ = 0, count_ = 0;
};

}  // namespace ep::experts
