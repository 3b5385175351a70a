#include "launcher.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "common/clock.h"
#include "forwarding/planning.h"
#include "host.h"

namespace ep {
namespace {

constexpr int kMaxBufferBytes = 14336;  // a 16th of an H100's shared memory, less the static part
std::atomic<uint64_t> num_launches_of_process = 0;

cudaLaunchAttribute with_priority(int priority) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributePriority};
  attribute.val.priority = priority;
  return attribute;
}

// A GEMM's clusters take two SMs of one GPC each. Single blocks spread over the GPCs, and each may
// leave an SM there that no cluster can use.
cudaLaunchAttribute in_pairs() {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {2, 1, 1};
  return attribute;
}

void launch_kernel(const void* kernel, int blocks, int threads, size_t shared_bytes,
                   cudaStream_t stream, void* args,
                   std::initializer_list<cudaLaunchAttribute> attributes = {}) {
  const cudaLaunchConfig_t config = {dim3(blocks),
                                     dim3(threads),
                                     shared_bytes,
                                     stream,
                                     const_cast<cudaLaunchAttribute*>(attributes.begin()),
                                     static_cast<unsigned>(attributes.size())};
  check(cudaLaunchKernelExC(&config, kernel, &args), "kernel launch");
  ++num_launches_of_process;
}

uint64_t load_acquire(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }

// The capture that a stream is part of, if any.
std::optional<unsigned long long> capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "asking about a capture");
  return status == cudaStreamCaptureStatusActive ? std::optional(id) : std::nullopt;
}

bool contains(const RankSet& set, int rank) { return set.words[rank / 32] >> rank % 32 & 1; }

std::vector<int> members(const RankSet& set) {
  std::vector<int> ranks;
  for (int r = 0; r < kMaxRanks; ++r) {
    if (contains(set, r)) ranks.push_back(r);
  }
  return ranks;
}

}  // namespace

int load_kernels(int device) {
  DeviceGuard guard(device);
  std::vector<const void*> movers = {dispatch_kernel(kBFloat16, false, true),
                                     forwarding_kernel(kPack, kBFloat16, false)};
  std::vector<const void*> others = {dispatch_kernel(kBFloat16, false, false),
                                     push_dispatch_kernel(kBFloat16, false),
                                     leave_kernel(),
                                     clock_kernel(),
                                     opening_kernel(PostArgs{}),
                                     opening_kernel(GatherArgs{}),
                                     opening_kernel(CloseArgs{})};
  for (DType dtype : {kBFloat16, kFloat16, kFloat32}) {
    movers.insert(movers.end(),
                  {dispatch_kernel(dtype, true, true), combine_kernel(dtype, true),
                   push_combine_kernel(dtype), forwarding_kernel(kSum, dtype, false)});
    others.insert(others.end(),
                  {combine_kernel(dtype, false), push_dispatch_kernel(dtype, true),
                   forwarding_kernel(kPack, dtype, true), combine_weight_grad_kernel(dtype)});
  }
  others.insert(others.end(), {lend_kernel(), unload_kernel(), repay_kernel(), meet_kernel()});
  for (const void* kernel : forwarding::counting_kernels()) others.push_back(kernel);
  for (const void* kernel : forwarding::placing_kernels()) others.push_back(kernel);
  cudaFuncAttributes attributes;
  for (const void* kernel : others) check(cudaFuncGetAttributes(&attributes, kernel), "loading");
  int limit, bytes = kMaxBufferBytes;
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "loading");
  for (const void* kernel : movers) {
    check(cudaFuncGetAttributes(&attributes, kernel), "loading");
    const int fits = (limit - static_cast<int>(attributes.sharedSizeBytes)) / kNumWarps / 128 * 128;
    bytes = std::min(bytes, attributes.ptxVersion >= 90 ? fits : 0);
  }
  for (const void* kernel : movers) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               bytes * kNumWarps),
          "loading");
  }
  return bytes;
}

uintptr_t create_urgent_stream(int device) {
  DeviceGuard guard(device);
  int least, greatest;
  cudaStream_t stream;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "making a stream");
  return reinterpret_cast<uintptr_t>(stream);
}

uint64_t launch_count() { return num_launches_of_process; }

