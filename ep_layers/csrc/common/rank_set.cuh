// Sets of ranks in registers. Every index is a constant, which keeps them out of local memory.
#pragma once

#include "layout.cuh"
#include "ptx.cuh"

namespace ep {

__device__ inline RankSet only(int rank) {
  RankSet set;
#pragma unroll
  for (int w = 0; w < kMaxRanks / 32; ++w) set.words[w] = rank / 32 == w ? 1u << rank % 32 : 0;
  return set;
}

__device__ inline bool contains(const RankSet& set, int rank) {
  uint32_t word = 0;
#pragma unroll
  for (int w = 0; w < kMaxRanks / 32; ++w) word |= rank / 32 == w ? set.words[w] : 0;
  return word >> rank % 32 & 1;
}

// For one warp: adds every lane's rank, where it is not negative, to every lane's set.
__device__ inline void add_from_lanes(RankSet& set, int rank, int num_ranks) {
#pragma unroll
  for (int w = 0; w < kMaxRanks / 32; ++w) {
    if (32 * w >= num_ranks) break;
    set.words[w] |= __reduce_or_sync(kAllLanes, rank >= 0 && rank / 32 == w ? 1u << rank % 32 : 0);
  }
}

// For one warp: whether a lane's rank is one, is not that of an earlier lane, and is not in `seen`.
// `seen` carries the ranks from one call to the next, where there are `several`.
__device__ inline bool is_first_to(int rank, RankSet& seen, bool several, int num_ranks) {
  bool is_first = __ffs(__match_any_sync(kAllLanes, rank)) - 1 == lane_idx() && rank >= 0;
  if (several) {
    is_first = is_first && !contains(seen, rank);
    add_from_lanes(seen, rank, num_ranks);
  }
  return is_first;
}

}  // namespace ep
