#include "worker/base/heap.h"

#include <malloc.h>
#include <pthread.h>

namespace lockstep {

void ConfigureHeap() {
  // With an arena for each thread, every one of them would keep its own peak.
  mallopt(M_ARENA_MAX, 1);
  // Left alone, both thresholds rise with the largest block ever freed, as far as 32 and 64 MiB.
  mallopt(M_MMAP_THRESHOLD, 256 << 10);
  mallopt(M_TRIM_THRESHOLD, 1 << 20);
}

HeapTrimmer::HeapTrimmer()
    : thread_([this] {
        pthread_setname_np(pthread_self(), "heap-trimmer");
        // Asking whether there is anything to trim takes the same walk over the free lists.
        while (!done_.WaitForNotificationWithTimeout(absl::Seconds(1))) malloc_trim(0);
      }) {}

}  // namespace lockstep
