// Each block is a lane, which moves its share of every message and needs no other block. In each of
// its rounds it copies a piece for every other hop to the heap, puts it, and takes the pieces that
// have come. The ranks of a rail have the same sizes, so their lanes make the same rounds.
//
// Warp roles. All warps copy. Warp w puts to hops w, w + 16, ..., and warp 0 does the waiting.
//
// Flags. signals[slot][hop] counts the pieces that have landed in that slot. Each put carries its
// own signal, so none needs a fence. Nothing is acknowledged: a relay's piece of round s proves
// that it has ended round s - 1, so the two slots of that round are free again, there and here.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "../common/rows.cuh"
#include "hop.h"

namespace ep {
namespace {

// For the whole block.
__device__ void copy(char* target, const char* source, int64_t bytes) {
  const auto bits = reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source);
  with_vector((bits | bytes) % 16, [&](auto vector) {
    using Vector = decltype(vector);
    const int64_t count = bytes / static_cast<int64_t>(sizeof(Vector));
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += kHopThreads) {
      reinterpret_cast<Vector*>(target)[i] = __ldcg(reinterpret_cast<const Vector*>(source) + i);
    }
  });
}

__device__ int64_t share_of(const HopPart& part) {
  return round_up(ceil_div(part.bytes, int64_t{gridDim.x}), int64_t{16});
}

// A lane's message is its shares of the parts, end to end. For each part's bytes in [begin, end) of
// that, calls body(part, where they start in the part, where they start from `begin`, how many).
template <typename Body>
__device__ void for_each_span(const HopArgs& args, int64_t begin, int64_t end, Body body) {
  int64_t start = 0;
  for (const HopPart& part : args.parts) {
    const int64_t share = share_of(part), own = blockIdx.x * share;
    const int64_t first = max(begin, start), last = min(end, start + min(share, part.bytes - own));
    if (first < last) body(part, own + first - start, first - begin, last - first);
    start += share;
  }
}

// For one warp. False if the host aborts, which it does when the call's deadline has passed.
__device__ bool wait_for_pieces(const HopArgs& args, uint64_t* signals, uint64_t count) {
  constexpr int kPollsPerHostRead = 4096;
  bool has_all = true;
  for (int hop = lane_idx(); hop < args.num_nodes && has_all; hop += 32) {
    for (int polls = 1; hop != args.own_hop && load_acquire_system(signals + hop) < count;) {
      if (++polls % kPollsPerHostRead != 0) continue;
      polls = 0;
      if (!(has_all = !load_relaxed_system(args.aborted))) break;
    }
  }
  if (!__all_sync(kAllLanes, has_all)) return false;
  // On some machines a signal shows before the data that the network card wrote ahead of it. A test
  // that succeeds, as this one always does, has NVSHMEM flush them.
  if (lane_idx() == 0) nvshmem_uint64_test_all(signals, args.num_nodes, nullptr, NVSHMEM_CMP_GE, 0);
  __syncwarp();
  return true;
}

__global__ __launch_bounds__(kHopThreads) void hop(const __grid_constant__ HopArgs args) {
  // A relay may be gone by now, and NVSHMEM takes a put that cannot be delivered for a fatal error.
  if (__syncthreads_or(threadIdx.x == 0 && load_relaxed_system(args.aborted))) return;
  const int n = args.num_nodes, own = args.own_hop;
  uint64_t* counters = reinterpret_cast<uint64_t*>(args.region) + blockIdx.x * (1 + 2 * n);
  char* pieces = args.region + counter_bytes(n) + blockIdx.x * 4 * n * kLanePieceBytes;
  int64_t total = 0;
  for (const HopPart& part : args.parts) total += share_of(part);

  uint64_t round = counters[0];
  for (int64_t begin = 0; begin < total; begin += kLanePieceBytes, ++round) {
    const int64_t end = min(begin + kLanePieceBytes, total);
    uint64_t* signals = counters + 1 + round % 2 * n;
    char* inbox = pieces + round % 2 * 2 * n * kLanePieceBytes;
    char* outbox = inbox + n * kLanePieceBytes;
    for_each_span(args, begin, end, [&](const HopPart& part, int64_t at, int64_t to, int64_t size) {
      for (int hop = 0; hop < n; ++hop) {
        const int64_t offset = hop * part.bytes + at;
        if (hop == own && !part.moves_own) continue;
        char* target = hop == own ? part.target + offset : outbox + hop * kLanePieceBytes + to;
        copy(target, part.source + offset, size);
      }
    });
    fence_system();  // the network card reads the pieces
    __syncthreads();
    for (int turn = 1 + warp_idx(); turn < n; turn += kHopThreads / 32) {
      const int hop = (own + turn) % n;
      nvshmemx_putmem_signal_nbi_warp(inbox + own * kLanePieceBytes, outbox + hop * kLanePieceBytes,
                                      end - begin, signals + own, 1, NVSHMEM_SIGNAL_ADD,
                                      args.pes[hop]);
    }
    if (!__syncthreads_and(warp_idx() != 0 || wait_for_pieces(args, signals, round / 2 + 1)))
      return;
    for_each_span(
        args, begin, end, [&](const HopPart& part, int64_t at, int64_t from, int64_t size) {
          for (int hop = 0; hop < n; ++hop) {
            if (hop == own) continue;
            copy(part.target + hop * part.bytes + at, inbox + hop * kLanePieceBytes + from, size);
          }
        });
  }
  if (threadIdx.x == 0) counters[0] = round;
}

__global__ void quiet() { nvshmem_quiet(); }

}  // namespace

const void* hop_kernel() { return reinterpret_cast<const void*>(hop); }
const void* quiet_kernel() { return reinterpret_cast<const void*>(quiet); }

}  // namespace ep
