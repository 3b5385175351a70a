// The FP8 GEMMs' epilogues that apply the activation or its backward, and cast the results.
//
// As in epilogue.cuh the sums are rounded and staged eight rows at a time, and a lane reads eight
// adjacent columns back. So half a warp has the 128 values that share a scale.
#pragma once

#include "fp8_memory.cuh"
#include "fp8_scale.cuh"

namespace ep::experts {

// What the two epilogues share.
template <Gemm kGemm>
class CastingEpilogue {
 public:
  __device__ CastingEpilogue(const Problem& problem, const Fp8Operands& fp8, int warp)
      : problem_(problem), fp8_(fp8), warp_(warp) {}

 protected:
  __device__ int top_of(Tile<kGemm> tile) const { return tile.top(warp_ / 4) + warp_ % 4 * 16; }
  __device__ int pre_width() const { return problem_.width << is_gated(problem_); }

  __device__ void load_weights(Tile<kGemm> tile) {
    const int row = top_of(tile) + lane_idx() % 16;
    weight_ = row < tile.end ? problem_.weights[row] : 0;
  }
  __device__ float weight_of(int row) const { return __shfl_sync(kAllLanes, weight_, row); }

  const Problem& problem_;
  const Fp8Operands& fp8_;
  const int warp_;
  float weight_ = 0;  // of the row with this lane's number
};

// Of kUp. Half a warp takes a row. A lane has eight columns of each half of the sums: gates and
// their ups, or without a gate two sets of ups.
class ActivatingEpilogue : public CastingEpilogue<kUp> {
 public:
  using CastingEpilogue::CastingEpilogue;

  __device__ void prefetch(Tile<kUp> tile) { load_weights(tile); }

  __device__ __forceinline__ void run(const Accumulator& sums, Tile<kUp> tile) const {
    const int top = top_of(tile), num_rows = min(tile.end - top, 16);
    const int column = tile.column(problem_) + lane_idx() % 16 * 8;
    stage_rows(planes_of(warp_), RoundedRows(sums, 0).pairs);
    const RoundedRows later(sums, 1);
#pragma unroll 1
    for (int first = 0; first < num_rows; first += 8) {
      if (first > 0) stage_rows(planes_of(warp_), later.pairs);
      with_activation(problem_.activation, [&](auto activation) {
        activate_rows<activation.value>(top, first + lane_idx() / 16, num_rows, column);
      });
    }
  }

 private:
  // Takes row `first` of the warp's, and every other one of the staged rows after it.
  template <Activation kActivation>
  __device__ __forceinline__ void activate_rows(int top, int first, int num_rows,
                                                int column) const {
    constexpr bool kIsGated = kActivation != kSquaredRelu;
    const int lane = lane_idx(), width = problem_.width, second = second_half(problem_);
    const bool has_second = kIsGated || column + second < width;
    const uint32_t staged = planes_of(warp_) + lane / 16 * kPlanePitch + lane % 16 * 16;
    uint4 vectors[4][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      vectors[i][0] = load_shared(staged + 2 * i * kPlanePitch);
      vectors[i][1] = load_shared(staged + 2 * i * kPlanePitch + kTileColumns);
    }
    nv_bfloat16* pre =
        static_cast<nv_bfloat16*>(problem_.pre) + int64_t{top + first} * pre_width() + column;
    const uint64_t place = int64_t{top + first} * width + column;
#pragma unroll
    for (int i = 0; i < 4; ++i, pre += 2 * pre_width()) {
      const bool exists = first + 2 * i < num_rows;
      const float weight = weight_of(first + 2 * i);
      store_if(exists && problem_.pre, pre, vectors[i][0]);
      store_if(exists && problem_.pre && has_second, pre + second, vectors[i][1]);
#pragma unroll
      for (int half = 0; half < (kIsGated ? 1 : 2); ++half) {
        Values gates(vectors[i][0]), ups(vectors[i][kIsGated ? 1 : half]), hidden;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          hidden[j] = activate<kActivation>(gates[j], ups[j]).value * weight;
        }
        store_cast(exists && (half == 0 || has_second), hidden, Scale(find_largest(hidden).in_half),
                   problem_.out, fp8_.out_scales, place + (2 * i * width + half * kScaleBlock));
      }
    }
  }
};

