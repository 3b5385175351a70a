// Where a tile of an FP8 weight gradient goes, and the epilogue for one that is kept in float32.
#pragma once

#include "fp8_memory.cuh"

namespace ep::experts {

// The columns of a result that a tile has.
struct Columns {
  int first, count;
};

// In a weight gradient they leave out the padding of b's parts.
template <Gemm kGemm>
__device__ Columns columns_of(const Problem& problem, int part_width, Tile<kGemm> tile) {
  const int padded = round_up(part_width, kTileColumns), column = tile.column(problem);
  const int in_part = column < padded ? column : column - padded;
  return {column < padded ? column : part_width + in_part, min(part_width - in_part, kTileColumns)};
}

template <typename T>
struct Place {
  T* out;  // of the block's first sum
  int pitch;
  int num_columns;
};

template <typename T, Gemm kGemm>
__device__ Place<T> place_of(const Problem& problem, int part_width, Tile<kGemm> tile) {
  const Columns columns = columns_of(problem, part_width, tile);
  const int height = problem.a_columns, width = width_of_factor(problem, part_width);
  const int64_t first = columns.first, top = tile.top(0);
  T* matrix = weight_grad_of<T>(problem, tile.expert, width);
  if (kGemm == kWeightGrad) return {matrix + (top * width + first), width, columns.count};
  return {matrix + (first * height + top), height, columns.count};
}

// All multiplying warps together bring what will be added to into the L2 cache.
template <typename T, Gemm kGemm>
__device__ __forceinline__ void prefetch_gradient(const Problem& problem, int part_width,
                                                  Tile<kGemm> tile, int warp) {
  if (!problem.accumulates) return;
  constexpr bool kTransposes = kGemm == kTransposedWeightGrad;
  constexpr int kLine = 128 / sizeof(T), kAll = 2 * kBox * kTileColumns / kLine;
  constexpr int kLines = (kTransposes ? 2 * kBox : kTileColumns) / kLine;  // in a row of `out`
  const Place<T> place = place_of<T>(problem, part_width, tile);
#pragma unroll 1
  for (int i = warp * 32 + lane_idx(); i < kAll; i += 32 * kMultiplierWarps) {
    const int row = i / kLines, column = i % kLines * kLine;
    if ((kTransposes ? row : column) < place.num_columns) {
      prefetch_to_l2(place.out + row * place.pitch + column);
    }
  }
  __syncwarp();
}

template <Gemm kGemm>
class FloatEpilogue {
 public:
  __device__ FloatEpilogue(const Problem& problem, const Fp8Operands& fp8, int warp)
      : problem_(problem), part_width_(fp8.part_width), warp_(warp) {}

  __device__ __forceinline__ void prefetch(Tile<kGemm> tile) const {
    prefetch_gradient<float>(problem_, part_width_, tile, warp_);
  }

  __device__ __forceinline__ void run(const Accumulator& sums, Tile<kGemm> tile) const {
    const Place<float> place = place_of<float>(problem_, part_width_, tile);
    problem_.accumulates ? write_floats<true>(sums, place) : write_floats<false>(sums, place);
  }

 private:
  static constexpr bool kTransposes = kGemm == kTransposedWeightGrad;

  // A lane has two neighbours in a row of `out` either way, so they need no staging.
  template <bool kAdds>
  __device__ __forceinline__ void write_floats(const Accumulator& sums, Place<float> place) const {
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

  const Problem& problem_;
  const int part_width_;
  const int warp_;
};

}  // namespace ep::experts
