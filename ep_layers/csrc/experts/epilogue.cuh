// What becomes of a warp's 16 × 256 sums, piece by piece between the next tile's steps.
//
// The sums are rounded, as a GEMM of its own would round them, which frees the accumulator at once.
// Half of them go to the warp's staging memory, and the other half wait in registers for their
// turn. A lane reads staging back as eight adjacent columns, so that it uses global memory 16 bytes
// at a time. Only a transposed result involves other warps, those of the same warpgroup.
//
// A piece should take less time than the MMAs of one step. So `locate` works out
// each lane's addresses and limits, and a piece only moves them on.
#pragma once

#include "activations.cuh"
#include "pipeline.cuh"

namespace ep::experts {

template <typename T, Gemm kGemm>
class Epilogue {
 public:
  static constexpr int kRowsPerPiece = kGemm == kDownBackward ? 1 : kGemm == kUp ? 2 : 4;
  static constexpr int kPieces = 16 / kRowsPerPiece;

  __device__ Epilogue(const Problem& problem, int warp)
      : problem_(problem), warp_(warp), staging_(staging_of(warp)) {}

  __device__ bool is_pending() const { return piece_ < num_pieces_; }

  // Prepares for a tile's sums. The last tile's pieces must all have run.
  __device__ __forceinline__ void locate(Tile<kGemm> tile) {
    const int lane = lane_idx(), width = problem_.width;
    const int top = tile.top(warp_ / 4) + (kTransposes ? 0 : warp_ % 4 * 16);
    const int num_rows = min(tile.bottom(problem_) - top, kTransposes ? kBox : 16);
    piece_ = 0;
    num_pieces_ = kTransposes ? kPieces : ceil_div(num_rows, kRowsPerPiece);
    if (has_weights() && lane < num_rows) weight_ = problem_.weights[top + lane];

    // This lane's first row and column of the sums.
    const int row = kTransposes ? lane % 8 * 8 : lane / kLanesPerRow;
    const int column =
        tile.column(problem_) + (kTransposes ? first_transposed() : lane % kLanesPerRow * 8);
    const int64_t expert = tile.expert;
    void* matrix =
        kIsWeightGrad<kGemm> ? weight_grad_of<T>(problem_, expert, problem_.width) : problem_.out;
    if constexpr (kTransposes) {
      out_ = at(matrix, column, problem_.a_columns, top + row);
      left_ = row < num_rows ? width - column : 0;
    } else {
      out_ = at(matrix, top + row, width, column);
      left_ = column < width ? num_rows - row : 0;
    }
    pre_ = int64_t{top + row} * pre_width() + column;
    bias_ = expert * (kGemm == kUp ? pre_width() : width) + column;
    has_second_half_ = column + second_half(problem_) < pre_width();
    share_ = problem_.shares + int64_t{tile.column_tile()} * problem_.num_rows + top;
    if (kGemm == kDownBackward) load_pre(0);
  }

  __device__ __forceinline__ void take(const Accumulator& sums) {
    round_half<0>(sums);
    stage();
    round_half<1>(sums);
  }

  __device__ __forceinline__ void run_piece() {
    if (piece_ == kPieces / 2) stage();
    if constexpr (kGemm == kUp) {
      activate_rows();
    } else if constexpr (kGemm == kDownBackward) {
      differentiate_row();
    } else {
      store_vectors();
    }
    ++piece_;
  }

 private:
  static constexpr bool kTransposes = kGemm == kTransposedWeightGrad;
  static constexpr int kLanesPerRow = kGemm == kUp ? 16 : 32;

  // Transposed, the warpgroup's staging has a plane for each eight rows, on banks of its own. A
  // plane has 16 bytes for each of 128 columns. Eight lanes read one column from all planes.
  __device__ uint32_t plane(int number) const {
    static_assert(128 * 16 * 2 + 8 * 16 <= kStagingBytes);
    return staging_of(warp_ / 4 * 4 + number / 2) + number % 2 * 128 * 16 + number * 16;
  }
  __device__ int first_transposed() const { return warp_ % 4 * 4 + lane_idx() / 8; }

