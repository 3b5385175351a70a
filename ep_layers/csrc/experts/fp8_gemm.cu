// The experts' grouped GEMMs on blockwise FP8, with the tiles, rings and joins of gemm.cu.
//
// A step is 128 deep, as a scale is. The tensor cores sum FP8 products with few bits, so each half
// of a step's columns has an accumulator of its own, which is then scaled and added in float32.
// Meanwhile the other warpgroup has the tensor cores. That takes the registers in which gemm.cu
// holds the last tile, so here an epilogue runs at once.
#include "fp8_boxes.cuh"
#include "fp8_casts.cuh"
#include "fp8_gradients.cuh"
#include "fp8_loader.cuh"

namespace ep::experts {
namespace {

constexpr int kSlices = kScaleBlock / 32;  // the MMAs of one half of a step
constexpr int kPrefetchLead = 4;           // in steps

// The scales are for a lane's two rows.
__device__ __forceinline__ void promote(Accumulator& sums, int half, const Products& products,
                                        float2 scales) {
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    float& sum = sums.values[64 * half + i];
    sum = fmaf(products.values[i], i % 4 < 2 ? scales.x : scales.y, sum);
  }
}

// Both kinds of steps wait for the next stage and `prepare` for it while their last MMAs run. So
// little but the promotion stands between one MMA and the next.
//
// These are the steps whose sum runs along the rows of both operands.
class StepsAlongRows {
 public:
  __device__ explicit StepsAlongRows(int warp)
      : box_(warp / 4), own_scales_(keep((warp * 8 + lane_idx() / 4) * 8)) {}

  __device__ __forceinline__ void prepare(Stage stage) {
    stage.wait_until_full();
    a_ = describe_boxes(stage.a(box_)), b_ = describe_boxes(stage.b(0));
  }

  __device__ __forceinline__ void run(Accumulator& sums, Stage& stage, bool is_last) {
    Products products;
    start_half(products, 0);
    const uint2 of_a = load_shared_pair(scales_of(stage) + own_scales_);
    const uint2 of_b = load_shared_pair(scales_of(stage) + offsetof(RowScales, halves));
    const float2 first = scaled(of_a, of_b.x), second = scaled(of_a, of_b.y);
    wait_for_all_mmas(products);
    promote(sums, 0, products, first);
    start_half(products, 1);
    stage.advance();
    if (!is_last) prepare(stage);
    wait_for_all_mmas(products);
    stage.release_previous();
    promote(sums, 1, products, second);
  }

 private:
  __device__ static float2 scaled(uint2 pair, uint32_t bits) {
    const float scale = __uint_as_float(bits);
    return {__uint_as_float(pair.x) * scale, __uint_as_float(pair.y) * scale};
  }

  __device__ __forceinline__ void start_half(Products& products, int half) const {
    pin(products);
    begin_mmas();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      start_mma(products, a_ + 2 * i, b_ + half * (2 * kBoxBytes / 16) + 2 * i, i > 0);
    }
    commit_mmas();
  }

  const int box_;
  const uint32_t own_scales_;
  uint32_t a_, b_;
};

// Divides four e4m3 values by powers of two. What falls below the normal range is left with an
// error of at most the smallest normal value.
__device__ inline uint32_t shift_down(uint32_t values, uint32_t shifts) {
  const uint32_t lowered = (values | 0x80808080) - shifts;  // a byte's highest bit: it was enough
  return lowered & (values | 0x7f7f7f7f) & spread_highest_bits(lowered);
}

// The steps of a weight gradient. A warp reads its 16 columns of `a` into registers, as the rows of
// the first operand, and brings them to the step's common scale.
//
// A load transposes pairs of values, so a lane gets two columns of two rows, and two loads give it
// the four rows that it needs. Half of the lanes get those in the opposite order, which lets a load
// use all banks.
//
// Row 8h + r of the warp's sums is then its column 2r + h. With kSwaps, h is inverted from r = 4
// on, which lets the epilogue use all banks too.
template <bool kSwaps>
class StepsOverRows {
 public:
  __device__ explicit StepsOverRows(int warp) {
    const int matrix = lane_idx() / 8, i = lane_idx() % 8;
    const int row = matrix / 2 * 16 + i / 2 * 4 + (matrix % 2 ^ i / 4) * 2 + i % 2;
    own_row_ = keep(row * 128 + (warp ^ row % 8) * 16);
    own_shifts_ = keep(lane_idx() % 4 * sizeof(uint4));
    even_bytes_ =
        keep((lane_idx() % 4 < 2 ? 0x6420 : 0x2064) ^ (kSwaps && lane_idx() >= 16 ? 0x1111 : 0));
  }