// It moves no rows, so launch_count leaves it out.
void add_clock(int device, uintptr_t stream, uintptr_t total, int sign) {
  DeviceGuard guard(device);
  ClockArgs args = {reinterpret_cast<int64_t*>(total), sign};
  void* pointer = &args;
  check(cudaLaunchKernel(clock_kernel(), 1, 1, &pointer, 0, reinterpret_cast<cudaStream_t>(stream)),
        "kernel launch");
}

std::future<void> drain(int device) {
  std::packaged_task<void()> task([device] {
    if (cudaSetDevice(device) == cudaSuccess) cudaDeviceSynchronize();
  });
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

Launcher::Launcher(bool low_latency, int device, uintptr_t stream, int rank, int num_ranks,
                   uintptr_t controls, int64_t control_stride, uintptr_t mailbox)
    : low_latency_(low_latency),
      device_(device),
      buffer_bytes_(load_kernels(device)),
      stream_(reinterpret_cast<cudaStream_t>(stream)),
      last_stream_(stream_),
      channel_{reinterpret_cast<char*>(controls),
               control_stride,
               reinterpret_cast<Mailbox*>(mailbox),
               0,
               rank,
               num_ranks,
               0} {
  DeviceGuard guard(device);
  check(cudaMemsetAsync(channel_.own(), 0, sizeof(Control), stream_), "clearing the control block");
  check(cudaStreamSynchronize(stream_), "clearing the control block");
  check(cudaStreamGetPriority(stream_, &priority_), "reading a stream's priority");
  for (cudaEvent_t* event : {&ready_, &last_eager_}) {
    check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "making an event");
  }
}

Launcher::~Launcher() {
  try {
    DeviceGuard guard(device_);
    cudaEventDestroy(ready_);
    cudaEventDestroy(last_eager_);
  } catch (const std::runtime_error&) {  // the device has failed, or CUDA has shut down
  }
}

void Launcher::set_window(uintptr_t address, int64_t bytes) {
  DeviceGuard guard(device_);
  join();
  const WindowTable table = {reinterpret_cast<char*>(address), bytes};
  check(cudaMemcpyAsync(&channel_.own()->window, &table, sizeof(table), cudaMemcpyDefault, stream_),
        "setting the window");
  check(cudaStreamSynchronize(stream_), "setting the window");
}

void Launcher::wait(cudaStream_t stream, cudaStream_t other) {
  check(cudaEventRecord(ready_, other), "recording an event");
  check(cudaStreamWaitEvent(stream, ready_), "waiting for an event");
}

// Two operations must never run at once, though low-latency ones may be on different streams.
void Launcher::move_to(cudaStream_t stream) {
  if (stream != last_stream_ && capture_of(stream) == capture_of(last_stream_)) {
    wait(stream, last_stream_);
  }
  last_stream_ = stream;
}

void Launcher::join() {
  DeviceGuard guard(device_);
  if (last_stream_ == stream_) return;
  mark_end();
  if (!low_latency_) {
    if (cudaEventQuery(last_eager_) == cudaSuccess) return;  // so an idle stream stays idle
    check(cudaStreamWaitEvent(stream_, last_eager_), "waiting for an event");
  } else if (!capture_of(last_stream_)) {
    wait(stream_, last_stream_);
  }
}

int Launcher::buffer_bytes_for(const Settings& settings, const Header& header) const {
  return settings.use_tma && header.row_bytes() % 16 == 0 ? buffer_bytes_ : 0;
}

void Launcher::mark_end() {
  if (is_end_marked_) return;
  DeviceGuard guard(device_);
  is_end_marked_ = true;
  check(cudaEventRecord(last_eager_, last_stream_), "recording an event");
}

void Launcher::set_probe(uintptr_t timeline, int max_delay_ns) {
  channel_.probe = {reinterpret_cast<LinkTimeline*>(timeline), max_delay_ns};
}

