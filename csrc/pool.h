// Threads that share out numbered tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace weft {

// Each thread works through its own range of tasks from the front, so that it reads memory in
// order, and then takes from the back of the others'. A job ends when its tasks are done, not
// when every thread has turned up, so a thread that has lost its core holds nobody back.
// Idle workers end, because the stream thread that owns a pool outlives its model.
class Pool {
 public:
  // The calling thread's own pool. Engines never wait for each other's.
  static Pool& of_this_thread(int threads);

  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Calls task(index, thread) for each index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task, [](const void* context, int index, int thread) {
      (*static_cast<const Task*>(context))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* context, int index, int thread);

  struct Range {
    int32_t begin, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> range{};
    std::thread worker;  // none for the first share, which is the caller's
    std::atomic<bool> staffed{false};
    std::mutex leaving;  // while this is held, a worker that is there stays
    alignas(64) std::atomic<bool> working{false};
  };

  class Signal {
   public:
    // Gives up after a long time, and returns whether it is ready.
    template <class Ready>
    bool sleep_until(Ready ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void run(int count, const void* context, Call call);
  void staff(int thread);
  void keep_workers_off(int core);
  void lend_core_to_straggler();
  void serve(int thread);
  void work(int thread);
  int claim(int owner, bool from_front);

  const int threads_;
  std::vector<Share> shares_;
  int callers_core_ = -1;
  alignas(64) std::atomic<uint64_t> job_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> closing_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) Signal started_;
  alignas(64) Signal finished_;
};

}  // namespace weft
