// The loading warpgroup of the FP8 GEMMs. It differs from loader.cuh in that nothing is gathered,
// and warps 1 and 2 bring the scales.
#pragma once

#include "fp8_memory.cuh"
#include "loader.cuh"

namespace ep::experts {

// Where the sum runs along the rows, a step is 64 pairs of values, as in a 16-bit GEMM.
template <Gemm kGemm>
__device__ int num_fp8_steps(const Problem& problem, Tile<kGemm> tile) {
  return kIsWeightGrad<kGemm> ? max(ceil_div(tile.end - tile.start, kScaleBlock), 1)
                              : tile.num_main_steps(problem);
}

// A warp takes the scales of one box's rows. Past the segment's end and b's they are zero.
template <Gemm kGemm>
__device__ void copy_scales(const Problem& problem, const Fp8Operands& fp8, int box) {
  const int lane = lane_idx(), num_steps = problem.a_columns / kBox;
  const int num_blocks = (problem.width << (kGemm == kUp && is_gated(problem))) / kScaleBlock;
  const int apart = kGemm == kUp ? second_half(problem) : kTileColumns / 2;
  TileQueue<kGemm> queue;
  Stage stage;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0;) {
    const int row = tile.top(box) + lane / 8 * 16 + lane % 8;
    const int block = (tile.column(problem) + lane % 2 * apart) / kScaleBlock;
    const bool has_low = row < tile.end, has_high = row + 8 < tile.end;
    const bool has_block = block < num_blocks;
    const float* low = fp8.a_scales + int64_t{has_low ? row : 0} * num_steps;
    const float* high = low + (has_high ? 8 * num_steps : 0);
    const float* of_b =
        fp8.b_scales + (int64_t{tile.expert} * num_blocks + (has_block ? block : 0)) * num_steps;
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, stage.advance()) {
      const uint32_t pair = scales_of(stage) + (box * 32 + lane) * 8;
      stage.wait_until_empty();
      copy_float_async(pair, low++, has_low);
      copy_float_async(pair + 4, high++, has_high);
      if (box == 0 && lane < 2) {
        const uint32_t halves = scales_of(stage) + offsetof(RowScales, halves);
        copy_float_async(halves + lane * 4, of_b++, has_block);
      }
      arrive_after_copies(stage.full());
    }
  }
}

// In a weight gradient, a stage has 128 rows of the block's 128 columns of a, and then for each
// half of the tile's columns eight bundles of b. Each block fetches its share of those for all.
template <Gemm kGemm, int kClusterSize>
__device__ void load_factors(const GemmArgs& args) {
  constexpr int kShare = 2 / kClusterSize, kBundles = kScaleBlock / kBundleRows;
  const Problem& problem = args.problem;
  TileQueue<kGemm> queue;
  Stage stage;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0;) {
    const int num_steps = num_fp8_steps(problem, tile), top = tile.top(0);
    const int boxes = top < problem.a_columns ? 2 : 0;
    const int first = bundle_of(tile.start, problem.first_segment + tile.expert);
    const int end = first + ceil_div(tile.end - tile.start, kBundleRows);
    const int asking_step = cluster_rank() == 0 ? max(num_steps - kAskingLead, 0) : -1;
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, stage.advance()) {
      stage.wait_until_empty();
      if (elect_one()) {
        arrive_expecting(stage.full(), (boxes + kBoxesOfB) * kBoxBytes);
#pragma unroll
        for (int i = 0; i < kShare; ++i) {
          const int half = cluster_rank() * kShare + i;
          const int column = tile.column(problem) + half * (kTileColumns / 2);
          const int4 at = in_segment(first + step * kBundles, end, 2 * column);
          load_box<kClusterSize>(stage.b(2 * half), args.b_map, at, stage.full());
        }
#pragma unroll
        for (int box = 0; box < 2; ++box) {
          const int4 at = in_segment(tile.start + (2 * step + box) * kBox, tile.end, top / 2);
          if (box < boxes) load_box<1>(stage.a(box), args.a_map, at, stage.full());
        }
        if (step == asking_step) queue.ask();
      }
      __syncwarp();
    }
  }
}

// Works out a weight gradient's CommonScale. The two warps take the stages in turn, so that each
// has two steps' time for its loads.
template <Gemm kGemm>
__device__ void unify_scales(const Problem& problem, const Fp8Operands& fp8, int turn) {
  const int lane = lane_idx(), pitch = problem.a_columns / kScaleBlock;
  TileQueue<kGemm> queue;
  Stage stage;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0;) {
    const int end = tile.top(0) < problem.a_columns ? tile.end : 0;
    const float* of_a = fp8.a_scales + tile.top(0) / kScaleBlock;
    const float* of_b = fp8.b_scales + int64_t{tile.column_tile()} * problem.num_rows;
    int row = tile.start + 4 * lane;
#pragma unroll 1
    for (int left = num_fp8_steps(problem, tile); left > 0;
         --left, stage.advance(), row += kScaleBlock) {
      if (stage.index() % 2 != turn) continue;
      float first[4], second[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        first[i] = row + i < end ? of_a[int64_t{row + i} * pitch] : 0;
        second[i] = row + i < end ? of_b[row + i] : 0;
      }
      uint32_t scales[4], common = 0, shifts = 0;  // compared as bits, so that a NaN wins
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        common = max(common, scales[i] = __float_as_uint(first[i] * second[i]));
      }
      common = __reduce_max_sync(kAllLanes, common);
      // A shift stands where an e4m3 value has its exponent, and one of 16 leaves nothing.
#pragma unroll
      for (int i = 0; i < 4; ++i) shifts |= min((common - scales[i]) >> 23, 16u) << (8 * i + 3);
      const uint32_t own = scales_of(stage) + lane / 8 * 64 + lane % 4 * 16 + lane / 4 % 2 * 8;
      const uint32_t first_pair = lane % 4 < 2 ? 0x1100 : 0x3322;
      stage.wait_until_empty();
      store_shared(own, pick_bytes(shifts, 0, first_pair));
      store_shared(own + 4, pick_bytes(shifts, 0, first_pair ^ 0x2222));
      if (lane == 0) store_shared(scales_of(stage) + offsetof(CommonScale, common), common);
      arrive(stage.full());
    }
  }
}

// The threads besides the one that issues the TMA loads for which a stage waits.
template <Gemm kGemm>
constexpr int kScaleThreads = kIsWeightGrad<kGemm> ? 32 : 64;

template <Gemm kGemm>
__device__ void run_fp8_loader(const Fp8GemmArgs& args, int warp) {
  const GemmArgs& gemm = args.gemm;
  if (warp == 3) {
    if (cluster_rank() == 0) draw_tiles<kGemm>(gemm.problem);
  } else if constexpr (kIsWeightGrad<kGemm>) {
    if (warp > 0) return unify_scales<kGemm>(gemm.problem, args.fp8, warp - 1);
    cluster_size() == 1 ? load_factors<kGemm, 1>(gemm) : load_factors<kGemm, 2>(gemm);
  } else {
    if (warp > 0) return copy_scales<kGemm>(gemm.problem, args.fp8, warp - 1);
    cluster_size() == 1 ? load_by_tma<kGemm, 1, true>(gemm) : load_by_tma<kGemm, 2, true>(gemm);
  }
}

}  // namespace ep::experts
