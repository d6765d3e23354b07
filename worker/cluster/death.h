// How a rank died. Only its parent is told, and that is mpirun, so the others work it out: a rank
// names any signal that it can catch, and what is left is SIGKILL.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace lockstep {

// From now on, a fatal signal that has no handler sends a Message on each of these sockets before
// it takes effect. Call it again before they close.
void SendLastWordsTo(const std::vector<int>& sockets);

// "crashed with SIGSEGV"
std::string DescribeSignal(int signal);

// Whether the kernel has lately killed a process of this host for want of memory.
class OomWitness {
 public:
  OomWitness() { Look(); }

  // Call it at least once a second. It remembers several, as a large process is slow to die.
  void Look();
  bool SawAKill() const;

 private:
  std::deque<int64_t> counts_;
  std::chrono::steady_clock::time_point next_look_;
};

}  // namespace lockstep
