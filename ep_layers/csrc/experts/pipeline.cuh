// A block's shared memory, and the two rings in it: operands, and the tiles that were drawn.
#pragma once

#include "tiles.cuh"

namespace ep::experts {

constexpr int kStages = 4;
constexpr int kBoxBytes = kBox * kBox * 2;
constexpr int kBoxesOfB = kTileColumns / kBox;
constexpr int kStageBytes = (2 + kBoxesOfB) * kBoxBytes;
constexpr int kLoaderWarps = 4;
constexpr int kGatherThreads = 64;
constexpr int kMultiplierWarps = 8;
constexpr int kStagingPitch = 2 * kTileColumns + 16;  // the padding spreads rows over the banks
constexpr int kStagingBytes = 8 * kStagingPitch;      // of one warp

// The ring of tiles needs no barrier for its free slots. Tile n + 1 is posted only once a step of
// tile n has a stage. Every tile has a step, so by then the whole cluster has begun tile
// n - kStages, and has read the slot that is reused.
constexpr int kTileSlots = 8;
static_assert(kTileSlots > kStages);

struct Shared {
  char stages[kStages][kStageBytes];  // two boxes of a, then those of b
  uint4 tiles[kTileSlots];
  uint64_t posted[kTileSlots];
  uint64_t asked[1];        // the next tile is wanted
  uint64_t full[kStages];   // this block's copy of the operands has landed
  uint64_t empty[kStages];  // no warp of the cluster still reads its copy
  alignas(128) char staging[kMultiplierWarps][kStagingBytes];  // fp8_memory.cuh runs past its end
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ inline uint32_t shared_base() {
  extern __shared__ __align__(1024) char gemm_memory[];
  return shared_address(gemm_memory);
}

#define EP_SHARED(field, i) \
  (shared_base() + offsetof(Shared, field) + (i) * sizeof(Shared::field[0]))

// A thread's position in the ring of operands.
class Stage {
 public:
  __device__ uint32_t index() const { return count_ % kStages; }
  __device__ uint32_t a(int box) const { return EP_SHARED(stages, index()) + box * kBoxBytes; }
  __device__ uint32_t b(int box) const { return a(2 + box); }
  __device__ uint32_t full() const { return EP_SHARED(full, index()); }
  __device__ void wait_until_full() const { wait_barrier(full(), parity()); }
  __device__ void wait_until_empty() const { wait_barrier(EP_SHARED(empty, index()), !parity()); }
  __device__ void advance() { ++count_; }

  // A multiplying warp tells every block of the cluster that it has read the stage before this one.
  __device__ void release_previous(bool condition = true) const {
    const uint32_t first = in_block(EP_SHARED(empty, 0), lane_idx() % 2);
    arrive(first + (count_ - 1) % kStages * 8, condition && lane_idx() < cluster_size());
  }

 private:
  __device__ uint32_t parity() const { return count_ / kStages % 2; }

  uint32_t count_ = 0;
};

// A warp's position in the ring of tiles.
template <Gemm kGemm>
class TileQueue {
 public:
  // One thread of the cluster's first block calls this once for each tile that it takes.
  __device__ void ask() const { arrive(EP_SHARED(asked, 0)); }

  // These two are for the warp that draws. Lane r writes to block r.
  __device__ void wait_until_asked() { wait_barrier(EP_SHARED(asked, 0), count_++ % 2); }
  __device__ void post(Tile<kGemm> tile) const {
    const uint4 words = make_uint4(tile.expert, tile.start, tile.end, tile.place);
    const int rank = lane_idx();
    if (rank == 0) {
      store_shared(slot(), words);
      arrive(barrier());
    } else if (rank < cluster_size()) {
      arrive_expecting(in_block(barrier(), rank), sizeof(words));
      send(in_block(slot(), rank), words, in_block(barrier(), rank));
    }
    __syncwarp();
  }

  __device__ Tile<kGemm> take() {
    wait_barrier_in_cluster(barrier(), count_ / kTileSlots % 2);
    const uint4 words = load_shared(slot());
    ++count_;
    return {uniform(words.x), uniform(words.y), uniform(words.z), uniform(words.w)};
  }

 private:
  __device__ uint32_t slot() const { return EP_SHARED(tiles, count_ % kTileSlots); }
  __device__ uint32_t barrier() const { return EP_SHARED(posted, count_ % kTileSlots); }

  uint32_t count_ = 0;
};

__device__ inline uint32_t staging_of(int warp) { return EP_SHARED(staging, warp); }

// All threads call this. Afterwards any block of the cluster may use any other's barriers.
// A stage is full after its TMA loads and `num_copying` further threads.
__device__ inline void init_barriers(int num_copying) {
  const int i = threadIdx.x;
  if (i == 0) init_barrier(EP_SHARED(asked, 0), 1);
  if (i < kTileSlots) init_barrier(EP_SHARED(posted, i), 1);
  if (i < kStages) {
    init_barrier(EP_SHARED(full, i), 1 + num_copying);
    init_barrier(EP_SHARED(empty, i), kMultiplierWarps * cluster_size());
  }
  fence_proxy_shared();
  cluster_sync();
}

#undef EP_SHARED

}  // namespace ep::experts
