// Four kernels, two on each side of the opening. Each chunk's U slots are cut into pieces of 32,
// so that one word says which of a piece's tokens take a hop.
//
//   count_pieces  a block for each piece: its routes to each expert, and its tokens on each hop
//   report        sums those over the pieces, and writes the message
//   lay_out       from all ranks' reports: where rows go, and this rank's results
//   list_sends    a block for each piece and hop: the rows that it sends, and their routes
//
// Warp roles. All warps are alike.
// Flags. A block reads nothing that another block of its kernel writes.
//   the summary's ticket  publishes to the host what the kernels before list_sends have written.
#include "../common/ptx.cuh"
#include "../host.h"
#include "planning.h"
#include "record.cuh"

namespace ep::forwarding {
namespace {

constexpr int kPieceThreads = 256;
constexpr int kNone = -1;
constexpr uint32_t kNoBadRoute = 0xffffffff;
constexpr int kPendingFields = 7;

struct alignas(8) Found {
  int hop;      // kNone where there is no good route
  int earlier;  // routes to the same expert, before this one in its piece
};

// Call::scratch. P counts the pieces of all chunks.
struct Scratch {
  int pieces_per_chunk, num_pieces;
  int64_t num_bytes = 0;
  Found* found;          // [T, K]
  int* counts;           // [P, E]
  uint32_t* visits;      // [P, n]: a bit for each token that takes the hop
  int* pairs;            // [P, n]: the routes that take the hop
  uint32_t* bad_routes;  // [P]: the first
  int* routes_before;    // [P, E]: `counts`, summed over the earlier pieces
  int* rows_before;      // [P + 1, n]: the rows sent by the earlier pieces
  int* pairs_before;     // [P + 1, n]
  int* record_width;
  int64_t* totals;        // [E]: all ranks' routes
  int64_t* first_rows;    // [E]: of this rank's routes, on the expert's rank
  int64_t* ends;          // [E]: of the expert's padding there
  int* first_slots;       // [C, n]: each hop's first row in a chunk
  int64_t* chunk_starts;  // [C]

  Scratch(const Shape& shape, int64_t num_nodes, char* memory)
      : pieces_per_chunk((shape.chunk_tokens + 31) / 32),
        num_pieces(shape.num_chunks * pieces_per_chunk) {
    const auto take = [&](auto*& array, int64_t length) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(memory) + num_bytes;
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(address);
      num_bytes += (length * sizeof(*array) + 7) / 8 * 8;
    };
    const int64_t num_experts = shape.num_experts;
    take(found, int64_t{shape.num_tokens} * shape.top_k);
    take(counts, num_pieces * num_experts);
    take(visits, num_pieces * num_nodes);
    take(pairs, num_pieces * num_nodes);
    take(bad_routes, num_pieces);
    take(routes_before, num_pieces * num_experts);
    take(rows_before, (num_pieces + 1) * num_nodes);
    take(pairs_before, (num_pieces + 1) * num_nodes);
    take(record_width, 1);
    take(totals, num_experts);
    take(first_rows, num_experts);
    take(ends, num_experts);
    take(first_slots, shape.num_chunks * num_nodes);
    take(chunk_starts, shape.num_chunks);
  }
};

struct Piece {
  int64_t first_token;
  int num_slots, num_tokens;
};

struct Planning : Call {
  Scratch work;

  explicit Planning(const Call& call) : Call(call), work(shape, group.num_nodes, scratch) {}

  __device__ int num_local() const { return shape.num_experts / group.num_ranks; }

  __device__ int share_column() const { return shape.num_experts + 3 + shape.num_sizes; }
  __device__ int64_t* message_to(int64_t hop) const { return message + hop * (share_column() + 1); }

  __device__ int64_t* end_of_sizes(int64_t* summary) const {
    return summary + 2 + num_local() + 2 * group.num_nodes * shape.num_sizes;
  }

  __device__ Piece piece(int number) const {
    const int offset = number % work.pieces_per_chunk * 32;
    const int64_t first = int64_t{number / work.pieces_per_chunk} * shape.chunk_tokens + offset;
    const int num_slots = min(shape.chunk_tokens - offset, 32);
    const int64_t left = max(shape.num_tokens - first, int64_t{0});
    return {first, num_slots, static_cast<int>(min(left, int64_t{num_slots}))};
  }

