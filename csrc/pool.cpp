#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <memory>

namespace weft {
namespace {

// Longer than the gaps inside a layer, and shorter than a sleep and a wake-up cost.
constexpr auto kSpin = std::chrono::microseconds(50);
constexpr auto kPatience = std::chrono::seconds(2);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Only for a moment: Python's threads need the cores too.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int spin = 0; spin < 16; ++spin) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

bool is_running(pthread_t thread) {
  clockid_t clock;
  timespec before, after;
  return pthread_getcpuclockid(thread, &clock) || clock_gettime(clock, &before) ||
         clock_gettime(clock, &after) || before.tv_nsec != after.tv_nsec;
}

}  // namespace

template <class Ready>
bool Pool::Signal::sleep_until(Ready ready) {
  std::unique_lock lock(mutex_);
  ++sleepers_;
  const bool is_ready = changed_.wait_for(lock, kPatience, ready);
  --sleepers_;
  return is_ready;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  mutex_.lock();  // A sleeper holds this between its last look and its sleep.
  mutex_.unlock();
  changed_.notify_all();
}

Pool& Pool::of_this_thread(int threads) {
  thread_local std::unique_ptr<Pool> pool;
  if (!pool || pool->threads() != threads) pool = std::make_unique<Pool>(threads);
  return *pool;
}

Pool::Pool(int threads) : threads_(threads), shares_(threads) {}

Pool::~Pool() {
  closing_ = true;
  started_.notify();
  for (Share& share : shares_) {
    if (share.worker.joinable()) share.worker.join();
  }
}

void Pool::run(int count, const void* context, Call call) {
  if (count <= 1 || threads_ == 1) {
    for (int index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
  for (int thread = 1; thread < threads_; ++thread) staff(thread);
  if (const int core = sched_getcpu(); core != callers_core_) keep_workers_off(core);
  context_ = context;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto edge = [&](int64_t thread) { return int32_t(count - count * thread / threads_); };
  for (int thread = 0; thread < threads_; ++thread) {
    const Range range{edge(threads_ - thread), edge(threads_ - thread - 1)};
    shares_[thread].range.store(range, std::memory_order_release);
  }
  ++job_;
  started_.notify();
  work(0);
  const auto finished = [&] { return unfinished_ == 0; };
  if (spin_until(finished)) return;
  lend_core_to_straggler();
  while (!finished_.sleep_until(finished)) continue;
}

void Pool::staff(int thread) {
  Share& share = shares_[thread];
  if (share.staffed) return;
  if (share.worker.joinable()) share.worker.join();
  share.staffed = true;
  share.worker = std::thread(&Pool::serve, this, thread);
  callers_core_ = -1;
}

// When no core is idle, Linux wakes a worker on the core of the thread that woke it, and there
// the two only take turns.
void Pool::keep_workers_off(int core) {
  callers_core_ = core;
  cpu_set_t cores;
  if (core < 0 || sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < 2) return;
  CPU_CLR(core, &cores);
  for (int thread = 1; thread < threads_; ++thread) {
    Share& share = shares_[thread];
    const std::lock_guard stays(share.leaving);
    if (share.staffed) pthread_setaffinity_np(share.worker.native_handle(), sizeof cores, &cores);
  }
}

// A worker that lost its core in the middle of a task may finish it on the caller's, which is
// about to fall idle.
void Pool::lend_core_to_straggler() {
  const int core = sched_getcpu();
  for (int thread = 1; thread < threads_ && core >= 0; ++thread) {
    Share& share = shares_[thread];
    const std::lock_guard stays(share.leaving);
    const pthread_t worker = share.worker.native_handle();
    if (!share.working || is_running(worker)) continue;
    cpu_set_t cores{};
    CPU_SET(core, &cores);
    pthread_setaffinity_np(worker, sizeof cores, &cores);
    callers_core_ = -1;
    return;
  }
}

void Pool::serve(int thread) {
  pthread_setname_np(pthread_self(), "weft-kernels");
  uint64_t seen = 0;
  const auto started = [&] { return job_ != seen || closing_; };
  while ((spin_until(started) || started_.sleep_until(started)) && !closing_) {
    seen = job_;
    shares_[thread].working.store(true, std::memory_order_relaxed);
    work(thread);
    shares_[thread].working.store(false, std::memory_order_relaxed);
  }
  const std::lock_guard leaves(shares_[thread].leaving);
  shares_[thread].staffed = false;
}

void Pool::work(int thread) {
  int done = 0;
  for (int step = 0; step < threads_; ++step) {
    const int owner = (thread + step) % threads_;
    // A claimed task keeps its job alive, so only then may the job be read.
    for (int index; (index = claim(owner, step == 0)) >= 0; ++done) call_(context_, index, thread);
  }
  if (done && unfinished_.fetch_sub(done) == done) finished_.notify();
}

int Pool::claim(int owner, bool from_front) {
  auto& shared = shares_[owner].range;
  for (Range range = shared.load(); range.begin < range.end;) {
    const Range rest{range.begin + from_front, range.end - !from_front};
    if (shared.compare_exchange_weak(range, rest)) return from_front ? range.begin : rest.end;
  }
  return -1;
}

}  // namespace weft