// Of kDownBackward. The warp takes two rows at a time, and its 16 rows become one bundle of each
// Factor. Those past the segment's end are zero throughout, and so are columns past the width.
class DifferentiatingEpilogue : public CastingEpilogue<kDownBackward> {
 public:
  using CastingEpilogue::CastingEpilogue;

  // Brings the pre-activations into the L2 cache.
  __device__ __forceinline__ void prefetch(Tile<kDownBackward> tile) {
    load_weights(tile);
    const int row = top_of(tile) + lane_idx() / 2;
    const int column = tile.column(problem_) + lane_idx() % 2 * kScaleBlock;
    if (row < tile.end && column < problem_.width) {
      const nv_bfloat16* gates = pre() + int64_t{row} * pre_width() + column;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        prefetch_to_l2(gates + i / 2 * (pre_width() - problem_.width) + i % 2 * 64);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void run(const Accumulator& sums, Tile<kDownBackward> tile) const {
    const int top = top_of(tile), column = tile.column(problem_) + lane_idx() * 8;
    if (top >= tile.end) return;
    Cursor cursor = {int64_t{top} * pre_width() + column,
                     column < problem_.width ? tile.end - top : 0};
    load_pre(cursor);
    stage_rows(planes_of(warp_), RoundedRows(sums, 0).pairs);
    // The second eight rows' sums wait here, and then the first eight rows' results.
    uint32_t waiting[kNumResults * 16] = {}, results[kNumResults * 16] = {};
    const RoundedRows later(sums, 1);
#pragma unroll
    for (int i = 0; i < 32; ++i) waiting[i] = later.pairs[i];
#pragma unroll 1
    for (int first = 0; first < 16; first += 8) {
      if (first > 0) {
        stage_rows(planes_of(warp_), waiting);
#pragma unroll
        for (int i = 0; i < kNumResults * 16; ++i) waiting[i] = results[i];
      }
      with_activation(problem_.activation, [&](auto activation) {
#pragma unroll 1
        for (int row = first; row < first + 8; row += 2) {
          differentiate_rows<activation.value>(tile, top, row, cursor, results);
        }
      });
    }
#pragma unroll
    for (int result = 0; result < kNumResults; ++result) {
      store_bundle(tile, top, result, waiting + 16 * result, results + 16 * result);
    }
  }

 private:
  enum Result { kHidden, kGates, kUps, kNumResults };

  // This lane's next two rows of pre-activations.
  struct Cursor {
    int64_t place;
    int rows_left;  // none if the lane has no columns
    uint4 gates[2], ups[2];
  };

  __device__ const nv_bfloat16* pre() const { return static_cast<nv_bfloat16*>(problem_.pre); }
  __device__ int tiles_per_part() const { return ceil_div(problem_.width, kTileColumns); }

  // A result's Factor, with no values if it is not wanted, and the tile's number in that.
  __device__ Factor factor_of(int result) const {
    if (result == kGates && !is_gated(problem_)) return {};
    return result == kHidden ? fp8_.hidden : fp8_.grad_pre;
  }
  __device__ int tile_in_factor(Tile<kDownBackward> tile, int result) const {
    return tile.column_tile() + (result == kUps && is_gated(problem_) ? tiles_per_part() : 0);
  }

  __device__ __forceinline__ void load_pre(Cursor& cursor, bool reads = true) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const nv_bfloat16* gates = pre() + cursor.place + r * pre_width();
      const bool exists = reads && r < cursor.rows_left;
      cursor.gates[r] = cursor.ups[r] = {};
      load_if(exists, gates, cursor.gates[r]);
      load_if(exists, gates + (pre_width() - problem_.width), cursor.ups[r]);
    }
  }

