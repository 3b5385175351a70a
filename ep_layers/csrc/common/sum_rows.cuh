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

  // As `run`, after push_in_bulk, for sums whose terms are all rows. Short rows are loaded for
  // several sums at once, or too few bytes would be in flight.
  __device__ void push(const Sum& mine, int count) {
#if EP_HAS_TMA
    const int room = min(buffer_.bytes() / row_bytes_, 32);
    if (room > 1 && __all_sync(kAllLanes, mine.num_terms <= 32))
      return push_together(mine, count, room);
#endif
    run(mine, count);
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
        store(lane == 0 ? target + offset : nullptr, 0, bytes);
        continue;
      }
      add_up(0, n, weight, piece, bytes, pushes_ ? buffer_.data() : target + offset);
      if (pushes_) {  // the sums have taken the first term's place
        fence_proxy_shared();
        __syncwarp();
        store(lane == 0 ? target + offset : nullptr, 0, bytes);
      }
    }
  }

  // Adds `bytes` of the n terms that lanes `first_lane` and on have loaded, `piece` bytes apart.
  __device__ void add_up(int first_lane, int n, float weight, int piece, int bytes,
                         char* target) const {
    const uint4* in = reinterpret_cast<const uint4*>(buffer_.data() + first_lane * piece);
    uint4* out = reinterpret_cast<uint4*>(target);
    const int lane = lane_idx(), num_vectors = bytes / 16, stride = piece / 16;
    for (int first = 0; first < num_vectors; first += 64) {
      // Lanes past the end repeat the last vector, and do not store it.
      const int a = min(first + lane, num_vectors - 1), b = min(a + 32, num_vectors - 1);
      Floats<T, uint4> sum_a, sum_b;
#pragma unroll 2
      for (int j = 0; j < n; ++j) {
        const float w = __shfl_sync(kAllLanes, weight, first_lane + j);
        sum_a.add(in[j * stride + a], w);
        sum_b.add(in[j * stride + b], w);
      }
      if (first + lane < num_vectors) out[a] = sum_a.round();
      if (first + lane + 32 < num_vectors) out[b] = sum_b.round();
    }
  }

  // Each lane with a target stores a part of the buffer there.
  __device__ void store(char* target, int offset, int bytes) {
    const uint64_t since = time_for(timeline_);
    if (target) bulk_store(target, buffer_.data() + offset, bytes);
    bulk_commit();
    if (timeline_ == nullptr) return;
    bulk_wait_read();
    __syncwarp();
    mark_busy(timeline_, since, true);
  }

  // The sums of lanes [first, last), whose terms fill the buffer once. `term` is this lane's.
  struct Filling {
    int first, last, term;
  };

  // Consecutive sums share the buffer, which has room for so many rows. One that is too long for it
  // is a filling of its own.
  __device__ void push_together(const Sum& mine, int count, int room) {
    const int lane = lane_idx(), n = lane < count && mine.target ? mine.num_terms : 0;
    const int end = inclusive_sum(n), start = end - n;
    const auto filling_from = [&](int first) {
      const int base = __shfl_sync(kAllLanes, start, first);
      const int last =
          min(max(__popc(__ballot_sync(kAllLanes, end <= base + room)), first + 1), count);
      const int* term = nullptr;
#pragma unroll 1
      for (int i = first; i < last; ++i) {
        const int nth = base + lane - __shfl_sync(kAllLanes, start, i);
        const int* terms = broadcast(mine.terms, i);
        const int num_terms = __shfl_sync(kAllLanes, n, i);
        if (nth >= 0 && nth < num_terms) term = terms + nth;
      }
      return Filling{first, last, term ? *term : kNoRoute};
    };
    for (Filling next = filling_from(0); next.first < count;) {
      const auto [first, last, term] = next;
      next = filling_from(last);
      if (__shfl_sync(kAllLanes, n, first) > room) {
        sum_in_buffer(broadcast(mine.target, first), term);
        continue;
      }
      buffer_.start_load(lane * row_bytes_, row_of(term), term >= 0 ? row_bytes_ : 0);
      const float weight = weight_of(term);
      const int place = start - __shfl_sync(kAllLanes, start, first);
      const bool is_in = lane >= first && lane < last && n > 0;
      buffer_.wait();
      uint32_t adding = __ballot_sync(kAllLanes, is_in && (n > 1 || weights_));
      for (; adding; adding &= adding - 1) {
        const int i = __ffs(adding) - 1, at = __shfl_sync(kAllLanes, place, i);
        add_up(at, __shfl_sync(kAllLanes, n, i), weight, row_bytes_, row_bytes_,
               buffer_.data() + at * row_bytes_);
      }
      fence_proxy_shared();
      __syncwarp();
      store(is_in ? mine.target : nullptr, place * row_bytes_, row_bytes_);
    }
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
