// The epilogue of the FP8 GEMMs whose result is their sums in bfloat16.
//
// A warpgroup rounds its sums into four boxes, which TMA writes while the next tile is multiplied.
// Staging has room for only two of them. For the others the loaders pass on one stage empty after
// each tile, which is released once TMA has read it.
#pragma once

#include "fp8_gradients.cuh"
#include "loader.cuh"

namespace ep::experts {

template <Gemm kGemm>
class BoxEpilogue {
 public:
  __device__ BoxEpilogue(const Fp8GemmArgs& args, int warp)
      : args_(args), problem_(args.gemm.problem), warp_(warp) {}

  __device__ __forceinline__ void prefetch(Tile<kGemm> tile) const {
    if constexpr (kIsWeightGrad<kGemm>) {
      prefetch_gradient<nv_bfloat16>(problem_, args_.fp8.part_width, tile, warp_);
    }
  }

  __device__ __forceinline__ void run(const Accumulator& sums, Tile<kGemm> tile, Stage& stage) {
    const int own = warp_ / 4 * 2 * kBoxBytes;
    const uint32_t halves[2] = {stage.a(0) + own, staging_of(0) + own};
    stage.wait_until_full();
    stage.advance();
    borrowed_ = stage, has_borrowed_ = true;
    bulk_wait_read();
    warpgroup_sync(1 + warp_ / 4);
    round_half<0>(sums, halves[0]);
    round_half<1>(sums, halves[1]);
    fence_proxy_shared();
    warpgroup_sync(1 + warp_ / 4);
    if (warp_ % 4 == 0 && lane_idx() == 0) write(tile, halves);
    __syncwarp();
  }

  // Call this before the third step after `run`, and before the end.
  __device__ __forceinline__ void give_back() {
    if (!has_borrowed_) return;
    wait_until_earlier_writes_have_read();
    __syncwarp();
    borrowed_.release_previous();
    has_borrowed_ = false;
  }

 private:
  static constexpr bool kTransposes = kGemm == kTransposedWeightGrad;

  // Where these 16 bytes of a box's row are. The swizzle follows the row's address.
  __device__ static uint32_t swizzled(uint32_t box, int row, int vector) {
    const uint32_t start = box + row * 128;
    return start + (vector ^ start / 128 % 8) * 16;
  }

  template <int kHalf>
  __device__ __forceinline__ void round_half(const Accumulator& sums, uint32_t boxes) const {
    const int lane = lane_idx(), member = warp_ % 4;
    const float* values = sums.values + 64 * kHalf;
    if constexpr (kTransposes) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const uint32_t own =
            swizzled(boxes, lane % 4 * 2 + c, member * 2 + lane / 16) + lane / 4 % 4 * 4;
#pragma unroll
        for (int j = 0; j < 16; ++j) {
          store_shared(own + j * 8 * 128,
                       pack_pair<nv_bfloat16>(values[4 * j + c], values[4 * j + c + 2]));
        }
      }
    } else {
      const int r = lane % 8, h = lane / 8 % 2;
      const int row = member * 16 + (kGemm == kWeightGrad ? 2 * r + (h ^ r / 4) : 8 * h + r);
      const uint32_t own = swizzled(boxes, row, lane / 16);
#pragma unroll
      for (int i = 0; i < 8; ++i, values += 8) {
        uint32_t pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          pairs[j] = pack_pair<nv_bfloat16>(values[2 * j], values[2 * j + 1]);
        store_matrices<false>((own ^ i % 4 * 32) + i / 4 * kBoxBytes, pairs);
      }
    }
  }

  __device__ __forceinline__ void write(Tile<kGemm> tile, const uint32_t (&halves)[2]) const {
    const int top = tile.top(warp_ / 4);
    Columns columns = {tile.column(problem_), problem_.width - tile.column(problem_)};
    int2 matrix = {tile.expert, 0};
    if constexpr (kIsWeightGrad<kGemm>) {
      columns = columns_of(problem_, args_.fp8.part_width, tile);
      if (problem_.table) matrix = scattered_at(problem_.table[tile.expert]);
    }
#pragma unroll
    for (int box = 0; box < 4; ++box) {
      const int column = columns.first + box * kBox;
      const int4 at = kGemm == kDown ? in_segment(top, tile.end, column)
                      : kTransposes  ? int4{top, column, matrix.x, matrix.y}
                                     : int4{column, top, matrix.x, matrix.y};
      if (box < 2 || columns.count > kTileColumns / 2) {
        write_box(args_.out_map, at, halves[box / 2] + box % 2 * kBoxBytes,
                  kIsWeightGrad<kGemm> && problem_.accumulates);
      }
      if (box % 2 == 1) bulk_commit();
    }
  }

  __device__ static int2 scattered_at(int64_t distance) {
    return make_int2(distance & ((1 << kNearBits) - 1), distance >> kNearBits);
  }

  const Fp8GemmArgs& args_;
  const Problem& problem_;
  const int warp_;
  Stage borrowed_;  // the position after it
  bool has_borrowed_ = false;
};

}  // namespace ep::experts
