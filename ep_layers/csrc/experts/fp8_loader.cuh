// The loading warpgroup of the FP8 GEMMs. It differs from loader.cuh in that warps 1 and 2 bring
// the scales, besides the rows if those are gathered.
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

// The row of `a` that is the operand's `row`. Past the segment's end it is the last one again, and
// an aborted dispatch leaves indices of -1.
__device__ inline uint32_t source_of(const Problem& problem, int row, int end) {
  return max(problem.row_index[min(row, end - 1)], 0);
}

// Each eight lanes copy 128 bytes of a row. Their member `holder` has its `distance`, in vectors.
__device__ inline void copy_row(uint32_t place, const uint4* first, uint32_t distance, int holder,
                                bool reads = true) {
  copy_async(place, vector_at(first, __shfl_sync(kAllLanes, distance, holder, 8)), reads);
}

// A warp takes the scales of one box's rows. Past the segment's end and b's they are zero. It
// gathers as loader.cuh does, but has no registers for whole addresses.
template <Gemm kGemm, bool kGathers, bool kLends>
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
    const auto scales_of_row = [&](int row, bool exists) {
      const int64_t source = kGathers ? source_of(problem, row, tile.end) : exists ? row : 0;
      return fp8.a_scales + source * num_steps;
    };
    const float *low = scales_of_row(row, has_low), *high = scales_of_row(row + 8, has_high);
    const uint4* first = static_cast<const uint4*>(problem.a) + lane % 8;
    uint32_t distances[2];  // between them, eight lanes have those of the 16 rows that they copy
#pragma unroll
    for (int i = 0; i < 2 * kGathers; ++i) {
      const int own_row = tile.top(box) + 32 * i + lane % 8 * 4 + lane / 8;
      distances[i] = source_of(problem, own_row, tile.end) * (problem.a_columns / 8);
    }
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
      if (kGathers && tile.top(box) < tile.end) {
#pragma unroll
        for (int i = 0; i < kBox / 4; ++i) {
          copy_row(stage.a(box) + place_in_box(i), first, distances[i / 8], i % 8);
        }
        move_on(first, kScaleBlock);
      }
      arrive_after_copies(stage.full());
    }
    if constexpr (kLends) {
      stage.wait_until_empty();
      arrive_after_copies(stage.full());
      stage.advance();
    }
  }
}

// In a weight gradient, a stage has 128 rows of the block's 128 columns of a, and then for each
// half of the tile's columns eight bundles of b. Each block fetches its share of those for all.
template <Gemm kGemm, int kClusterSize, bool kLends>
__device__ void load_factors(const GemmArgs& args) {
  constexpr int kShare = 2 / kClusterSize, kBundles = kScaleBlock / kBundleRows;
  const Problem& problem = args.problem;
  TileQueue<kGemm> queue;
  Stage stage;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0;) {
    const int num_steps = num_fp8_steps(problem, tile), top = tile.top(0);
    const int boxes = top < problem.a_columns && !problem.row_index ? 2 : 0;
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
    if constexpr (kLends) pass_on_empty(stage);
  }
}

// Writes a stage's CommonScale, from the products of the two scales of this lane's four rows.
__device__ __forceinline__ void write_common_scale(Stage stage, const float (&products)[4]) {
  const int lane = lane_idx();
  uint32_t common = 0, shifts = 0;  // compared as bits, so that a NaN wins
#pragma unroll
  for (float product : products) common = max(common, __float_as_uint(product));
  common = __reduce_max_sync(kAllLanes, common);
  // A shift stands where an e4m3 value has its exponent, and one of 16 leaves nothing.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    shifts |= min((common - __float_as_uint(products[i])) >> 23, 16u) << (8 * i + 3);
  }
  const uint32_t own = scales_of(stage) + lane / 8 * 64 + lane % 4 * 16 + lane / 4 % 2 * 8;
  const uint32_t first_pair = lane % 4 < 2 ? 0x1100 : 0x3322;
  store_shared(own, pick_bytes(shifts, 0, first_pair));
  store_shared(own + 4, pick_bytes(shifts, 0, first_pair ^ 0x2222));
  if (lane == 0) store_shared(scales_of(stage) + offsetof(CommonScale, common), common);
}