  __device__ __forceinline__ void prepare(Stage stage) {
    stage.wait_until_full();
    rows_ = stage.a(0), scales_ = scales_of(stage), b_ = describe_bundles(stage.b(0));
#pragma unroll
    for (int i = 0; i < kEarly; ++i) early_[i] = read(i);
  }

  __device__ __forceinline__ void run(Accumulator& sums, Stage& stage, bool is_last) {
    Products products;
    uint4 a[kSlices];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) a[i] = arrange(early_[i]);
    start_slices(products, a, 0, kEarly);
#pragma unroll
    for (int i = kEarly; i < kSlices; ++i) a[i] = arrange(read(i));
    start_slices(products, a, kEarly, kSlices);
    commit_mmas();
    const float scale = load_shared_float(scales_ + offsetof(CommonScale, common));
    wait_for_all_mmas(products);
    promote(sums, 0, products, {scale, scale});
    start_slices(products, a, kSlices, 2 * kSlices);
    commit_mmas();
    stage.advance();
    if (!is_last) prepare(stage);
    wait_for_all_mmas(products);
#pragma unroll
    for (uint4& slice : a) pin(slice);  // the MMAs read these until now
    stage.release_previous();
    promote(sums, 1, products, {scale, scale});
  }

 private:
  static constexpr int kEarly = 3;  // the slices for which there are registers a step ahead

  __device__ __forceinline__ uint4 read(int slice) const {
    const uint4 pairs = load_transposed(rows_ + own_row_ + slice * 32 * 128);
    const uint4 shifts =
        load_shared(scales_ + own_shifts_ + slice * sizeof(CommonScale::shifts[0]));
    return {shift_down(pairs.x, shifts.x), shift_down(pairs.y, shifts.y),
            shift_down(pairs.z, shifts.z), shift_down(pairs.w, shifts.w)};
  }

  // This must not be part of `prepare`. ptxas would drop the copy of its results, and put them in
  // the very registers that the running MMAs still read.
  __device__ __forceinline__ uint4 arrange(uint4 pairs) const {
    const uint32_t odd_bytes = even_bytes_ ^ 0x1111;
    return {pick_bytes(pairs.x, pairs.y, even_bytes_), pick_bytes(pairs.x, pairs.y, odd_bytes),
            pick_bytes(pairs.z, pairs.w, even_bytes_), pick_bytes(pairs.z, pairs.w, odd_bytes)};
  }

  // The second half's slices are numbered after the first's.
  __device__ __forceinline__ void start_slices(Products& products, uint4 (&a)[kSlices], int first,
                                               int end) const {
    if (first % kSlices == 0) pin(products);
#pragma unroll
    for (int i = first; i < min(end, kSlices); ++i) pin(a[i]);
    begin_mmas();
#pragma unroll
    for (int i = first; i < end; ++i) {
      start_mma(products, a[i % kSlices], b_ + i * (2 * 2048 / 16), i % kSlices > 0);
    }
  }

  uint32_t own_row_, own_shifts_, even_bytes_;
  uint32_t rows_, scales_, b_;
  uint4 early_[kEarly];
};

// Whether the epilogue is a BoxEpilogue, to which the loaders lend a stage after each tile.
template <Gemm kGemm, typename T>
constexpr bool kWritesBoxes = kGemm != kUp && kGemm != kDownBackward && !std::is_same_v<T, float>;