void Launcher::launch(const void* kernel, const Settings& settings, uintptr_t caller, Operation& op,
                      void* args) {
  DeviceGuard guard(device_);
  ++num_launches_;
  op.channel = channel_;
  op.channel.timeout_ns = static_cast<uint64_t>(settings.timeout * 1e9);
  op.channel.counters = reinterpret_cast<Counters*>(settings.counters);
  op.channel.buffer_bytes = buffer_bytes_for(settings, op.header);
  op.channel.num_spare_blocks = settings.num_spare_blocks;
  const int num_blocks = settings.num_sms + settings.num_spare_blocks;
  const auto launch_on = [&](cudaStream_t stream,
                             std::initializer_list<cudaLaunchAttribute> attributes) {
    launch_kernel(kernel, num_blocks, kNumThreads, op.channel.buffer_bytes * kNumWarps, stream,
                  args, attributes);
  };
  const auto origin = reinterpret_cast<cudaStream_t>(caller);
  const auto capture = capture_of(origin);
  was_captured_ |= capture.has_value();
  const bool has_sm90_code = buffer_bytes_ > 0;
  if (low_latency_) {
    move_to(origin);
    return has_sm90_code ? launch_on(origin, {early_launch()}) : launch_on(origin, {});
  }
  mark_end();
  const bool is_joined = settings.leads || settings.follows;
  const cudaStream_t stream = (capture ? is_joined : settings.blocking) ? origin : stream_;
  if (stream != origin) wait(stream, origin);
  if (capture && capture != last_capture_) {
    // A graph replays on the caller's stream, so its first operation waits for the last eager one,
    // whose hook may not have been called.
    check(cudaStreamWaitEvent(stream, last_eager_, cudaEventWaitExternal), "waiting for an event");
  } else if (capture && last_captured_stream_ != stream && last_captured_stream_ != origin) {
    wait(stream, last_captured_stream_);
  } else if (!capture && last_stream_ != stream && last_stream_ != origin) {
    // Waiting for the last operation's stream would also wait for all that was queued there since.
    check(cudaStreamWaitEvent(stream, last_eager_), "waiting for an event");
  }
  if (settings.meets && (op.steps & kSend)) {
    launch_kernel(meet_kernel(), 1, 32, 0, stream, &op.channel, {with_priority(priority_)});
  }
  const bool is_beside_gemms = settings.leads || !settings.blocking;
  if (settings.follows) {
    launch_on(stream, {with_priority(priority_), early_launch()});
  } else if (is_beside_gemms && has_sm90_code && num_blocks % 2 == 0) {
    launch_on(stream, {with_priority(priority_), in_pairs()});
  } else {
    stream == stream_ ? launch_on(stream, {}) : launch_on(stream, {with_priority(priority_)});
  }
  last_capture_ = capture;
  if (capture) {
    last_captured_stream_ = stream;
    if (settings.blocking && stream != origin) wait(origin, stream);
    return;
  }
  last_stream_ = stream;
  is_end_marked_ = false;
  if (!settings.leads) mark_end();
}

void Launcher::dispatch(Settings settings, uintptr_t caller, DispatchArgs args) {
  const Header& header = args.op.header;
  const auto dtype = static_cast<DType>(header.dtype);
  const bool casts = header.encoding & kFp8;
  settings.use_tma &= !low_latency_;
  settings.leads = args.landed != nullptr;
  settings.num_spare_blocks = std::max(args.planning_sms - settings.num_sms, 0);
  const bool in_bulk = buffer_bytes_for(settings, header) > 0;
  launch(low_latency_ ? push_dispatch_kernel(dtype, casts) : dispatch_kernel(dtype, casts, in_bulk),
         settings, caller, args.op, &args);
}

void Launcher::combine(Settings settings, uintptr_t caller, CombineArgs args) {
  const auto dtype = static_cast<DType>(args.op.header.dtype);
  settings.follows = args.finished != nullptr;
  const bool in_bulk = buffer_bytes_for(settings, args.op.header) > 0;
  const void* kernel = low_latency_ ? push_combine_kernel(dtype) : combine_kernel(dtype, in_bulk);
  if (settings.follows && args.summing_sms > settings.num_sms) {
    args.op.steps = kSend;
    launch(kernel, settings, caller, args.op, &args);
    args.op.steps = kReceive, args.op.report_id = 0, args.finished = nullptr;
    settings.num_sms = args.summing_sms, settings.follows = false;
  }
  launch(kernel, settings, caller, args.op, &args);
}

void Launcher::forwarding(Settings settings, uintptr_t caller, ForwardingStep step,
                          ForwardingArgs args) {
  const bool casts = args.op.header.encoding & kFp8;
  settings.use_tma &= !casts;
  launch(forwarding_kernel(step, static_cast<DType>(args.op.header.dtype), casts), settings, caller,
         args.op, &args);
}