  __device__ static T* at(void* matrix, int64_t row, int width, int column) {
    return static_cast<T*>(matrix) + row * width + column;
  }

  __device__ bool has_weights() const {
    return kGemm == kUp || kGemm == kDownBackward || (kGemm == kDown && problem_.bias);
  }
  // Of a row of this piece.
  __device__ float weight_of(int row) const {
    return __shfl_sync(kAllLanes, weight_, piece_ * kRowsPerPiece + row);
  }
  __device__ int pre_width() const { return problem_.width << is_gated(problem_); }
  __device__ const T* bias() const { return static_cast<const T*>(problem_.bias) + bias_; }

  // A half is 8 rows, or 128 columns if they are to be transposed.
  template <int kHalf>
  __device__ __forceinline__ void round_half(const Accumulator& sums) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int first = kTransposes ? 64 * kHalf + 2 * i : 4 * i + 2 * kHalf;
      held_[i] = pack_pair<T>(sums.values[first], sums.values[first + 1]);
    }
  }

  __device__ __forceinline__ void stage() {
    const uint32_t lane = lane_idx(), row = lane % 8, matrix = lane / 8;
    const uint32_t first = kTransposes
                               ? plane(warp_ % 4 * 2 + matrix % 2) + (matrix / 2 * 8 + row) * 16
                               : staging_ + row * kStagingPitch + matrix * 16;
    kTransposes ? warpgroup_sync(1 + warp_ / 4) : __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      store_matrices<kTransposes>(first + i * (kTransposes ? 256 : 64), held_ + 4 * i);
    }
    kTransposes ? warpgroup_sync(1 + warp_ / 4) : __syncwarp();
    staged_ = kTransposes
                  ? plane(lane % 8) + first_transposed() * 16
                  : staging_ + lane / kLanesPerRow * kStagingPitch + lane % kLanesPerRow * 16;
  }

  // A vector comes from each of four rows. Transposed, a column of the sums is a row of the result,
  // and the four vectors are 16 of those apart.
  __device__ __forceinline__ void store_vectors() {
    constexpr int kApart = kTransposes ? 16 : 1;
    const int pitch = kApart * (kTransposes ? problem_.a_columns : problem_.width);
    uint4 vectors[4];
#pragma unroll
    for (uint4& vector : vectors) {
      vector = load_shared(staged_);
      staged_ += kTransposes ? 16 * 16 : kStagingPitch;
    }
    if (has_weights()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float weight = weight_of(i);
        if (left_ > 0) vectors[i] = add_bias(vectors[i], bias(), weight);
      }
    }
    if (kIsWeightGrad<kGemm> && problem_.accumulates) {
#pragma unroll
      for (int i = 0; i < 4; ++i, out_ += pitch) add_if(left_ > i * kApart, out_, vectors[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i, out_ += pitch) store_if(left_ > i * kApart, out_, vectors[i]);
    }
    left_ -= 4 * kApart;
  }

  // Half a warp takes a row. A lane has eight columns of each half of the sums: gates and their
  // ups, or without a gate two sets of ups.
  __device__ __forceinline__ void activate_rows() {
    uint4 low = load_shared(staged_), high = load_shared(staged_ + kTileColumns);
    const float weight = weight_of(lane_idx() / 16);
    const bool has_low = left_ > 0, has_high = has_low && has_second_half_;
    const int second = second_half(problem_);
    if (problem_.bias) {
      if (has_low) low = add_bias(low, bias(), 1.0f);
      if (has_high) high = add_bias(high, bias() + second, 1.0f);
    }
    T* pre = static_cast<T*>(problem_.pre) + pre_;
    store_if(has_low && problem_.pre, pre, low);
    store_if(has_high && problem_.pre, pre + second, high);
    with_activation(problem_.activation, [&](auto activation) {
      const auto hidden = [&](uint4 gate_vector, uint4 up_vector) {
        Eight<T> gates(gate_vector), ups(up_vector), results;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          results[i] = activate<activation.value>(gates[i], ups[i]).value * weight;
        }
        return results.pack();
      };
      if constexpr (activation.value == kSquaredRelu) {
        store_if(has_low, out_, hidden(low, low));
        store_if(has_high, out_ + kTileColumns / 2, hidden(high, high));
      } else {
        store_if(has_low, out_, hidden(low, high));
      }
    });
    next_rows();
  }

  __device__ void next_rows() {
    staged_ += kRowsPerPiece * kStagingPitch;
    out_ += kRowsPerPiece * problem_.width;
    pre_ += kRowsPerPiece * pre_width();
    left_ -= kRowsPerPiece;
  }

  // A row's pre-activations are asked for one piece before their use, and brought into the L2
  // cache two pieces before that.
  __device__ __forceinline__ void load_pre(int rows_ahead) {
    const T* source = static_cast<const T*>(problem_.pre) + pre_ + rows_ahead * pre_width();
    load_if(left_ > rows_ahead, source, gates_);
    load_if(left_ > rows_ahead, source + (pre_width() - problem_.width), ups_);
    if (rows_ahead > 0 && left_ > 3 && lane_idx() % 8 == 0) {
      prefetch_to_l2(source + 2 * pre_width());
      prefetch_to_l2(source + 3 * pre_width() - problem_.width);
    }
  }

  __device__ __forceinline__ void differentiate_row() {
    const uint4 staged_grads = load_shared(staged_);
    const float weight = weight_of(0);
    const bool has_columns = left_ > 0;
    Eight<T> gates(gates_), ups(ups_);
    load_pre(1);
    float share = 0;
    uint4 hidden_vector, gate_vector, up_vector;
    with_activation(problem_.activation, [&](auto activation) {
      Eight<T> grads(staged_grads), hidden;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Activated result = activate<activation.value>(gates[i], ups[i]);
        share = fmaf(grads[i], result.value, share);
        hidden[i] = result.value * weight;
        gates[i] = grads[i] * weight * result.by_gate;
        ups[i] = grads[i] * weight * result.by_up;
      }
      hidden_vector = hidden.pack(), gate_vector = gates.pack(), up_vector = ups.pack();
    });
    T* grad_pre = static_cast<T*>(problem_.grad_pre) + pre_;
    store_if(has_columns && problem_.out, out_, hidden_vector);
    store_if(has_columns && is_gated(problem_), grad_pre, gate_vector);
    store_if(has_columns, grad_pre + (pre_width() - problem_.width), up_vector);
    next_rows();
    // The lanes' shares take the place of the row in staging, until its half is done.
    __syncwarp();
    store_shared(staging_ + piece_ % 8 * kStagingPitch + lane_idx() * 4, has_columns ? share : 0);
    if (piece_ % 8 == 7 || piece_ == num_pieces_ - 1) sum_shares();
  }

  // Four lanes take a row.
  __device__ __forceinline__ void sum_shares() {
    __syncwarp();
    const int row = lane_idx() / 4;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 four = load_shared(staging_ + row * kStagingPitch + lane_idx() % 4 * 32 + i * 16);
      sum += (__uint_as_float(four.x) + __uint_as_float(four.y)) +
             (__uint_as_float(four.z) + __uint_as_float(four.w));
    }
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    if (lane_idx() % 4 == 0 && row <= piece_ % 8) share_[piece_ / 8 * 8 + row] = sum;
  }

  const Problem& problem_;
  const int warp_;
  const uint32_t staging_;
  int piece_ = 0, num_pieces_ = 0;
  uint32_t held_[32] = {};
  float weight_ = 0;  // of the row with this lane's number

  // Where this lane's next vector is. Each GEMM uses only some of these.
  uint32_t staged_ = 0;
  T* out_ = nullptr;
  int64_t pre_ = 0, bias_ = 0;  // in elements
  int left_ = 0;                // rows of the result from there on, or none if outside its columns
  bool has_second_half_ = false;
  float* share_ = nullptr;  // of the warp's first row
  uint4 gates_ = {}, ups_ = {};
};

}  // namespace ep::experts
