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

}  // namespace ep
