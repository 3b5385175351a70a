// The FP8 GEMMs' epilogues that only store a warp's 16 × 256 sums, or add them to those in memory.
#pragma once

#include "fp8_memory.cuh"

namespace ep::experts {

// Rounds and writes the sums of up to 16 rows. Row 8h + r of the accumulator is row h · kHalves +
// r · kRows at `out`. The second eight leave by bulk copies, while the next tile is multiplied.
template <int kHalves, int kRows>
__device__ __forceinline__ void write_rows(const Accumulator& sums, int warp, nv_bfloat16* out,
                                           int pitch, int num_rows, int num_columns, bool adds) {
  const int lane = lane_idx();
  const uint32_t planes = planes_of(warp);
  bulk_wait_read();
  stage_rows(planes, RoundedRows(sums, 0).pairs);
  uint4 vectors[8];
#pragma unroll
  for (int r = 0; r < 8; ++r) vectors[r] = load_shared(planes + r * kPlanePitch + lane * 16);
  stage_rows(planes, RoundedRows(sums, 1).pairs);
  fence_proxy_shared();
  __syncwarp();
  nv_bfloat16* own = out + lane * 8;
  const int left = lane * 8 < num_columns ? num_rows : 0;
  if (adds) {
#pragma unroll
    for (int r = 0; r < 8; ++r, own += kRows * pitch) add_if(r * kRows < left, own, vectors[r]);
  } else {
#pragma unroll
    for (int r = 0; r < 8; ++r, own += kRows * pitch) store_if(r * kRows < left, own, vectors[r]);
  }
  if (const int row = kHalves + lane * kRows; lane < 8 && row < num_rows) {
    start_bulk_write(out + row * pitch, planes + lane * kPlanePitch, 2 * num_columns, adds);
  }
  __syncwarp();
  bulk_commit();
}

// Of kDown.
class StoringEpilogue {
 public:
  __device__ StoringEpilogue(const Problem& problem, const Fp8Operands&, int warp)
      : problem_(problem), warp_(warp) {}

  __device__ void prefetch(Tile<kDown>) const {}

  __device__ __forceinline__ void run(const Accumulator& sums, Tile<kDown> tile) const {
    const int top = tile.top(warp_ / 4) + warp_ % 4 * 16, width = problem_.width;
    const int column = tile.column(problem_);
    nv_bfloat16* out = static_cast<nv_bfloat16*>(problem_.out) + int64_t{top} * width + column;
    write_rows<8, 1>(sums, warp_, out, width, tile.end - top, min(width - column, kTileColumns),
                     false);
  }

 private:
  const Problem& problem_;
  const int warp_;
};

// Of a weight gradient. There row 8h + r of a warp's accumulator is its column 2r + h of a.
template <Gemm kGemm, typename T>
class GradientEpilogue {
 public:
  __device__ GradientEpilogue(const Problem& problem, const Fp8Operands& fp8, int warp)
      : problem_(problem), part_width_(fp8.part_width), warp_(warp) {}

