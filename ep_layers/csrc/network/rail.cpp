#include "rail.h"

#include <chrono>
#include <climits>
#include <cstring>
#include <thread>

#include "../host.h"

namespace ep::network {
namespace {

// NCCL's headers are not needed to build. These two types are fixed parts of its ABI.
struct UniqueId {
  char bytes[128];
};

// ncclConfig_t of version 2.17. Later versions take its size, and give their new fields defaults.
struct Config {
  static constexpr int kDefault = INT_MIN;
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef, version = 21700;
  int blocking = 1;  // a call returns only when its kernel has been launched
  int cluster_size = kDefault, min_blocks = kDefault, max_blocks = kDefault;
  const char* network = nullptr;
};

constexpr int kUint8 = 1;  // an ncclDataType_t

template <typename Function>
Function* find(const char* name) {
  static void* torch = dlopen("libtorch_cuda.so", RTLD_NOLOAD | RTLD_NOW);
  void* function = torch ? dlsym(torch, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("PyTorch has not loaded ") + name);
  return reinterpret_cast<Function*>(function);
}

struct Nccl {
  using Transfer = int(uintptr_t, size_t, int, int, void*, uintptr_t);
  using Init = int(void**, int, UniqueId, int, Config*);
  Init* init = find<Init>("ncclCommInitRankConfig");
  Transfer* send = find<Transfer>("ncclSend");
  Transfer* receive = find<Transfer>("ncclRecv");
  int (*new_id)(UniqueId*) = find<int(UniqueId*)>("ncclGetUniqueId");
  int (*start_group)() = find<int()>("ncclGroupStart");
  int (*end_group)() = find<int()>("ncclGroupEnd");
  int (*abort)(void*) = find<int(void*)>("ncclCommAbort");
  int (*destroy)(void*) = find<int(void*)>("ncclCommDestroy");
  const char* (*last_error)(void*) = find<const char*(void*)>("ncclGetLastError");
};

const Nccl& nccl() {
  static const Nccl functions;
  return functions;
}

void check_nccl(int status, const char* what) {
  if (status == 0) return;
  throw std::runtime_error(std::string("NCCL ") + what + " (" + nccl().last_error(nullptr) +
                           "); NCCL_DEBUG=WARN says more");
}

}  // namespace

void load_nccl() { nccl(); }

std::string new_rail_id() {
  UniqueId id;
  check_nccl(nccl().new_id(&id), "cannot listen");
  return std::string(id.bytes, sizeof(id));
}

Rail::Rail(int device, const std::string& id, int own_hop, int num_hops, int max_sms)
    : device_(device), own_hop_(own_hop), num_hops_(num_hops) {
  UniqueId unique;
  if (id.size() != sizeof(unique)) throw std::invalid_argument("not a rail's id");
  std::memcpy(&unique, id.data(), sizeof(unique));
  Config config;
  config.max_blocks = max_sms;
  DeviceGuard guard(device);
  void* communicator;
  check_nccl(nccl().init(&communicator, num_hops, unique, own_hop, &config), "cannot connect");
  communicator_ = communicator;
}

void Rail::confirm_messages(uint64_t* host_abort, uint64_t* words) {
  DeviceGuard guard(device_);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, relay_kernel()), "loading");
  relays_ = {host_abort, words, num_hops_};
}

void Rail::send(const std::vector<Part>& parts, const std::vector<int64_t>& sends,
                const std::vector<int64_t>& receives, uintptr_t stream) {
  if (sends.size() != static_cast<size_t>(num_hops_) || receives.size() != sends.size()) {
    throw std::invalid_argument("not one size for each hop");
  }
  DeviceGuard guard(device_);
  const std::lock_guard lock(sending_);
  void* communicator = communicator_;
  if (!communicator) throw std::runtime_error("the connection over NCCL has ended");
  int status = nccl().start_group();
  for (auto [source, target, row_bytes, moves_own] : parts) {
    for (int hop = 0; hop < num_hops_; ++hop) {
      const size_t sent = sends[hop] * row_bytes, received = receives[hop] * row_bytes;
      if (moves_own || hop != own_hop_) {
        if (sent) status |= nccl().send(source, sent, kUint8, hop, communicator, stream);
        if (received) status |= nccl().receive(target, received, kUint8, hop, communicator, stream);
      }
      source += sent, target += received;
    }
  }
  check_nccl(status | nccl().end_group(), "refused a message");
  if (relays_.words) exchange_abort_words(communicator, stream);
}

// NCCL sends so few bytes with a flag in each word, so these cannot be stale.
void Rail::exchange_abort_words(void* communicator, uintptr_t stream) {
  const auto own = reinterpret_cast<uintptr_t>(relays_.host_abort);
  int status = nccl().start_group();
  for (int hop = 0; hop < num_hops_; ++hop) {
    if (hop == own_hop_) continue;
    const auto theirs = reinterpret_cast<uintptr_t>(relays_.words + hop);
    status |= nccl().send(own, sizeof(uint64_t), kUint8, hop, communicator, stream);
    status |= nccl().receive(theirs, sizeof(uint64_t), kUint8, hop, communicator, stream);
  }
  check_nccl(status | nccl().end_group(), "refused a message");
  void* args = &relays_;
  check(cudaLaunchKernel(relay_kernel(), 1, 32, &args, 0, reinterpret_cast<cudaStream_t>(stream)),
        "kernel launch");
}

std::shared_future<void> Rail::start_abort() {
  std::call_once(has_aborted_, [this] {
    void* communicator = communicator_.exchange(nullptr);
    // A sender that takes longer waits for room in the GPU's queue, which only the abort can make.
    // It then has until NCCL's earlier kernels have ended and its proxy has stopped.
    const std::unique_lock lock(sending_, std::chrono::seconds(1));
    std::promise<void> started;
    std::future<void> has_started = started.get_future();
    std::packaged_task<void()> task([communicator, started = std::move(started)]() mutable {
      started.set_value();
      nccl().abort(communicator);  // it sets the kernels' flag before it makes any CUDA call
    });
    aborted_ = task.get_future().share();
    std::thread(std::move(task)).detach();
    has_started.wait();
  });
  return aborted_;
}

void Rail::shutdown() {
  DeviceGuard guard(device_);
  nccl().destroy(communicator_.exchange(nullptr));
}

}  // namespace ep::network
