// The planning after the opening.
//
//   lay_out     from all ranks' reports: where rows go, and this rank's results
//   list_sends  a block for each piece and hop: the rows that it sends, and their routes
//
// Warp roles. All warps are alike.
// Flags. A block reads nothing that another block of its kernel writes.
//   the summary's ticket  publishes to the host what the kernels before list_sends have written.
#include "pieces.cuh"
#include "record.cuh"

namespace ep::forwarding {
namespace {

constexpr int kPendingFields = 7;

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

}  // namespace

void place(const Call& call, const PlaceArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  const Planning p(call);
  run(lay_out, 2 + blocks_for(p.shape.num_chunks, kNumWarps), kNumThreads, stream, p, args);
  run(list_sends, int64_t{p.work.num_pieces} * p.group.num_nodes, kPieceThreads, stream, p, args);
}

std::array<const void*, 2> placing_kernels() {
  return {reinterpret_cast<const void*>(lay_out), reinterpret_cast<const void*>(list_sends)};
}

}  // namespace ep::forwarding