  // Brings what will be added to into the L2 cache.
  __device__ __forceinline__ void prefetch(Tile<kGemm> tile) const {
    if (!problem_.accumulates) return;
    constexpr int kLine = 128 / sizeof(T), kThreads = 32 * kMultiplierWarps;
    constexpr int kLines = (kTransposes ? 2 * kBox : kTileColumns) / kLine;  // in a row of `out`
    const Place place = place_of(tile);
#pragma unroll 1
    for (int i = warp_ * 32 + lane_idx(); i < 2 * kBox * kTileColumns / kLine; i += kThreads) {
      const int row = i / kLines, column = i % kLines * kLine;
      if ((kTransposes ? row : column) < place.num_columns) {
        prefetch_to_l2(place.out + row * place.pitch + column);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void run(const Accumulator& sums, Tile<kGemm> tile) const {
    const Place place = place_of(tile);
    if constexpr (std::is_same_v<T, float>) {
      problem_.accumulates ? write_floats<true>(sums, place) : write_floats<false>(sums, place);
    } else if constexpr (kTransposes) {
      write_columns<0>(sums, place);
      if (place.num_columns == kTileColumns) write_columns<1>(sums, place);
    } else {
      write_rows<1, 2>(sums, warp_, place.out + warp_ * 16 * place.pitch, place.pitch, 16,
                       place.num_columns, problem_.accumulates);
    }
  }

 private:
  static constexpr bool kTransposes = kGemm == kTransposedWeightGrad;

  struct Place {
    T* out;  // of the block's first sum
    int pitch;
    int num_columns;  // of the accumulator that are no padding
  };

  __device__ Place place_of(Tile<kGemm> tile) const {
    const int padded = round_up(part_width_, kTileColumns), column = tile.column(problem_);
    const int width = problem_.width > padded ? 2 * part_width_ : part_width_;
    const int in_part = column < padded ? column : column - padded;
    const int64_t first = column < padded ? column : part_width_ + in_part, top = tile.top(0);
    const int height = problem_.a_columns;
    T* matrix = weight_grad_of<T>(problem_, tile.expert, width);
    return {matrix + (kTransposes ? first * height + top : top * width + first),
            kTransposes ? height : width, min(part_width_ - in_part, kTileColumns)};
  }

  // A lane has two neighbours in a row of `out` either way, so they need no staging.
  template <bool kAdds>
  __device__ __forceinline__ void write_floats(const Accumulator& sums, Place place) const {
    const int row = warp_ * 16 + lane_idx() / 4 * 2, column = lane_idx() % 4 * 2;
    float* out =
        place.out + (kTransposes ? column * place.pitch + row : row * place.pitch + column);
#pragma unroll
    for (int j = 0; j < kTileColumns / 8; ++j, out += kTransposes ? 8 * place.pitch : 8) {
      const float* four = sums.values + 4 * j;
      const bool exists = j < kTileColumns / 16 || place.num_columns == kTileColumns;
      write_if<kAdds>(exists, out, four[0], four[kTransposes ? 2 : 1]);
      write_if<kAdds>(exists, out + place.pitch, four[kTransposes ? 1 : 2], four[3]);
    }
  }

  // The warpgroup stages column 8j + p of this half as the j-th 128 bytes of its part of plane p.
  template <int kHalf>
  __device__ __forceinline__ void write_columns(const Accumulator& sums, Place place) const {
    const int lane = lane_idx(), box = warp_ / 4, member = warp_ % 4;
    const uint32_t planes = planes_of(4 * box);
    const uint32_t own = planes + lane % 4 * 2 * kPlanePitch + member * 32 + lane / 4 * 4;
    warpgroup_sync(1 + box);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float* pair = sums.values + 64 * kHalf + i / 2 * 4 + i % 2;
      store_shared(own + i % 2 * kPlanePitch + i / 2 * 128, pack_pair<T>(pair[0], pair[2]));
    }
    warpgroup_sync(1 + box);
    const int column = member * 32 + lane / 8;  // and every fourth after it
    const uint32_t staged = planes + lane / 8 * kPlanePitch + member * 4 * 128 + lane % 8 * 16;
    uint4 vectors[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      vectors[i] = load_shared(staged + i % 2 * 4 * kPlanePitch + i / 2 * 128);
    }
    T* out = place.out + (kHalf * 128 + column) * place.pitch + box * kBox + lane % 8 * 8;
    if (problem_.accumulates) {
#pragma unroll
      for (int i = 0; i < 8; ++i, out += 4 * place.pitch) add_if(true, out, vectors[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i, out += 4 * place.pitch) store_if(true, out, vectors[i]);
    }
  }

  const Problem& problem_;
  const int part_width_;
  const int warp_;
};

}  // namespace ep::experts