template <Gemm kGemm, typename T>
__device__ auto make_epilogue(const Fp8GemmArgs& args, int warp) {
  if constexpr (kWritesBoxes<kGemm, T>) {
    return BoxEpilogue<kGemm>(args, warp);
  } else if constexpr (kGemm == kUp) {
    return ActivatingEpilogue(args.gemm.problem, args.fp8, warp);
  } else if constexpr (kGemm == kDownBackward) {
    return DifferentiatingEpilogue(args.gemm.problem, args.fp8, warp);
  } else {
    return FloatEpilogue<kGemm>(args.gemm.problem, args.fp8, warp);
  }
}

template <Gemm kGemm, typename T>
__device__ __forceinline__ void run_multiplier(const Fp8GemmArgs& args, int warp) {
  constexpr bool kLends = kWritesBoxes<kGemm, T>;
  const Problem& problem = args.gemm.problem;
  auto epilogue = make_epilogue<kGemm, T>(args, warp);
  std::conditional_t<kIsWeightGrad<kGemm>, StepsOverRows<kLends && kGemm == kWeightGrad>,
                     StepsAlongRows>
      steps(warp);
  TileQueue<kGemm> queue;
  Stage stage;
  FinishedRows finished(problem, warp);
  const auto count_earlier_tiles = [&](Tile<kGemm> tile) {
    if (!kMayLead<kGemm> || !problem.finished) return;
    bulk_wait();
    fence_proxy_global();
    warpgroup_sync(1 + warp / 4);  // one thread has written for all
    finished.move_to(tile);
  };
  Tile<kGemm> tile;
  while ((tile = queue.take()).expert >= 0) {
    const int num_steps = num_fp8_steps(problem, tile);
    if (tile.top(warp / 4) >= tile.bottom(problem)) {
      // This warpgroup has no rows, and passes the stages on.
      if constexpr (kLends) epilogue.give_back();
#pragma unroll 1
      for (int step = 0; step < num_steps + kLends; ++step) {
        stage.wait_until_full();
        __syncwarp();
        stage.advance();
        stage.release_previous();
      }
      count_earlier_tiles(tile);
      continue;
    }
    Accumulator sums = {};
    const int prefetches_at = min(num_steps, kPrefetchLead);
    steps.prepare(stage);
#pragma unroll 1
    for (int left = num_steps; left > 0; --left) {
      if (left == prefetches_at) epilogue.prefetch(tile);
      steps.run(sums, stage, left == 1);
      if constexpr (kLends) epilogue.give_back();
    }
    count_earlier_tiles(tile);
    if constexpr (kLends) {
      epilogue.run(sums, tile, stage);
    } else {
      epilogue.run(sums, tile);
    }
  }
  if constexpr (kLends) epilogue.give_back();
  count_earlier_tiles(tile);
  bulk_wait();
}

// T is the type of a weight gradient.
template <Gemm kGemm, typename T = nv_bfloat16>
__global__ void __launch_bounds__(kThreads, 1) fp8_gemm(const __grid_constant__ Fp8GemmArgs args) {
  const Problem& problem = args.gemm.problem;
  const int warp = uniform(warp_idx());
  if (kMayLead<kGemm> && problem.finished) allow_next_kernel();
  init_barriers(num_scale_arrivals<kGemm>(problem));
  // The roles end as those of gemm.cu do.
  if (warp < kLoaderWarps) {
    shrink_registers<40>();
    run_fp8_loader<kGemm, kWritesBoxes<kGemm, T>>(args, warp);
    cluster_sync();
    if (kMayFollow<kGemm> && problem.landed && blockIdx.x == 0) follow_previous_kernel();
  } else {
    grow_registers<232>();
    run_multiplier<kGemm, T>(args, warp - kLoaderWarps);
    cluster_sync();
  }
}

}  // namespace

const void* fp8_gemm_kernel(Gemm gemm, bool is_wide) {
  void (*const kernels[kNumGemms])(Fp8GemmArgs) = {
      fp8_gemm<kUp>,
      fp8_gemm<kDown>,
      fp8_gemm<kDownBackward>,
      nullptr,
      is_wide ? fp8_gemm<kWeightGrad, float> : fp8_gemm<kWeightGrad>,
      is_wide ? fp8_gemm<kTransposedWeightGrad, float> : fp8_gemm<kTransposedWeightGrad>};
  return reinterpret_cast<const void*>(kernels[gemm]);
}

}  // namespace ep::experts
