// The kernels' side of probe.h.
#pragma once

#include "probe.h"
#include "ptx.cuh"

namespace ep {

// For one warp: one time in eight, sleeps for up to `max_ns`.
__device__ inline void delay_at_random(int max_ns) {
  if (max_ns == 0) return;
  const uint32_t seed = clock() + 977 * blockIdx.x + threadIdx.x;
  const uint32_t bits = __shfl_sync(kAllLanes, seed * 2654435761u >> 8, 0);
  if (bits >> 21 == 0) __nanosleep(bits % max_ns);
}

__device__ inline uint64_t time_for(const LinkTimeline* timeline) {
  return timeline ? now_ns() : 0;
}

// For one warp: marks the time from `since` on, if any lane's access `is_remote`.
__device__ inline void mark_busy(LinkTimeline* timeline, uint64_t since, bool is_remote) {
  if (timeline == nullptr || !__any_sync(kAllLanes, is_remote)) return;
  const uint64_t last = now_ns() / LinkTimeline::kBinNs;
#pragma unroll 1
  for (uint64_t bin = since / LinkTimeline::kBinNs + lane_idx(); bin <= last; bin += 32) {
    timeline->busy[bin % LinkTimeline::kNumBins] = 1;
  }
}

}  // namespace ep
