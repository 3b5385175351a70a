// What becomes of a warp's 16 × 256 sums, piece by piece between the next tile's steps.
//
// The sums are rounded, as a GEMM of its own would round them, which frees the accumulator at once.
// Half of them go to the warp's staging memory, and the other half wait in registers for their
// turn. A lane reads staging back as eight adjacent columns, so that it uses global memory 16 bytes
// at a time. Nothing here involves another warp.
//
// A piece should take less time than the other warpgroup's MMAs for one step. So `begin` works out
// each lane's addresses and limits, and a piece only moves them on.
#pragma once

#include "activations.cuh"
#include "pipeline.cuh"

namespace ep::experts {

template <typename T, Gemm kGemm>
class Epilogue {
 public:
  __device__ Epilogue(const Problem& problem, int warp)
      : problem_(problem), staging_(staging_of(warp)) {}

  __device__ bool is_pending() const { return piece_ < num_pieces_; }

  // Takes over the sums whose first row is `top`. The last tile's pieces must all have run.
  __device__ __forceinline__ void begin(const Accumulator& sums, Tile<kGemm> tile, int top) {
    const int lane = lane_idx(), width = problem_.width;
    const int num_rows = min(tile.bottom(problem_) - top, 16);
    piece_ = 0;
    num_pieces_ = kTransposes && num_rows > 0 ? kPieces : ceil_div(num_rows, kRowsPerPiece);
    if (has_weights() && lane < num_rows) weight_ = problem_.weights[top + lane];

    // This lane's first row and column of the sums.
    const int row = kTransposes ? lane % 2 * 8 : lane / kLanesPerRow;
    const int column = tile.column(problem_) + (kTransposes ? lane / 2 : lane % kLanesPerRow * 8);
    const int64_t expert = tile.expert;
    if constexpr (kTransposes) {
      out_ = at(problem_.out, expert * width + column, problem_.a_columns, top + row);
      left_ = row < num_rows ? width - column : 0;
    } else {
      const int64_t above = kIsWeightGrad<kGemm> ? expert * problem_.a_columns : 0;
      out_ = at(problem_.out, above + top + row, width, column);
      left_ = column < width ? num_rows - row : 0;
    }
    pre_ = int64_t{top + row} * pre_width() + column;
    bias_ = expert * (kGemm == kUp ? pre_width() : width) + column;
    has_second_half_ = column + second_half(problem_) < pre_width();
    share_ = problem_.shares + int64_t{tile.column_tile()} * problem_.num_rows + top;

    if (kGemm == kDownBackward) load_pre();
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

  // Brings the pre-activations that the tile's pieces will read into the L2 cache.
  __device__ void prefetch(Tile<kGemm> tile, int top) const {
    const int row = top + lane_idx() / 2, part = lane_idx() % 2;
    if (kGemm != kDownBackward || row >= tile.end || (part && !is_gated(problem_))) return;
    const int first = tile.column(problem_), last = min(first + kTileColumns, problem_.width);
    const T* source = at(problem_.pre, row, pre_width(), part * problem_.width);
#pragma unroll 1
    for (int column = first; column < last; column += 64) prefetch_to_l2(source + column);
  }

 private:
  static constexpr bool kTransposes = kGemm == kTransposedWeightGrad;
  static constexpr int kRowsPerPiece = kGemm == kDownBackward ? 1 : kGemm == kUp ? 2 : 4;
  static constexpr int kPieces = 16 / kRowsPerPiece;
  static constexpr int kLanesPerRow = kGemm == kUp ? 16 : 32;
  // Transposed, staging has a plane for rows 0 to 7 and one for the rest, on different banks.
  static constexpr int kPlaneBytes = 128 * 16 + 64;
  static_assert(2 * kPlaneBytes <= kStagingBytes);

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
    const uint32_t first = kTransposes ? matrix % 2 * kPlaneBytes + (matrix / 2 * 8 + row) * 16
                                       : row * kStagingPitch + matrix * 16;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      store_matrices<kTransposes>(staging_ + first + i * (kTransposes ? 256 : 64), held_ + 4 * i);
    }
    __syncwarp();
    staged_ =
        staging_ + (kTransposes ? lane % 2 * kPlaneBytes + lane / 2 * 16
                                : lane / kLanesPerRow * kStagingPitch + lane % kLanesPerRow * 16);
  }

  // A vector comes from each of four rows. Transposed, a column of the sums is 32 bytes of a row of
  // the result, which two lanes store, so the four vectors are 16 rows of the result apart.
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

  // A row's pre-activations are asked for one piece before their use.
  __device__ __forceinline__ void load_pre() {
    const T* source = static_cast<const T*>(problem_.pre) + pre_;
    load_if(left_ > 0, source, gates_);
    load_if(left_ > 0, source + (pre_width() - problem_.width), ups_);
  }

  __device__ __forceinline__ void differentiate_row() {
    const uint4 staged_grads = load_shared(staged_);
    const float weight = weight_of(0);
    const bool has_columns = left_ > 0;
    float share = 0;
    uint4 hidden_vector, gate_vector, up_vector;
    with_activation(problem_.activation, [&](auto activation) {
      Eight<T> grads(staged_grads), gates(gates_), ups(ups_), hidden;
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
    load_pre();
    if (!has_columns) share = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) share += __shfl_xor_sync(kAllLanes, share, step);
    if (lane_idx() == 0) share_[piece_] = share;
  }

  const Problem& problem_;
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
