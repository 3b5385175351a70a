// The planning before the opening.
//
//   count_pieces  a block for each piece: its routes to each expert, and its tokens on each hop
//   report        sums those over the pieces, and writes the message
//
// Warp roles. All warps are alike.
// Flags. None: a block reads nothing that another block of its kernel writes.
#include "pieces.cuh"

namespace ep::forwarding {
namespace {

constexpr uint32_t kNoBadRoute = 0xffffffff;

__global__ __launch_bounds__(kPieceThreads) void count_pieces(const __grid_constant__ Planning p) {
  __shared__ __align__(16) int experts[kPieceThreads];
  __shared__ uint32_t bad_route;
  const int num_experts = p.shape.num_experts, num_nodes = p.group.num_nodes;
  const Piece piece = p.piece(blockIdx.x);
  int* counts = p.work.counts + int64_t{blockIdx.x} * num_experts;
  uint32_t* visits = p.work.visits + int64_t{blockIdx.x} * num_nodes;
  int* pairs = p.work.pairs + int64_t{blockIdx.x} * num_nodes;
  for (int i = threadIdx.x; i < num_experts; i += kPieceThreads) counts[i] = 0;
  for (int i = threadIdx.x; i < num_nodes; i += kPieceThreads) visits[i] = pairs[i] = 0;
  if (threadIdx.x == 0) bad_route = kNoBadRoute;

  const int num_routes = piece.num_tokens * p.shape.top_k;
  for (int first = 0; first < num_routes; first += kPieceThreads) {
    const int nth = first + threadIdx.x;
    const int64_t route = piece.first_token * p.shape.top_k + nth;
    const int64_t id = nth < num_routes ? p.ids[route] : kNone;
    const int expert = id >= 0 && id < num_experts ? id : kNone;
    Found found = {kNone, 0};
    if (expert != kNone) {
      found.hop = p.group.hops[expert / p.num_local()];
      if (first > 0) found.earlier = __ldcg(counts + expert);
    }
    experts[threadIdx.x] = expert;
    __syncthreads();
    if (id != expert) atomicMin(&bad_route, static_cast<uint32_t>(route));
    if (expert != kNone) atomicAdd(counts + expert, 1);
#pragma unroll 8
    for (int i = 0; i < 8 * warp_idx(); ++i) {
      const int4 four = reinterpret_cast<const int4*>(experts)[i];
      found.earlier +=
          (four.x == expert) + (four.y == expert) + (four.z == expert) + (four.w == expert);
    }
    found.earlier += __popc(__match_any_sync(kAllLanes, expert) & ((1u << lane_idx()) - 1));
    if (nth < num_routes) p.work.found[route] = found;
    const uint32_t same = __match_any_sync(kAllLanes, found.hop);
    if (found.hop != kNone) {
      const uint32_t tokens = __reduce_or_sync(same, 1u << nth / p.shape.top_k);
      if (same >> lane_idx() == 1) {
        atomicOr(visits + found.hop, tokens);
        atomicAdd(pairs + found.hop, __popc(same));
      }
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) p.work.bad_routes[blockIdx.x] = bad_route;
}

// For the whole block, with a column to each lane. Stores in `before` [P, width] the sum of
// value_of over the earlier pieces, and returns the column's total.
template <typename ValueOf>
__device__ int scan_column(int num_pieces, int column, int64_t width, int* before,
                           ValueOf value_of) {
  constexpr int kAtOnce = 12;
  __shared__ int sums[kNumWarps][32];
  int total = 0;
  for (int base = 0; base < num_pieces; base += kNumWarps * kAtOnce) {
    const int first = base + warp_idx() * kAtOnce;
    const int count = column < width ? num_pieces - first : 0;
    int values[kAtOnce], sum = 0, earlier = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum += values[i] = i < count ? value_of(first + i) : 0;
    sums[warp_idx()][lane_idx()] = sum;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kNumWarps; ++warp) {
      if (warp == warp_idx()) earlier = total;
      total += sums[warp][lane_idx()];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i < count) before[(first + i) * width + column] = earlier;
      earlier += values[i];
    }
    __syncthreads();
  }
  return total;
}

__device__ void report_counts(const Planning& p, int expert) {
  const int64_t num_experts = p.shape.num_experts;
  const int total = scan_column(p.work.num_pieces, expert, num_experts, p.work.routes_before,
                                [&](int i) { return p.work.counts[i * num_experts + expert]; });
  if (expert >= num_experts) return;
  for (int hop = warp_idx(); hop < p.group.num_nodes; hop += kNumWarps) {
    p.message_to(hop)[expert] = total;
  }
}

__device__ void report_sizes(const Planning& p) {
  __shared__ int share;
  if (threadIdx.x == 0) share = 0;
  const Scratch& work = p.work;
  const int64_t num_nodes = p.group.num_nodes;
  for (int first = 0; first < num_nodes; first += 32) {
    const int hop = first + lane_idx();
    const int all_rows = scan_column(work.num_pieces, hop, num_nodes, work.rows_before,
                                     [&](int i) { return __popc(p.sent(i, hop)); });
    const int all_pairs = scan_column(work.num_pieces, hop, num_nodes, work.pairs_before,
                                      [&](int i) { return work.pairs[i * num_nodes + hop]; });
    if (hop < num_nodes && warp_idx() == 0) {
      work.rows_before[work.num_pieces * num_nodes + hop] = all_rows;
      work.pairs_before[work.num_pieces * num_nodes + hop] = all_pairs;
    }
    __syncthreads();
    for (int chunk = warp_idx(); chunk < p.shape.num_sizes && hop < num_nodes; chunk += kNumWarps) {
      const int64_t rows =
          chunk < p.shape.num_chunks ? p.in_chunk(work.rows_before, chunk, hop) : 0;
      p.message_to(hop)[p.shape.num_experts + 3 + chunk] = rows;
      if (rows == 0) continue;
      const int64_t words = 2 * int64_t{p.in_chunk(work.pairs_before, chunk, hop)};
      atomicMax(&share, static_cast<int>(ceil_div(words, rows)));
    }
  }
  __syncthreads();
  for (int hop = threadIdx.x; hop < num_nodes; hop += kNumThreads) {
    p.message_to(hop)[p.share_column()] = share;
  }
}

__device__ void report_rest(const Planning& p, int64_t max_recv_rows) {
  __shared__ uint32_t bad_route;
  if (threadIdx.x == 0) bad_route = kNoBadRoute;
  __syncthreads();
  for (int i = threadIdx.x; i < p.work.num_pieces; i += kNumThreads) {
    if (p.work.bad_routes[i] != kNoBadRoute) atomicMin(&bad_route, p.work.bad_routes[i]);
  }
  __syncthreads();
  const int route = bad_route == kNoBadRoute ? kNone : static_cast<int>(bad_route);
  for (int hop = threadIdx.x; hop < p.group.num_nodes; hop += kNumThreads) {
    int64_t* rest = p.message_to(hop) + p.shape.num_experts;
    rest[0] = route == kNone ? kNone : route / p.shape.top_k;
    rest[1] = p.shape.num_tokens > 0 ? p.ids[max(route, 0)] : kNone;
    rest[2] = max_recv_rows;
  }
}

// Block 0 takes the hops, block 1 the bad id, and the others 32 experts each.
__global__ __launch_bounds__(kNumThreads) void report(const __grid_constant__ Planning p,
                                                      int64_t max_recv_rows) {
  if (blockIdx.x == 0) return report_sizes(p);
  if (blockIdx.x == 1) return report_rest(p, max_recv_rows);
  report_counts(p, 32 * (blockIdx.x - 2) + lane_idx());
}

}  // namespace

int64_t scratch_bytes(const Shape& shape, int num_nodes) {
  return Scratch(shape, num_nodes, nullptr).num_bytes;
}

void count(const Call& call, int64_t max_recv_rows, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  const Planning p(call);
  run(count_pieces, p.work.num_pieces, kPieceThreads, stream, p);
  run(report, 2 + blocks_for(p.shape.num_experts, 32), kNumThreads, stream, p, max_recv_rows);
}

std::array<const void*, 2> counting_kernels() {
  return {reinterpret_cast<const void*>(count_pieces), reinterpret_cast<const void*>(report)};
}

}  // namespace ep::forwarding
