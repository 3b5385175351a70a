// Copies rows, each read once and stored to one or more places.
#pragma once

#include "probe.cuh"
#include "rows.cuh"
#include "sync.cuh"

namespace ep {

// Row i of `targets`, for each i in target_rows[0, num_targets), or for `row` if that is null.
struct Copy {
  const char* source;
  const int* target_rows;
  int num_targets;
  int row;
  bool is_remote;
};

// Cuts rows into pieces that fit a warp's buffer, and pieces into tasks. Short rows share a
// buffer, one to a lane, so that they too keep many bytes in flight.
class RowCopier {
 public:
  __device__ RowCopier(Buffer& buffer, char* targets, int num_rows, int row_bytes,
                       LinkTimeline* timeline = nullptr, int num_blocks = gridDim.x)
      : buffer_(buffer), targets_(targets), timeline_(timeline), row_bytes_(row_bytes) {
    constexpr int kVectorBatchBytes = 8192;
    const int capacity = buffer.bytes() ? buffer.bytes() : max(row_bytes, kVectorBatchBytes);
    piece_bytes_ = piece_bytes(row_bytes, capacity);
    pieces_per_row_ = ceil_div(row_bytes, piece_bytes_);
    num_pieces_ = num_rows * pieces_per_row_;  // cut rows are long, so this fits
    batch_ = items_per_task(num_pieces_, min(32, capacity / piece_bytes_), num_blocks);
  }

  __device__ int num_tasks() const { return ceil_div(num_pieces_, batch_); }
  __device__ int pieces_per_row() const { return pieces_per_row_; }
  __device__ int batch() const { return batch_; }

  // For one warp. describe(i) gives the Copy of row i.
  template <typename Describe>
  __device__ void run(int task, Describe describe) {
    move(task * batch_, min(batch_, num_pieces_ - task * batch_), describe);
  }

  // The same for at most a batch of pieces.
  template <typename Describe>
  __device__ void move(int first, int count, Describe describe) {
#if EP_HAS_TMA
    if (buffer_.bytes()) {
      Copy copy = {};
      int offset = 0, bytes = 0;
      if (lane_idx() < count) {
        copy = describe((first + lane_idx()) / pieces_per_row_);
        offset = (first + lane_idx()) % pieces_per_row_ * piece_bytes_;
        bytes = min(piece_bytes_, row_bytes_ - offset);
      }
      const int slot = lane_idx() * piece_bytes_;
      buffer_.start_load(slot, copy.source + offset, bytes);
      const uint64_t since = time_for(timeline_);
      int row = copy.target_rows ? copy.target_rows[0] : copy.row;
      buffer_.wait();
      mark_busy(timeline_, since, copy.is_remote);
      for (int j = 0; j < copy.num_targets; ++j) {
        if (j > 0) row = copy.target_rows[j];
        bulk_store(target(row) + offset, buffer_.data() + slot, bytes);
      }
      bulk_commit();
      return;
    }
#endif
    for (int i = 0; i < count; ++i) {
      const Copy copy = describe(first + i);
      with_vector(row_bytes_, [&](auto vector) { copy_by_vectors<decltype(vector)>(copy); });
    }
  }

 private:
  __device__ char* target(int row) const { return targets_ + int64_t{row} * row_bytes_; }

  template <typename Vector>
  __device__ void copy_by_vectors(const Copy& copy) const {
    constexpr int kUnroll = 8;
    const int num_vectors = row_bytes_ / sizeof(Vector);
    const Vector* source = reinterpret_cast<const Vector*>(copy.source);
    for (int first = lane_idx(); first < num_vectors; first += 32 * kUnroll) {
      Vector vectors[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + 32 * u < num_vectors) vectors[u] = __ldcg(source + first + 32 * u);
      }
      for (int j = 0; j < copy.num_targets; ++j) {
        Vector* out =
            reinterpret_cast<Vector*>(target(copy.target_rows ? copy.target_rows[j] : copy.row));
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          if (first + 32 * u < num_vectors) out[first + 32 * u] = vectors[u];
        }
      }
    }
  }

  Buffer& buffer_;
  char* targets_;
  LinkTimeline* timeline_;
  int row_bytes_, piece_bytes_, pieces_per_row_, num_pieces_, batch_;
};

// Cuts rows that go through registers into pieces, and pieces into tasks, as RowCopier does.
template <typename Piece>
struct PieceTasks {
  Piece piece;
  int num_pieces, batch;

  __device__ PieceTasks(const Piece& empty, int num_rows)
      : piece(empty),
        num_pieces(num_rows * piece.pieces_per_row()),
        batch(items_per_task(num_pieces, 2)) {}

  __device__ int num_tasks() const { return ceil_div(num_pieces, batch); }

  template <typename Move>
  __device__ void run(int task, Move move) {
#pragma unroll 1
    for (int i = task * batch; i < min((task + 1) * batch, num_pieces); ++i) {
      move(piece, i / piece.pieces_per_row(), i % piece.pieces_per_row());
    }
  }
};

}  // namespace ep
