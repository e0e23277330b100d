#include "pool.h"

#include <pthread.h>

#include <chrono>
#include <memory>

namespace weft {
namespace {

// Longer than the gaps inside a layer, and shorter than a sleep and a wake-up cost.
constexpr auto kSpin = std::chrono::microseconds(50);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void Pool::Signal::wait(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int spin = 0; spin < 16; ++spin) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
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

Pool::Pool(int threads) : threads_(threads), shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back(&Pool::serve, this, thread);
  }
}

Pool::~Pool() {
  closing_ = true;
  started_.notify();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(int count, const void* context, Call call) {
  if (count <= 1 || threads_ == 1) {
    for (int index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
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
  finished_.wait([&] { return unfinished_ == 0; });
}

void Pool::serve(int thread) {
  pthread_setname_np(pthread_self(), "weft-kernels");
  for (uint64_t seen = 0;;) {
    started_.wait([&] { return job_ != seen || closing_; });
    if (closing_) return;
    seen = job_;
    work(thread);
  }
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
