#include "watchdog.h"

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace ep::network {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kTick{0.25}, kSilence{2.0};
constexpr Seconds kAbortWait{0.5};  // for an abort to take hold: it cannot end before a held kernel

uint64_t load(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
void set(uint64_t& word) { __atomic_store_n(&word, 1, __ATOMIC_SEQ_CST); }

std::atomic<bool> is_exiting = false;  // CUDA is about to unmap its pinned memory

[[noreturn]] void end_process(double stalled) {
  std::fprintf(stderr,
               "ep_layers: a call across nodes has failed, and a CUDA graph with later calls has "
               "blocked the GPU for %.0f s since. Nothing can free it, so this process ends.\n",
               stalled);
  std::_Exit(1);
}

}  // namespace

// The thread shares it, so nothing waits for that thread to end.
struct Watchdog::State {
  std::mutex mutex;  // for all that follows; never held across a wait
  Board* board;      // null once stopped
  Mailbox* mailbox = nullptr;
  std::shared_ptr<Rail> rail;
  double timeout = INFINITY, grace = INFINITY;
  uint64_t stalled_call = 0;
  Clock::time_point stalled_since, fed_at = Clock::now();
  bool is_halted = false;
  std::optional<Look> last_look;

  // For how long the unfinished call has been seen, if there is one.
  std::optional<double> find_stall() {
    const uint64_t began = load(board->began);
    const Clock::time_point now = Clock::now();
    if (began != stalled_call) stalled_call = began, stalled_since = now;
    if (load(board->ended) >= began) return std::nullopt;
    return Seconds(now - stalled_since).count();
  }

  void halt() {
    std::unique_lock lock(mutex);
    is_halted = true, stalled_call = 0;
    if (mailbox) set(mailbox->host_abort);
    if (const std::shared_ptr<Rail> aborting = rail) {
      lock.unlock();
      aborting->start_abort().wait_for(kAbortWait);
      lock.lock();
    }
    if (board) set(board->released);
  }

  // False once there is nothing left to watch.
  bool look() {
    std::unique_lock lock(mutex);
    if (!board || is_exiting) return false;
    const std::optional<double> stalled = find_stall();
    if (!stalled) return true;
    if (is_halted) {
      if (*stalled >= grace) end_process(*stalled);
    } else if (Clock::now() - fed_at >= kSilence && (load(board->held) || *stalled >= timeout)) {
      const auto* words = reinterpret_cast<const int64_t*>(board);
      last_look = {{words, words + sizeof(Board) / 8}, *stalled};
      lock.unlock();
      halt();
    }
    return true;
  }

  void run() {
    do std::this_thread::sleep_for(kTick);
    while (look());
  }
};

Watchdog::Watchdog(Board* board) : state_(std::make_shared<State>()) {
  [[maybe_unused]] static const int once = std::atexit([] { is_exiting = true; });
  state_->board = board;
  std::thread(&State::run, state_).detach();
}

void Watchdog::guard_kernels(Mailbox* mailbox) {
  const std::lock_guard lock(state_->mutex);
  state_->mailbox = mailbox;
  if (state_->is_halted) set(mailbox->host_abort);
}

void Watchdog::guard_rail(std::shared_ptr<Rail> rail) {
  const std::lock_guard lock(state_->mutex);
  state_->rail = std::move(rail);
}

void Watchdog::set_timeout(double seconds) {
  const std::lock_guard lock(state_->mutex);
  if (std::isinf(state_->timeout)) state_->stalled_call = 0;  // the clock starts anew
  state_->timeout = seconds;
}

void Watchdog::feed(double grace) {
  const std::lock_guard lock(state_->mutex);
  state_->fed_at = Clock::now(), state_->grace = grace;
}

void Watchdog::halt() { state_->halt(); }

std::optional<Watchdog::Look> Watchdog::last_look() const {
  const std::lock_guard lock(state_->mutex);
  return state_->last_look;
}

void Watchdog::stop() {
  const std::lock_guard lock(state_->mutex);
  state_->mailbox = nullptr;
  if (!state_->is_halted || std::isinf(state_->grace)) state_->board = nullptr;
}

}  // namespace ep::network
