// The experts' grouped GEMMs for sm_90a: one persistent kernel, with an epilogue for each GEMM.
//
// Warpgroup 0 loads (loader.cuh). Warpgroups 1 and 2 each multiply 64 rows by 256 columns, and
// between the steps of a tile they finish the tile before it (epilogue.cuh). The blocks of a
// cluster take different rows and share the loads of b.
//
// Clusters draw tiles from a counter as they come free (tiles.cuh), so none waits for another and
// any number of them may be resident. One warpgroup sums each result, in a fixed order, so the bits
// do not depend on which cluster draws it.
#include "epilogue.cuh"
#include "loader.cuh"
#include "wide_epilogue.cuh"

namespace ep::experts {
namespace {

template <typename T, Gemm kGemm>
__device__ __forceinline__ void start_step(Accumulator& sums, Stage stage, int box, bool adds) {
  constexpr bool kSumsRowsOfA = kIsWeightGrad<kGemm>, kSumsRowsOfB = kGemm != kUp && kGemm != kDown;
  // A depth of 16 is 16 rows of 128 bytes, or 32 bytes of each row. Descriptors count 16 bytes.
  constexpr int kNextOfA = kSumsRowsOfA ? 128 : 2, kNextOfB = kSumsRowsOfB ? 128 : 2;
  const uint32_t a = describe_boxes(stage.a(box)), b = describe_boxes(stage.b(0));
  begin_mmas();
#pragma unroll
  for (int i = 0; i < kBox / 16; ++i) {
    start_mma<T, kSumsRowsOfA, kSumsRowsOfB>(sums, a + i * kNextOfA, b + i * kNextOfB,
                                             adds || i > 0);
  }
  commit_mmas();
}

template <typename T, Gemm kGemm, bool kIsWide>
__device__ __forceinline__ void run_multiplier(const Problem& problem, int warp) {
  const int box = warp / 4;
  std::conditional_t<kIsWide, WideEpilogue<kGemm>, Epilogue<T, kGemm>> epilogue(problem, warp);
  TileQueue<kGemm> queue;
  Stage stage;
  Accumulator sums;
  FinishedRows finished(problem, warp);
  Tile<kGemm> tile = queue.take();
  while (true) {
    const int num_steps = tile.expert < 0 ? 0 : tile.num_steps(problem);
    if (num_steps > 0 && tile.top(box) < tile.bottom(problem)) {
      // The pieces are spread over the steps, or their accesses would hold up the operands' loads.
      const int span = max(num_steps - 1, epilogue.kPieces);
      int credit = 0;
#pragma unroll 1
      for (int step = 0; step < num_steps; ++step, stage.advance()) {
        stage.wait_until_full();
        start_step<T, kGemm>(sums, stage, box, step > 0);
        wait_for_earlier_mmas();
        stage.release_previous(step > 0);
        if constexpr (kIsWide) {
          if (step == max(num_steps - 8, 0) && problem.accumulates) epilogue.prefetch(tile);
        } else if ((credit += epilogue.kPieces) >= span) {
          credit -= span;
          if (epilogue.is_pending()) epilogue.run_piece();
        }
      }
      while (epilogue.is_pending()) epilogue.run_piece();
      finished.move_to(tile);
      epilogue.locate(tile);
      tile = queue.take();
      wait_for_all_mmas(sums);
      stage.release_previous();
      epilogue.take(sums);
    } else {
      // This warpgroup has no rows. It passes the stages on, and finishes its last tile meanwhile.
#pragma unroll 1
      for (int step = 0; step < num_steps; ++step) {
        stage.wait_until_full();
        __syncwarp();
        stage.advance();
        stage.release_previous();
        if (epilogue.is_pending()) epilogue.run_piece();
      }
      while (epilogue.is_pending()) epilogue.run_piece();
      finished.move_to(tile);
      if (num_steps == 0) break;
      tile = queue.take();
    }
  }
}

template <typename T, Gemm kGemm, bool kIsWide = false>
__global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ GemmArgs args) {
  const int warp = uniform(warp_idx());
  if (kMayLead<kGemm> && args.problem.finished) allow_next_kernel();
  init_barriers(args.problem.row_index ? kGatherThreads : 0);
  // Both roles end in cluster_sync: a block must outlive what the others send to it.
  if (warp < kLoaderWarps) {
    shrink_registers<56>();
    run_loader<kGemm>(args, warp);
    cluster_sync();
    // This kernel's end must imply the dispatch's. That may wait for other ranks, so one SM does.
    if (kMayFollow<kGemm> && args.problem.landed && blockIdx.x == 0) follow_previous_kernel();
  } else {
    grow_registers<224>();
    run_multiplier<T, kGemm, kIsWide>(args.problem, warp - kLoaderWarps);
    cluster_sync();
  }
}

template <typename T>
const void* kernel_of(Gemm gemm, bool is_wide) {
  void (*const kernels[kNumGemms])(GemmArgs) = {
      grouped_gemm<T, kUp>,
      grouped_gemm<T, kDown>,
      grouped_gemm<T, kDownBackward>,
      grouped_gemm<T, kUpBackward>,
      is_wide ? grouped_gemm<T, kWeightGrad, true> : grouped_gemm<T, kWeightGrad>,
      is_wide ? grouped_gemm<T, kTransposedWeightGrad, true>
              : grouped_gemm<T, kTransposedWeightGrad>};
  return reinterpret_cast<const void*>(kernels[gemm]);
}

}  // namespace

const void* gemm_kernel(Gemm gemm, bool is_half, bool is_wide) {
  return is_half ? kernel_of<half>(gemm, is_wide) : kernel_of<nv_bfloat16>(gemm, is_wide);
}

}  // namespace ep::experts