void Launcher::lend(Settings settings, uintptr_t caller, LendingArgs args, int unload_blocks) {
  settings.use_tma = false;
  launch(args.repays ? repay_kernel() : lend_kernel(), settings, caller, args.op, &args);
  if (args.repays) return;
  settings.num_sms = unload_blocks, settings.meets = false;
  launch(unload_kernel(), settings, caller, args.op, &args);
}

void Launcher::combine_weight_grad(uintptr_t stream, DType dtype, WeightGradArgs args) {
  DeviceGuard guard(device_);
  const int blocks = std::clamp(args.plan.num_rows / kNumWarps, 1, 1 << 16);
  launch_kernel(combine_weight_grad_kernel(dtype), blocks, kNumThreads, 0,
                reinterpret_cast<cudaStream_t>(stream), &args);
}

void Launcher::abort() { __atomic_store_n(&channel_.mailbox->host_abort, 1, __ATOMIC_RELEASE); }

void Launcher::leave() {
  DeviceGuard guard(device_);
  join();
  launch_kernel(leave_kernel(), 1, 32, 0, stream_, &channel_);
}

bool Launcher::is_idle() const {
  DeviceGuard guard(device_);
  const cudaError_t status = cudaStreamQuery(stream_);
  if (status == cudaErrorNotReady) return false;
  check(status, "a transfer");
  return true;
}

bool Launcher::wait_for_report(uint64_t id, double seconds) const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (load_acquire(report().id) != id) {
    if (std::chrono::steady_clock::now() > deadline) {
      is_idle();  // throws if the device has failed
      return false;
    }
    std::this_thread::yield();
  }
  return true;
}

std::optional<std::string> Launcher::take_error() {
  Mailbox* mailbox = channel_.mailbox;
  if (!load_acquire(mailbox->has_error)) return std::nullopt;
  std::string headers(reinterpret_cast<const char*>(mailbox->error_headers),
                      channel_.num_ranks * sizeof(Header));
  __atomic_store_n(&mailbox->has_error, 0, __ATOMIC_RELEASE);
  return headers;
}

// The kernel may be renewing the set meanwhile. It only ever loses ranks during one wait.
std::optional<Stall> Launcher::take_stall() {
  MissingRanks& stall = channel_.mailbox->stall;
  const uint64_t sequence = load_acquire(stall.from_sequence);
  if (sequence == 0) return std::nullopt;
  __atomic_store_n(&stall.from_sequence, 0, __ATOMIC_RELAXED);
  return Stall{sequence, members(stall.missing)};
}

std::vector<int> Launcher::missing_ranks() const {
  const MissingRanks& abort_flag = channel_.mailbox->abort_flag;
  return load_acquire(abort_flag.from_sequence) ? members(abort_flag.missing) : std::vector<int>();
}

// Any stream that exists may be stuck behind the missing rank, so the copy gets a new one.
Absence Launcher::read_traces(double seconds) {
  DeviceGuard guard(device_);
  Absence absence = {load_acquire(channel_.mailbox->abort_flag.from_sequence)};
  auto* copy =
      reinterpret_cast<Control*>(reinterpret_cast<char*>(channel_.mailbox) + kTracesOffset);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // the caller may be capturing
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaStream_t stream;
  cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (status == cudaSuccess) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    status = cudaMemcpyAsync(copy, channel_.own(), kTracesBytes, cudaMemcpyDeviceToHost, stream);
    if (status == cudaSuccess) {
      while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady &&
             std::chrono::steady_clock::now() < deadline) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    }
    cudaStreamDestroy(stream);
  }
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaGetLastError();
  if (status != cudaSuccess) {
    was_captured_ = true;  // the copy may still run
    return absence;
  }
  const auto operation_of = [&](uint64_t sequence, int rank) {
    return copy->headers[sequence % kNumSlots][rank].operation;
  };
  absence.operation = operation_of(absence.sequence, channel_.rank);
  for (int r = 0; r < channel_.num_ranks; ++r) {
    const uint64_t sent = copy->data_flags[r];
    const uint64_t opened = low_latency_ ? sent : copy->header_flags[r];
    const MissingRanks& abort_flag = copy->abort_flags[r];
    absence.traces.push_back({opened, operation_of(opened, r), sent,
                              abort_flag.from_sequence != 0 && contains(abort_flag.missing, r)});
  }
  return absence;
}

}  // namespace ep