  // A bit for each of a piece's slots that is sent on a hop.
  __device__ uint32_t sent(int number, int hop) const {
    if (shape.is_static) return kAllLanes >> (32 - piece(number).num_slots);
    return work.visits[int64_t{number} * group.num_nodes + hop];
  }

  // These two read `rows_before` or `pairs_before`.
  __device__ int before_chunk(const int* before, int64_t chunk, int hop) const {
    return before[chunk * work.pieces_per_chunk * group.num_nodes + hop];
  }
  __device__ int in_chunk(const int* before, int chunk, int hop) const {
    return before_chunk(before, chunk + 1, hop) - before_chunk(before, chunk, hop);
  }
};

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

// For one warp. A chunk's rows go hop by hop.
__device__ void lay_out_chunk(const Planning& p, int chunk) {
  const int num_nodes = p.group.num_nodes;
  int64_t start = 0;
  int num_rows = 0;
  for (int first = 0; first < num_nodes; first += 32) {
    const int hop = first + lane_idx();
    const int before = hop < num_nodes ? p.before_chunk(p.work.rows_before, chunk, hop) : 0;
    const int size = hop < num_nodes ? p.in_chunk(p.work.rows_before, chunk, hop) : 0;
    const int end = num_rows + inclusive_sum(size);
    if (hop < num_nodes) p.work.first_slots[int64_t{chunk} * num_nodes + hop] = end - size;
    num_rows = __shfl_sync(kAllLanes, end, 31);
    start += before;
  }
  start = inclusive_sum(start);
  if (lane_idx() == 31) p.work.chunk_starts[chunk] = start;
}

// For the whole block: the rows that this rank sends and receives, by hop and chunk.
__device__ void summarize_sizes(const Planning& p, const PlaceArgs& args) {
  const int num_sizes = p.shape.num_sizes, count = p.group.num_nodes * num_sizes;
  int64_t* sizes = args.summary + 2 + p.num_local();
  for (int i = threadIdx.x; i < count; i += kNumThreads) {
    const int hop = i / num_sizes, column = p.shape.num_experts + 3 + i % num_sizes;
    sizes[i] = p.message_to(hop)[column];
    sizes[count + i] = args.reports[p.group.relays[hop] * args.report_stride + column];
  }
}

// For the whole block. All ranks' records have the width that the neediest has asked for.
__device__ void agree_on_width(const Planning& p, const PlaceArgs& args) {
  __shared__ int share;
  const int most = 2 * p.shape.top_k;
  // Reports that were not heard lack even this rank's own need.
  const int own = p.message_to(0)[p.share_column()];
  if (threadIdx.x == 0) share = p.shape.is_static ? most : max(own, 1);
  __syncthreads();
  for (int rank = threadIdx.x; rank < p.group.num_ranks; rank += kNumThreads) {
    const int asked = args.reports[rank * args.report_stride + p.share_column()];
    atomicMax(&share, min(asked, most));
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  const int width = *p.work.record_width = words_before_share(p.shape.top_k) + share;
  if (args.summary) p.end_of_sizes(args.summary)[0] = width;
}

// For the whole block: fills `totals`, `first_rows` and `ends`.
__device__ void lay_out_experts(const Planning& p, const PlaceArgs& args) {
  const int num_ranks = p.group.num_ranks, num_local = p.num_local();
  for (int expert = threadIdx.x; expert < p.shape.num_experts; expert += kNumThreads) {
    int64_t total = 0, before_me = 0;
#pragma unroll 8
    for (int source = 0; source < num_ranks; ++source) {
      if (source == p.group.rank) before_me = total;
      total += args.reports[source * args.report_stride + expert];
    }
    p.work.totals[expert] = total;
    p.work.first_rows[expert] = before_me;
  }
  __syncthreads();
  for (int target = warp_idx(); target < num_ranks; target += kNumWarps) {
    int64_t num_rows = 0;
    for (int first = 0; first < num_local; first += 32) {
      const int local = first + lane_idx(), expert = target * num_local + local;
      const int64_t total = local < num_local ? p.work.totals[expert] : 0;
      const int64_t padded = round_up(total, int64_t{args.alignment});
      const int64_t end = num_rows + inclusive_sum(padded);
      num_rows = __shfl_sync(kAllLanes, end, 31);
      if (local >= num_local) continue;
      p.work.first_rows[expert] += end - padded;
      p.work.ends[expert] = end;
    }
  }
  __syncthreads();
}

// For the whole block: whether any rank has a bad id or too many rows. With `keeps`, it leaves
// what all ranks have found in Pending's fields.
__device__ bool judge(const Planning& p, const PlaceArgs& args, bool keeps) {
  bool is_wrong = false;
  for (int rank = threadIdx.x; rank < p.group.num_ranks; rank += kNumThreads) {
    const int64_t* rest = args.reports + rank * args.report_stride + p.shape.num_experts;
    const int64_t bad_token = rest[0], bad_id = rest[1], limit = rest[2];
    const int64_t num_rows = p.work.ends[(rank + 1) * p.num_local() - 1];
    is_wrong |= bad_token != kNone || num_rows > (limit == kNone ? kMaxRows : limit);
    const int64_t fields[kPendingFields] = {
        0, bad_token, bad_id, p.shape.num_experts, args.num_slots, num_rows, limit};
#pragma unroll
    for (int i = 0; i < kPendingFields; ++i) {
      if (keeps) p.group.pending_fields[rank * kPendingFields + i] = fields[i];
    }
  }
  return __syncthreads_or(is_wrong);
}

// Block 0 lays out the experts' rows, block 1 has the messages' sizes, and the others take chunks.
__global__ __launch_bounds__(kNumThreads) void lay_out(const __grid_constant__ Planning p,
                                                       const __grid_constant__ PlaceArgs args) {
  if (blockIdx.x > 0) {
    const int chunk = (static_cast<int>(blockIdx.x) - 2) * kNumWarps + warp_idx();
    if (blockIdx.x == 1) agree_on_width(p, args);
    if (blockIdx.x == 1 && args.summary) summarize_sizes(p, args);
    if (blockIdx.x > 1 && chunk < p.shape.num_chunks) lay_out_chunk(p, chunk);
    return;
  }
  const bool had_failed = *args.failed, was_pending = *p.group.is_pending;
  const bool keeps_error = args.keeps_error && !had_failed;
  lay_out_experts(p, args);
  const bool is_wrong = judge(p, args, keeps_error && !was_pending);
  const bool has_failed = had_failed || (is_wrong && p.shape.is_static);
  const int num_local = p.num_local(), first = p.group.rank * num_local;
  for (int local = threadIdx.x; local < num_local; local += kNumThreads) {
    const int64_t count = has_failed ? 0 : p.work.totals[first + local];
    const int64_t start = has_failed || local == 0 ? 0 : p.work.ends[first + local - 1];
    const int64_t end = has_failed ? 0 : p.work.ends[first + local];
    args.counts[local] = count;
    args.segments[2 * local] = start + count;
    args.segments[2 * local + 1] = args.offsets[local] = end;
    if (args.summary) args.summary[2 + local] = count;
    if (!is_wrong) add_relaxed_gpu(args.loads + local, count);
  }
  if (threadIdx.x != 0) return;
  const bool is_pending = was_pending || (is_wrong && keeps_error);
  *args.failed = has_failed;
  *p.group.is_pending = is_pending;
  if (args.summary == nullptr) return;
  args.summary[0] = is_pending;
  args.summary[1] = p.work.ends[first + num_local - 1];
}

// A token's terms are in the order of their hops, and the first route on each hop has the term.
__device__ void list_term(const Found* routes, int top_k, int k, int term, int* terms) {
  const int hop = routes[k].hop;
  int lower = 0, earlier = 0;
  for (int other = 0; other < top_k; ++other) {
    lower += routes[other].hop < hop;
    earlier += routes[other].hop == hop && other < k;
  }
  terms[lower + earlier] = earlier ? kNone : term;
}

// For the whole block: `total` plus the number of earlier threads that count. It adds all to
// `total`.
__device__ int count_earlier(bool counts, int& total) {
  __shared__ int sums[kPieceThreads / 32];
  const uint32_t lanes = __ballot_sync(kAllLanes, counts);
  if (lane_idx() == 0) sums[warp_idx()] = __popc(lanes);
  __syncthreads();
  int earlier = 0;
#pragma unroll
  for (int warp = 0; warp < kPieceThreads / 32; ++warp) {
    if (warp == warp_idx()) earlier = total;
    total += sums[warp];
  }
  __syncthreads();
  return earlier + __popc(lanes & ((1u << lane_idx()) - 1));
}

// Hop 0 also fills in for the routes that take none.
__global__ __launch_bounds__(kPieceThreads) void list_sends(
    const __grid_constant__ Planning p, const __grid_constant__ PlaceArgs args) {
  if (args.summary && blockIdx.x == 0 && threadIdx.x == 0) {
    store_release_system(reinterpret_cast<uint64_t*>(p.end_of_sizes(args.summary) + 1),
                         args.ticket);
  }
  const Scratch& work = p.work;
  const int number = blockIdx.x / p.group.num_nodes, hop = blockIdx.x % p.group.num_nodes;
  const int chunk = number / work.pieces_per_chunk, top_k = p.shape.top_k;
  const Piece piece = p.piece(number);
  const bool has_failed = *args.failed;
  const uint32_t visits = work.visits[blockIdx.x], sent = p.sent(number, hop);
  const int* routes_before = work.routes_before + int64_t{number} * p.shape.num_experts;
  // The chunk's message on this hop, and how much of it the earlier pieces have.
  const int first_slot = work.first_slots[int64_t{chunk} * p.group.num_nodes + hop];
  const int64_t first_listed = work.chunk_starts[chunk] + first_slot;
  const Records records = {args.records + first_listed * *work.record_width, *work.record_width};
  const int num_rows = work.rows_before[blockIdx.x] - p.before_chunk(work.rows_before, chunk, hop);
  int num_pairs = work.pairs_before[blockIdx.x] - p.before_chunk(work.pairs_before, chunk, hop);

  for (int first = 0; first < piece.num_slots * top_k; first += kPieceThreads) {
    const int nth = first + threadIdx.x, i = nth / top_k, k = nth % top_k;
    const int64_t route = piece.first_token * top_k + nth;
    const Found found = i < piece.num_tokens && !has_failed ? work.found[route] : Found{kNone, 0};
    const bool is_here = found.hop == hop;
    const uint32_t index = 2u * count_earlier(is_here, num_pairs);
    if (i >= piece.num_slots) continue;
    const int row = num_rows + __popc(sent & ((1u << i) - 1)), slot = first_slot + row;
    int place = kNone, term = kNone;
    if (is_here) {
      const int expert = p.ids[route];
      place = p.group.places[expert / p.num_local()];
      term = hop == p.group.own_hop ? kFirstSlot - slot : slot;
      records.pool(index, top_k) = work.first_rows[expert] + routes_before[expert] + found.earlier;
      records.pool(index + 1, top_k) = __float_as_int(args.weights[route]);
    }
    if (i < piece.num_tokens && max(found.hop, 0) == hop) {
      args.slots[route] = is_here ? slot : kNone;
      if (has_failed) args.terms[route] = kNone;
      if (!has_failed) list_term(work.found + route - k, top_k, k, term, args.terms + route - k);
    }
    if (!(sent >> i & 1)) continue;
    records.places(row)[k] = place;
    if (k > 0) continue;
    records.start(row) = index - row * records.share(top_k);
    args.tokens[first_listed + row] = visits >> i & 1 ? piece.first_token + i : kNone;
  }
}

template <typename... Args>
void run(void (*kernel)(Args...), int64_t blocks, int threads, uintptr_t stream, Args... args) {
  void* pointers[] = {&args...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, pointers, 0,
                         reinterpret_cast<cudaStream_t>(stream)),
        "kernel launch");
}

int blocks_for(int count, int per_block) { return (count + per_block - 1) / per_block; }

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

void place(const Call& call, const PlaceArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  const Planning p(call);
  run(lay_out, 2 + blocks_for(p.shape.num_chunks, kNumWarps), kNumThreads, stream, p, args);
  run(list_sends, int64_t{p.work.num_pieces} * p.group.num_nodes, kPieceThreads, stream, p, args);
}

std::vector<const void*> planning_kernels() {
  return {reinterpret_cast<const void*>(count_pieces), reinterpret_cast<const void*>(report),
          reinterpret_cast<const void*>(lay_out), reinterpret_cast<const void*>(list_sends)};
}

}  // namespace ep::forwarding
