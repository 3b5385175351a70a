// Moves FP8 rows as RowCopier moves plain ones. Bulk loads bring whole rows to the warp's buffer,
// where they fit, and from there they pass through registers to be cast or expanded. Rows that
// stay FP8 leave by bulk stores.
#pragma once

#include "../common/copy_rows.cuh"
#include "../common/pieces.cuh"

namespace ep {

// kStages: from x to the window, and otherwise from a window to the output.
template <typename T, bool kStages>
class Fp8Mover {
 public:
  __device__ Fp8Mover(Buffer& buffer, const Operation& op, const Output& output, int num_rows,
                      int num_blocks)
      : buffer_(buffer), op_(op), output_(output) {
    const int fit = buffer.bytes() / source_bytes();
    batch_ = items_per_task(num_rows, max(min(fit, 32), 1), num_blocks);
  }

  __device__ int pieces_per_row() const { return 1; }
  __device__ int batch() const { return batch_; }

  // For one warp: at most a batch of rows. describe(i) gives the Copy of row i.
  template <typename Describe>
  __device__ void move(int first, int count, Describe describe) {
    Copy mine = {};
    if (lane_idx() < count) mine = describe(first + lane_idx());
    const int bytes = source_bytes();
    const bool in_buffer = bytes <= buffer_.bytes();
#if EP_HAS_TMA
    if (in_buffer) {
      buffer_.start_load(lane_idx() * bytes, mine.source, lane_idx() < count ? bytes : 0);
      const uint64_t since = time_for(op_.channel.probe.timeline);
      buffer_.wait();
      mark_busy(op_.channel.probe.timeline, since, mine.is_remote);
      mine.source = buffer_.data() + lane_idx() * bytes;
      if (!kStages && (op_.header.encoding & kStaysFp8) && op_.header.hidden % 16 == 0) {
        return store_in_bulk(mine, count);
      }
    }
#endif
    with_piece<T, 112, kStages>(op_.header, [&](auto piece) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const Copy copy = {broadcast(mine.source, i), broadcast(mine.target_rows, i),
                           __shfl_sync(kAllLanes, mine.num_targets, i),
                           __shfl_sync(kAllLanes, mine.row, i)};
#pragma unroll 1
        for (int index = 0; index < piece.pieces_per_row(); ++index) {
          move_piece(piece, copy, index, in_buffer);
        }
      }
    });
  }

 private:
  __device__ int source_bytes() const {
    return kStages ? op_.header.row_bytes() : op_.header.wire_bytes();
  }

#if EP_HAS_TMA
  // Each lane has one row in the buffer. Scales too short for a bulk store go a row at a time.
  __device__ void store_in_bulk(const Copy& mine, int count) const {
    const int hidden = op_.header.hidden, num_scales = ceil_div(hidden, 128);
    const bool with_scales =
        (4 * num_scales | reinterpret_cast<uintptr_t>(output_.scales)) % 16 == 0;
#pragma unroll 1
    for (int j = 0; j < mine.num_targets; ++j) {
      const int64_t row = mine.target_rows[j];
      bulk_store(output_.rows + row * hidden, mine.source, hidden);
      if (with_scales) {
        bulk_store(output_.scales + row * num_scales, mine.source + hidden, 4 * num_scales);
      }
    }
    bulk_commit();
#pragma unroll 1
    for (int i = 0; i < count && !with_scales; ++i) {
      const float* scales = reinterpret_cast<const float*>(broadcast(mine.source, i) + hidden);
      const int* rows = broadcast(mine.target_rows, i);
      const int total = num_scales * __shfl_sync(kAllLanes, mine.num_targets, i);
#pragma unroll 1
      for (int n = lane_idx(); n < total; n += 32) {
        const int64_t row = rows[n / num_scales];
        output_.scales[row * num_scales + n % num_scales] = scales[n % num_scales];
      }
    }
  }
#endif

  template <typename Piece>
  __device__ void move_piece(Piece& piece, const Copy& copy, int index, bool in_buffer) const {
    if constexpr (kStages) {
      piece.load_input(copy.source, index);
      piece.store_wire(op_.channel.window(op_.channel.rank) + copy.row * op_.header.wire_bytes());
    } else {
      in_buffer ? piece.template load_wire<kInBuffer>(copy.source, index)
                : piece.load_wire(copy.source, index);
#pragma unroll 1
      for (int j = 0; j < copy.num_targets; ++j) piece.store_output(output_, copy.target_rows[j]);
    }
  }

  Buffer& buffer_;
  const Operation& op_;
  const Output& output_;
  int batch_;
};

// T is the rows' type if they are cast to FP8, and void if they are not.
template <typename T, bool kStages>
__device__ auto make_mover(Buffer& buffer, const Operation& op, const Output& output,
                           int num_rows) {
  const int num_blocks = kStages ? gridDim.x : num_staying_blocks(op.channel);
  if constexpr (std::is_void_v<T>) {
    char* targets = kStages ? op.channel.window(op.channel.rank) : output.rows;
    return RowCopier(buffer, targets, num_rows, op.header.row_bytes(), op.channel.probe.timeline,
                     num_blocks);
  } else {
    return Fp8Mover<T, kStages>(buffer, op, output, num_rows, num_blocks);
  }
}

}  // namespace ep
