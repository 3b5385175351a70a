#include "watchdog.h"

#include <chrono>
#include <cmath>
#include <thread>

namespace ep::network {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kTick{0.25}, kSilence{2.0};
constexpr Seconds kAbortWait{0.5};  // for an abort to take hold: it cannot end before a held kernel

uint64_t load(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
void set(uint64_t& word) { __atomic_store_n(&word, 1, __ATOMIC_SEQ_CST); }

}  // namespace

// The thread shares it, so nothing waits for that thread to end.
struct Watchdog::State {
  std::mutex mutex;  // for all that follows; never held across a wait
  Board* board;      // null once stopped
  Mailbox* mailbox = nullptr;
  std::shared_ptr<Rail> rail;
  double timeout = INFINITY;
  uint64_t stalled_call = 0;
  Clock::time_point stalled_since, fed_at = Clock::now();
  bool is_halted = false;
  std::optional<Look> last_look;

  bool finds_abandoned_call() {
    const uint64_t began = load(board->began);
    const Clock::time_point now = Clock::now();
    if (began != stalled_call) stalled_call = began, stalled_since = now;
    if (began == load(board->ended) || now - fed_at < kSilence) return false;
    const double stalled = Seconds(now - stalled_since).count();
    if (!load(board->held) && stalled < timeout) return false;
    const auto* words = reinterpret_cast<const int64_t*>(board);
    last_look = {{words, words + sizeof(Board) / 8}, stalled};
    return true;
  }

  void halt() {
    std::unique_lock lock(mutex);
    is_halted = true;
    if (mailbox) set(mailbox->host_abort);
    if (const std::shared_ptr<Rail> aborting = rail) {
      lock.unlock();
      aborting->start_abort().wait_for(kAbortWait);
      lock.lock();
    }
    if (board) set(board->released);
  }

  void run() {
    while (true) {
      std::this_thread::sleep_for(kTick);
      const std::lock_guard lock(mutex);
      if (!board || is_halted) return;
      if (finds_abandoned_call()) break;
    }
    halt();
  }
};

Watchdog::Watchdog(Board* board) : state_(std::make_shared<State>()) {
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

void Watchdog::feed() {
  const std::lock_guard lock(state_->mutex);
  state_->fed_at = Clock::now();
}

void Watchdog::halt() { state_->halt(); }

std::optional<Watchdog::Look> Watchdog::last_look() const {
  const std::lock_guard lock(state_->mutex);
  return state_->last_look;
}

void Watchdog::stop() {
  const std::lock_guard lock(state_->mutex);
  state_->board = nullptr, state_->mailbox = nullptr;
}

}  // namespace ep::network
