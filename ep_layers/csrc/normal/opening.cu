// Opens and closes a forwarded call. The first kernel writes this rank's message for its relays,
// the second shares what the node's ranks have relayed and judges it, and the third finishes the
// results.
//
// Warp roles. All warps are alike. The first two kernels are one block, whose warp 0 does the
// waiting. The second is an operation of the node, which opens as normal/operation.cuh says.
//
// Flags.
//   header_flags[r]  publishes that r's earlier operations have ended, so it reads no landing area.
//   data_flags[r]    publishes the messages that r has stored in this rank's landing area.
//   Board::held      publishes every rank's opening to the host.
//   Board::released  publishes that NCCL has been aborted. The wait for it has no deadline, because
//                    nothing that is queued behind it may run before then. The host has one.
#include "../common/results.cuh"
#include "opening.h"
#include "operation.cuh"

namespace ep {
namespace {

constexpr int kHeaderWords = sizeof(Header) / 8, kOpeningWords = sizeof(Opening) / 8;

// It publishes nothing: the host reads the rest much later, or after the kernel has ended.
__device__ void note(uint64_t* word, uint64_t number) {
  *static_cast<volatile uint64_t*>(word) = number;
}

__global__ __launch_bounds__(kNumThreads) void post_opening(const __grid_constant__ PostArgs args) {
  const Ledger& ledger = args.ledger;
  for (int hop = 0; hop < args.num_nodes; ++hop) {
    int64_t* message = args.messages + int64_t{hop} * args.words;
    for (int i = threadIdx.x; i < args.report_words; i += kNumThreads) {
      message[kOpeningWords + i] = args.reports[int64_t{hop} * args.report_words + i];
    }
  }
  if (warp_idx() != 0) return;
  constexpr int kUnraised = offsetof(Opening, has_unraised) / 8 - kHeaderWords;
  const uint4 word = header_word_on_plan(args.op);
  int64_t given = args.given[lane_idx() % Opening::kGivenWords];
  if (lane_idx() == kUnraised) given |= *args.is_pending;
  for (int hop = 0; hop < args.num_nodes; ++hop) {
    int64_t* message = args.messages + int64_t{hop} * args.words;
    reinterpret_cast<uint4*>(message)[lane_idx()] = word;
    if (lane_idx() < Opening::kGivenWords) message[kHeaderWords + lane_idx()] = given;
  }
  if (lane_idx() != 0) return;
  const uint64_t number = ++*ledger.num_calls;
  ledger.board->operations[number % 2] = args.op.header.operation;
  note(&ledger.board->began, number);
  const int64_t now = now_ns();
  add_relaxed_gpu(&ledger.totals->busy_ns, -now);
  add_relaxed_gpu(&ledger.totals->wait_ns, -now);
}

// For the whole block. False if a rank of the node is missing, or is in another operation.
__device__ bool share(const GatherArgs& args, uint64_t sequence) {
  const Channel& channel = args.op.channel;
  give_up_if_aborted(channel, sequence);
  const auto word_of = [&] { return header_word(args.op, [](Header&) {}); };
  if (exchange_headers(channel, sequence, word_of) != kProceed) return false;
  const auto area_of = [&](int place) {
    return reinterpret_cast<int64_t*>(args.landing.base + place * args.landing.bytes);
  };
  for (int i = threadIdx.x; i < args.num_nodes * args.words; i += kNumThreads) {
    const int64_t word = args.relayed[i];
    const int64_t index = args.relays[i / args.words] * args.words + i % args.words;
    for (int place = 0; place < channel.num_ranks; ++place) area_of(place)[index] = word;
  }
  __syncthreads();
  if (warp_idx() == 0) signal_all(channel, &Control::data_flags, sequence);
  if (!block_wait_for_all(channel, &Control::data_flags, sequence)) return false;
  const int64_t* __restrict__ own = area_of(channel.rank);
  int64_t* __restrict__ heard = args.heard;
  const int64_t total = int64_t{args.num_nodes} * channel.num_ranks * args.words;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < total; i += kNumThreads) heard[i] = __ldcg(own + i);
  __syncthreads();
  return true;
}

__device__ bool differ(const void* first, const void* second, int num_words) {
  bool any = false;
  for (int i = 0; i < num_words; ++i) {
    any |= static_cast<const int64_t*>(first)[i] != static_cast<const int64_t*>(second)[i];
  }
  return any;
}

// For the whole block: the first words of every rank's message, side by side.
__device__ void copy_heads(const GatherArgs& args, int num_ranks, void* target, int num_words) {
  for (int i = threadIdx.x; i < num_ranks * num_words; i += kNumThreads) {
    static_cast<int64_t*>(target)[i] =
        args.heard[int64_t{i / num_words} * args.words + i % num_words];
  }
}

struct Judgement {
  bool fails;
  bool holds;  // ranks have queued messages whose sizes may differ
};

// For the whole block. Every rank of the group comes to the same result.
__device__ Judgement judge(const GatherArgs& args) {
  const int num_ranks = args.num_nodes * args.op.channel.num_ranks;
  const auto of = [&](int rank) -> const Opening& {
    return *reinterpret_cast<const Opening*>(args.heard + int64_t{rank} * args.words);
  };
  __shared__ int first_queued;
  if (threadIdx.x == 0) first_queued = num_ranks;
  __syncthreads();
  bool fails = false, holds = false, is_news = false;
  for (int rank = threadIdx.x; rank < num_ranks; rank += kNumThreads) {
    const Opening& theirs = of(rank);
    if (theirs.stance == kQueued) atomicMin(&first_queued, rank);
    fails |= differ(&theirs.header, &of(0).header, Header::kNumAgreed) ||
             differ(theirs.frame, of(0).frame, Opening::kFrameWords) || theirs.header.refusal ||
             theirs.header.failed_plan || (theirs.stance == kRaises && theirs.has_unraised);
    is_news |= theirs.header.refusal >= 0;  // a negative one has been raised by its rank already
  }
  if ((fails = __syncthreads_or(fails))) {
    for (int rank = threadIdx.x; rank < num_ranks; rank += kNumThreads) {
      holds |= of(rank).stance == kQueued &&
               differ(of(rank).frame, of(first_queued).frame, Opening::kFrameWords);
    }
    holds = __syncthreads_or(holds);
    const bool has_room = args.is_pending && !*args.is_pending;
    if (__syncthreads_or(is_news) && has_room && !holds) {
      copy_heads(args, num_ranks, args.pending_headers, kHeaderWords);
      if (threadIdx.x == 0) *args.is_pending = true;
    }
  }
  if (holds || of(args.rank).stance != kQueued) {
    copy_heads(args, num_ranks, args.ledger.board + 1, kOpeningWords);
    __syncthreads();
  }
  return {fails, holds};
}

__global__ __launch_bounds__(kNumThreads) void gather_openings(
    const __grid_constant__ GatherArgs args) {
  const Channel& channel = args.op.channel;
  const Ledger& ledger = args.ledger;
  const uint64_t sequence = channel.own()->sequence + 1;
  if (ledger.verdict && threadIdx.x == 0) add_relaxed_gpu(&ledger.totals->wait_ns, now_ns());
  start_clock(args.op);
  const bool has_heard = share(args, sequence);
  if (ledger.verdict == nullptr && !has_heard) {  // zeros read as a bad id, so no row is sent
    const int64_t num_words = int64_t{args.num_nodes} * channel.num_ranks * args.words;
    fill(args.heard, 8 * num_words, 0, threadIdx.x, kNumThreads);
  } else if (ledger.verdict) {
    const Judgement found = has_heard ? judge(args) : Judgement{true, true};
    if (threadIdx.x == 0) {
      const uint64_t number = *ledger.num_calls;
      *ledger.verdict = {static_cast<int64_t>(number), found.fails};
      if (found.fails) ledger.board->failed = number;
      if (has_heard && !found.holds) note(&ledger.board->opened, number);
      if (has_heard && found.holds) store_release_system(&ledger.board->held, number);
      while (found.holds && !load_acquire_system(&ledger.board->released)) __nanosleep(500'000);
    }
  }
  close_operation(channel, sequence);
}

__global__ __launch_bounds__(kNumThreads) void close_call(const __grid_constant__ CloseArgs args) {
  const Operation& op = args.op;
  const Ledger& ledger = args.ledger;
  const bool is_lost =
      __syncthreads_or(threadIdx.x == 0 && (op.channel.own()->gave_up ||
                                            load_relaxed_system(&op.channel.mailbox->host_abort)));
  if (is_lost || ledger.verdict->failed) {
    if (op.plan.state) fill_failed(op, args.output, !is_lost && op.plan.state->failed);
    const int64_t num_tokens = op.plan.num_tokens;
    fill(args.y, num_tokens * op.header.row_bytes(), kNanByte, grid_thread(), grid_threads());
    fill(args.route_values, sizeof(float) * num_tokens * op.plan.top_k, kNanByte, grid_thread(),
         grid_threads());
  } else if (op.plan.state) {
    zero_padding(op, args.output, [&](int local) { return op.plan.segments[local]; });
  }
  if (grid_thread() != 0) return;
  add_relaxed_gpu(&ledger.totals->calls, args.calls);
  add_relaxed_gpu(&ledger.totals->network_bytes, args.network_bytes);
  add_relaxed_gpu(&ledger.totals->busy_ns, now_ns());
  note(&ledger.board->ended, *ledger.num_calls);
}

}  // namespace

const void* opening_kernel(const PostArgs&) { return reinterpret_cast<const void*>(post_opening); }
const void* opening_kernel(const GatherArgs&) {
  return reinterpret_cast<const void*>(gather_openings);
}
const void* opening_kernel(const CloseArgs&) { return reinterpret_cast<const void*>(close_call); }

}  // namespace ep