// Gathers a step of a weight gradient, into the swizzle that TMA would give it. Lane l has the
// sources of rows 4l to 4l + 3. Unrolled, this would be put off until the scales have been loaded.
__device__ __forceinline__ void gather_step(Stage stage, const uint4* first, uint32_t pitch,
                                            uint4 sources, bool reads) {
  const uint32_t own = stage.a(0) + lane_idx() / 8 * 32 * 128 + lane_idx() % 8 * 16;
#pragma unroll 1
  for (int i = 0; i < 4; ++i, sources = {sources.y, sources.z, sources.w}) {
    const uint32_t place = (own ^ i * 16) + i * 128;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      copy_row((place ^ j % 2 * 64) + j * 4 * 128, first, sources.x * pitch, j, reads);
    }
  }
}

// The two warps take a weight gradient's stages in turn, so that each has two steps' time for its
// loads. A gather's indices are read a turn early. What it repeats past a segment's end meets zeros
// in b, and an empty segment, which has no row to repeat, gathers zeros.
template <Gemm kGemm, bool kGathers, bool kLends>
__device__ void unify_scales(const Problem& problem, const Fp8Operands& fp8, int turn) {
  const int lane = lane_idx(), pitch = problem.a_columns / kScaleBlock;
  TileQueue<kGemm> queue;
  Stage stage;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0;) {
    const bool reads = tile.top(0) < problem.a_columns && tile.start < tile.end;
    const int end = reads ? tile.end : 0, top = reads ? tile.top(0) : 0;
    const int last = max(end - 1, 0);
    const uint32_t of_a = top / kScaleBlock, of_b = tile.column_tile() * uint32_t(problem.num_rows);
    const uint4* first = static_cast<const uint4*>(problem.a) + (top / 16 + lane % 8);
    int row = tile.start + 4 * lane + (stage.index() % 2 != turn) * kScaleBlock, next[4] = {};
    const auto read_indices = [&](int from) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (kGathers && reads) next[i] = problem.row_index[min(from + i, last)];
      }
    };
    read_indices(row);
#pragma unroll 1
    for (int left = num_fp8_steps(problem, tile) + kLends; left > 0; --left, stage.advance()) {
      if (stage.index() % 2 != turn) continue;
      uint32_t sources[4];
      float products[4], factors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sources[i] = kGathers ? max(next[i], 0) : min(row + i, last);
        products[i] = fp8.a_scales[of_a + sources[i] * pitch];
        factors[i] = fp8.b_scales[of_b + min(row + i, last)];
      }
      read_indices(row + 2 * kScaleBlock);
      stage.wait_until_empty();
      if constexpr (kGathers) {
        const uint4 four = {sources[0], sources[1], sources[2], sources[3]};
        if (left > kLends) gather_step(stage, first, problem.a_columns / 16, four, reads);
        arrive_after_copies(stage.full());
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) products[i] = row + i < end ? products[i] * factors[i] : 0;
      row += 2 * kScaleBlock;
      write_common_scale(stage, products);
      arrive(stage.full());
    }
  }
}

// The arrivals besides that of the thread which issues the TMA loads, for which a stage waits.
template <Gemm kGemm>
__device__ int num_scale_arrivals(const Problem& problem) {
  return kIsWeightGrad<kGemm> && !problem.row_index ? 32 : 64;
}

template <Gemm kGemm, bool kLends>
__device__ void run_fp8_loader(const Fp8GemmArgs& args, int warp) {
  const GemmArgs& gemm = args.gemm;
  const bool gathers = kGemm != kDown && gemm.problem.row_index;
  if (warp == 3) {
    if (cluster_rank() == 0) draw_tiles<kGemm>(gemm.problem);
  } else if constexpr (kIsWeightGrad<kGemm>) {
    if (warp > 0 && gathers)
      return unify_scales<kGemm, true, kLends>(gemm.problem, args.fp8, warp - 1);
    if (warp > 0) return unify_scales<kGemm, false, kLends>(gemm.problem, args.fp8, warp - 1);
    cluster_size() == 1 ? load_factors<kGemm, 1, kLends>(gemm)
                        : load_factors<kGemm, 2, kLends>(gemm);
  } else {
    if (warp > 0 && gathers)
      return copy_scales<kGemm, true, kLends>(gemm.problem, args.fp8, warp - 1);
    if (warp > 0) return copy_scales<kGemm, false, kLends>(gemm.problem, args.fp8, warp - 1);
    cluster_size() == 1 ? load_by_tma<kGemm, 1, true, kLends>(gemm)
                        : load_by_tma<kGemm, 2, true, kLends>(gemm);
  }
}

}  // namespace ep::experts
