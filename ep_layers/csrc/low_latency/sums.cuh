// Combine's sums for a few tokens, where a warp's instructions count for more than its bytes.
// Both kinds take rows of whole 16-byte vectors, and at most 32 routes to a token.
#pragma once

#include "../common/rows.cuh"

namespace ep {

// A row to add, or none: one for each lane.
struct Term {
  const char* row;
  float weight;
};

constexpr int kShortPart = 1024;

// For one warp: the sum of the lanes' terms, over kShortPart bytes from `begin` or the rest of the
// row. All loads of eight terms are in flight at once.
template <typename T>
class ShortSum {
 public:
  __device__ ShortSum(const Term& term, int begin, int row_bytes)
      : a_(min(begin + 16 * lane_idx(), row_bytes - 16)), b_(min(a_ + 512, row_bytes - 16)) {
    constexpr int kTerms = 8;
    Floats<T, uint4> sum_a, sum_b;
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kAllLanes, term.row != nullptr); lanes;) {
      // Spare places repeat a term. Behind conditions, the compiler would make the loads in turns.
      uint4 in_a[kTerms], in_b[kTerms];
      float weights[kTerms];
      const int count = __popc(lanes);
      int lane = 0;
#pragma unroll
      for (int j = 0; j < kTerms; ++j, lanes &= lanes - 1) {
        if (lanes) lane = __ffs(lanes) - 1;
        const char* row = broadcast(term.row, lane);
        weights[j] = __shfl_sync(kAllLanes, term.weight, lane);
        in_a[j] =
            load_row_part<kLastUse>(reinterpret_cast<const uint4*>(row + (lanes ? a_ : begin)));
        in_b[j] =
            load_row_part<kLastUse>(reinterpret_cast<const uint4*>(row + (lanes ? b_ : begin)));
      }
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kTerms; ++j) {
        if (j >= count) break;
        sum_a.add(in_a[j], weights[j]);
        sum_b.add(in_b[j], weights[j]);
      }
    }
    at_a_ = sum_a.round(), at_b_ = sum_b.round();
  }

  // Lanes past the end have repeated the last vector, and store the same value.
  __device__ void store(char* row) const {
    *reinterpret_cast<uint4*>(row + a_) = at_a_;
    *reinterpret_cast<uint4*>(row + b_) = at_b_;
  }

 private:
  int a_, b_;
  uint4 at_a_, at_b_;
};

#if EP_HAS_TMA

// For one warp: several sums at once, over bytes [begin, end). `group` names the lanes of this
// lane's sum, which all have its `target`. The buffer takes a piece of every term's row; each sum
// is made in place of its first term's piece, and sent from there. A sum of no rows is skipped,
// and a row in no group is sent to its lane's target untouched.
template <typename T>
__device__ void sum_and_push(Buffer& buffer, char* target, uint32_t group, const Term& term,
                             int begin, int end) {
  const int lane = lane_idx();
  const uint32_t present = __ballot_sync(kAllLanes, term.row != nullptr);
  const int n = __popc(present);
  if (n == 0) return;
  int piece = end - begin;
  while (n * piece > buffer.bytes()) piece = round_up(piece / 2, 16);
  const int place = __popc(present & ((1u << lane) - 1)) * piece;
  group &= present;
  const bool leads = __ffs(group) - 1 == lane;
  const bool is_whole = __popc(group) == 1 && term.weight == 1.f;  // its own sum
  const uint32_t leaders = __ballot_sync(kAllLanes, leads && !is_whole);

#pragma unroll 1
  for (int offset = begin; offset < end; offset += piece) {
    const int bytes = min(piece, end - offset);
    buffer.start_load<kLastUse>(place, term.row + offset, term.row ? bytes : 0);
    buffer.wait();
#pragma unroll 1
    for (uint32_t rest = leaders; rest; rest &= rest - 1) {
      const uint32_t members = __shfl_sync(kAllLanes, group, __ffs(rest) - 1);
      char* in = buffer.data() + __shfl_sync(kAllLanes, place, __ffs(rest) - 1);
#pragma unroll 1
      for (int first = 0; first < bytes; first += 1024) {
        const int a = first + 16 * lane, b = a + 512;
        Floats<T, uint4> sum_a, sum_b;
        const char* from = in;
#pragma unroll 1
        for (uint32_t lanes = members; lanes; lanes &= lanes - 1, from += piece) {
          const float weight = __shfl_sync(kAllLanes, term.weight, __ffs(lanes) - 1);
          sum_a.add(a < bytes ? *reinterpret_cast<const uint4*>(from + a) : uint4{}, weight);
          sum_b.add(b < bytes ? *reinterpret_cast<const uint4*>(from + b) : uint4{}, weight);
        }
        if (a < bytes) *reinterpret_cast<uint4*>(in + a) = sum_a.round();
        if (b < bytes) *reinterpret_cast<uint4*>(in + b) = sum_b.round();
      }
    }
    fence_proxy_shared();
    __syncwarp();
    if (leads || (term.row && !group)) bulk_store(target + offset, buffer.data() + place, bytes);
    bulk_commit();
  }
}

#endif

}  // namespace ep
