// Sums rows in float, in the order of their terms, and rounds once.
#pragma once

#include "probe.cuh"
#include "rows.cuh"
#include "sync.cuh"

namespace ep {

struct Sum {
  char* target;  // null: nothing to do
  const int* terms;
  int num_terms;
};

// Where it does not use the buffer, a lane keeps kUnroll vectors in flight.
template <typename T, int kUnroll = 7>
class RowSummer {
 public:
  // `weights` goes with `rows` and may be null. `slots` is this rank's window.
  __device__ RowSummer(Buffer& buffer, const char* rows, const float* weights, const char* slots,
                       int row_bytes)
      : buffer_(buffer), rows_(rows), weights_(weights), slots_(slots), row_bytes_(row_bytes) {}

  // The targets are on other ranks, so the sums leave by bulk stores, which the caller must drain.
  __device__ void push_in_bulk(LinkTimeline* timeline) {
    pushes_ = true;
    timeline_ = timeline;
  }

  // For one warp. Lane i < count brings one Sum.
  __device__ void run(const Sum& mine, int count) {
    Sum next;
    int next_term;
    const auto fetch = [&](int i) {
      next = {broadcast(mine.target, i), broadcast(mine.terms, i),
              __shfl_sync(kAllLanes, mine.num_terms, i)};
      next_term = lane_idx() < next.num_terms ? next.terms[lane_idx()] : kNoRoute;
    };
    fetch(0);
    for (int i = 0; i < count; ++i) {
      const Sum sum = next;
      [[maybe_unused]] const int term = next_term;
      if (i + 1 < count) fetch(i + 1);
      if (sum.target == nullptr) continue;
#if EP_HAS_TMA
      if (buffer_.bytes() && sum.num_terms <= 32) {
        sum_in_buffer(sum.target, term);
        continue;
      }
#endif
      sum_by_vectors(sum);
    }
  }

  // For one warp.
  __device__ void sum_by_vectors(const Sum& sum) const {
    with_vector(row_bytes_, [&](auto vector) {
      if constexpr (sizeof(vector) >= sizeof(T)) sum_vectors<decltype(vector)>(sum);
    });
  }

  // For one warp.
  __device__ static bool is_empty(const Sum& sum) {
    bool any = false;
    for (int j = lane_idx(); j < sum.num_terms; j += 32) any |= counts(sum.terms[j]);
    return !__any_sync(kAllLanes, any);
  }

  __device__ static bool counts(int term) { return term >= 0 || term <= kFirstSlot; }
  __device__ float weight_of(int term) const { return is_weighted(term) ? weights_[term] : 1.f; }
  __device__ const char* row_of(int term) const {
    return term >= 0 ? rows_ + int64_t{term} * row_bytes_
                     : slots_ + int64_t{kFirstSlot - term} * row_bytes_;
  }

 private:
  __device__ bool is_weighted(int term) const { return weights_ && term >= 0; }

#if EP_HAS_TMA
  // Each lane brings one term. The buffer takes the same piece of every term's row at once.
  __device__ void sum_in_buffer(char* target, int term) {
    const int lane = lane_idx();
    const uint32_t present = __ballot_sync(kAllLanes, counts(term));
    const int n = __popc(present);
    if (present & (present + 1)) {  // close the gaps
      term = __shfl_sync(kAllLanes, term, lane < n ? __fns(present, 0, lane + 1) : 0);
    }
    if (lane >= n) term = kNoRoute;
    const bool plain_copy = n == 1 && !__any_sync(kAllLanes, is_weighted(term));
    const char* source = row_of(term);
    const float weight = weight_of(term);
    const int piece = piece_bytes(row_bytes_, buffer_.bytes() / max(n, 1) / 16 * 16);

    for (int offset = 0; offset < row_bytes_; offset += piece) {
      const int bytes = min(piece, row_bytes_ - offset);
      buffer_.start_load(lane * piece, source + offset, lane < n ? bytes : 0);
      buffer_.wait();
      if (plain_copy) {
        store_buffer(target + offset, bytes);
        continue;
      }
      const uint4* in = reinterpret_cast<const uint4*>(buffer_.data());
      uint4* out = reinterpret_cast<uint4*>(pushes_ ? buffer_.data() : target + offset);
      const int num_vectors = bytes / 16, stride = piece / 16;
      for (int first = 0; first < num_vectors; first += 64) {
        // Lanes past the end repeat the last vector, and do not store it.
        const int a = min(first + lane, num_vectors - 1), b = min(a + 32, num_vectors - 1);
        Floats<T, uint4> sum_a, sum_b;
#pragma unroll 2
        for (int j = 0; j < n; ++j) {
          const float w = __shfl_sync(kAllLanes, weight, j);
          sum_a.add(in[j * stride + a], w);
          sum_b.add(in[j * stride + b], w);
        }
        if (first + lane < num_vectors) out[a] = sum_a.round();
        if (first + lane + 32 < num_vectors) out[b] = sum_b.round();
      }
      if (pushes_) {  // the sums have taken the first term's place
        fence_proxy_shared();
        __syncwarp();
        store_buffer(target + offset, bytes);
      }
    }
  }

  __device__ void store_buffer(char* target, int bytes) {
    const uint64_t since = time_for(timeline_);
    if (lane_idx() == 0) bulk_store(target, buffer_.data(), bytes);
    bulk_commit();
    if (timeline_ == nullptr) return;
    bulk_wait_read();
    __syncwarp();
    mark_busy(timeline_, since, true);
  }
#endif

  template <typename Vector>
  __device__ void sum_vectors(const Sum& sum) const {
    const int num_vectors = row_bytes_ / sizeof(Vector);
    for (int first = lane_idx(); first < num_vectors; first += 32 * kUnroll) {
      Floats<T, Vector> totals[kUnroll];
      for (int j = 0; j < sum.num_terms; ++j) {
        const int term = sum.terms[j];
        if (!counts(term)) continue;
        const Vector* in = reinterpret_cast<const Vector*>(row_of(term));
        const float weight = weight_of(term);
        Vector vectors[kUnroll];
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          vectors[u] = __ldcg(in + min(first + 32 * u, num_vectors - 1));
        }
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) totals[u].add(vectors[u], weight);
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (first + 32 * u < num_vectors) {
          reinterpret_cast<Vector*>(sum.target)[first + 32 * u] = totals[u].round();
        }
      }
    }
  }

  Buffer& buffer_;
  const char* rows_;
  const float* weights_;
  const char* slots_;
  int row_bytes_;
  bool pushes_ = false;
  LinkTimeline* timeline_ = nullptr;
};

}  // namespace ep