  // `results` has two words for each result and column. The two rows' values enter from the top.
  template <Activation kActivation>
  __device__ __forceinline__ void differentiate_rows(Tile<kDownBackward> tile, int top, int row,
                                                     Cursor& cursor, uint32_t* results) const {
    constexpr bool kIsGated = kActivation != kSquaredRelu;
    const int lane = lane_idx();
    const Cursor now = cursor;
    cursor.place += 2 * pre_width(), cursor.rows_left -= 2;
    load_pre(cursor, row < 14);
    Values values[2][kNumResults];
    float shares[2] = {};
    uint32_t largest[2][kNumResults] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Values grads(load_shared(planes_of(warp_) + (row % 8 + r) * kPlanePitch + lane * 16));
      Values gates(now.gates[r]), ups(now.ups[r]);
      const float weight = weight_of(row + r);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const Activated activated = activate<kActivation>(gates[j], ups[j]);
        shares[r] = fmaf(grads[j], activated.value, shares[r]);
        values[r][kHidden][j] = activated.value * weight;
        values[r][kGates][j] = grads[j] * weight * activated.by_gate;
        values[r][kUps][j] = grads[j] * weight * activated.by_up;
      }
      largest[r][kHidden] = __reduce_max_sync(kAllLanes, largest_in_lane(values[r][kHidden]));
#pragma unroll
      for (int result = kIsGated ? kGates : kUps; result <= kUps; ++result) {
        const Largest found = find_largest(values[r][result]);
        const int offset = r * pre_width() + (kIsGated && result == kUps ? problem_.width : 0);
        store_cast(r < now.rows_left, values[r][result], Scale(found.in_half), problem_.grad_pre,
                   fp8_.out_scales, now.place + offset);
        largest[r][result] = found.in_warp;
      }
    }

    // Lane r writes what there is only one of for row r.
    const int own_row = top + row + lane;
    const bool writes = lane < 2 && own_row < tile.end;
    const auto at = [&](float* array, int64_t number) {
      return array + (number * problem_.num_rows + own_row);
    };
    float share = lane % 2 ? shares[1] : shares[0];
    share += __shfl_xor_sync(kAllLanes, lane % 2 ? shares[0] : shares[1], 1);
#pragma unroll
    for (int step = 2; step < 32; step *= 2) share += __shfl_xor_sync(kAllLanes, share, step);
    write_if<false>(writes, at(problem_.shares, tile.column_tile()), share);
#pragma unroll
    for (int result = 0; result < kNumResults; ++result) {
      if (result == kGates && !kIsGated) continue;
      const Scale scales[2] = {Scale(largest[0][result]), Scale(largest[1][result])};
      const Factor factor = factor_of(result);
      write_if<false>(writes && factor.values, at(factor.scales, tile_in_factor(tile, result)),
                      lane % 2 ? scales[1].value() : scales[0].value());
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        uint32_t* words = results + 16 * result + 2 * j;
        const uint32_t pair = cast_pair(values[0][result][j] * scales[0].inverse(),
                                        values[1][result][j] * scales[1].inverse());
        words[0] = __byte_perm(words[0], words[1], 0x5432);
        words[1] = __byte_perm(words[1], pair, 0x5432);
      }
    }
  }

  // Through staging, so that the lanes of a store have adjacent columns.
  __device__ __forceinline__ void store_bundle(Tile<kDownBackward> tile, int top, int result,
                                               const uint32_t* low, const uint32_t* high) const {
    const Factor factor = factor_of(result);
    if (!factor.values) return;
    const int lane = lane_idx();
    const uint32_t planes = planes_of(warp_);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      store_shared(planes + j * kPlanePitch + lane * 16,
                   make_uint4(low[2 * j], low[2 * j + 1], high[2 * j], high[2 * j + 1]));
    }
    __syncwarp();
    uint4 vectors[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      vectors[i] = load_shared(planes + lane % 8 * kPlanePitch + (4 * i + lane / 8) * 16);
    }
    const int64_t num_tiles = tiles_per_part() << (result != kHidden && is_gated(problem_));
    const int64_t number = bundle_of(top, tile.expert) * num_tiles + tile_in_factor(tile, result);
    uint4* out = static_cast<uint4*>(factor.values) + number * kTileColumns + lane;
#pragma unroll
    for (int i = 0; i < 8; ++i) store_if(true, out + 32 * i, vectors[i]);
  }
};

}  // namespace ep::experts
