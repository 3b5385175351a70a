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

// For one warp: target = the sum of the lanes' terms, over bytes [begin, end), at most kShortPart.
// All loads of eight terms are in flight at once.
constexpr int kShortPart = 1024;

template <typename T>
__device__ void sum_short_part(char* target, const Term& term, int begin, int end) {
  constexpr int kTerms = 8;
  const int a = min(begin + 16 * lane_idx(), end - 16), b = min(a + 512, end - 16);
  const uint32_t present = __ballot_sync(kAllLanes, term.row != nullptr);
  Floats<T, uint4> sum_a, sum_b;
#pragma unroll 1
  for (int first = 0; first < 32 && present >> first; first += kTerms) {
    uint4 in_a[kTerms], in_b[kTerms];
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      const char* row = broadcast(term.row, first + j);
      in_a[j] = in_b[j] = {};
      if (row != nullptr) {
        in_a[j] = load_row_part<kLastUse>(reinterpret_cast<const uint4*>(row + a));
        in_b[j] = load_row_part<kLastUse>(reinterpret_cast<const uint4*>(row + b));
      }
    }
#pragma unroll
    for (int j = 0; j < kTerms; ++j) {
      const float weight = __shfl_sync(kAllLanes, term.weight, first + j);
      sum_a.add(in_a[j], weight);
      sum_b.add(in_b[j], weight);
    }
  }
  // Lanes past the end have repeated the last vector, and store the same value.
  *reinterpret_cast<uint4*>(target + a) = sum_a.round();
  *reinterpret_cast<uint4*>(target + b) = sum_b.round();
}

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
  const uint32_t leaders = __ballot_sync(kAllLanes, leads);

#pragma unroll 1
  for (int offset = begin; offset < end; offset += piece) {
    const int bytes = min(piece, end - offset);
    buffer.start_load<kLastUse>(place, term.row + offset, term.row ? bytes : 0);
    buffer.wait();
    char* in = buffer.data();
#pragma unroll 1
    for (uint32_t rest = leaders; rest; rest &= rest - 1) {
      const uint32_t members = __shfl_sync(kAllLanes, group, __ffs(rest) - 1);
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
      in += __popc(members) * piece;
    }
    fence_proxy_shared();
    __syncwarp();
    if (leads || (term.row && !group)) bulk_store(target + offset, buffer.data() + place, bytes);
    bulk_commit();
  }
}

#endif

}  // namespace ep
