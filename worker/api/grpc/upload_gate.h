#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "worker/api/patience.h"
#include "worker/api/queue_budget.h"

namespace lockstep {

// Decides which requests are read from the network, where a request's size shows only once all of
// it has come. One may always be read; each further one is charged as the largest that there can
// be. The others are held back by flow control, and their connections take turns. For one thread.
class UploadGate {
 public:
  // So that one slow connection leaves room for others.
  static constexpr size_t kMaxReadsPerConnection = 8;

  class Upload {
   public:
    virtual void BeginReading() = 0;
    virtual void Refuse(const absl::Status& reason) = 0;  // It has left the gate.

   protected:
    ~Upload() = default;
  };

  UploadGate(const std::shared_ptr<QueueBudget>& budget, int64_t max_request_bytes,
             Patience patience);

  // `upload` must live until it leaves: once it is read, or its call is over.
  void Enter(const std::string& connection, Upload& upload);
  void Leave(const std::string& connection, Upload& upload);

  // Begins the reads that may begin. Call it after anything has changed.
  void Admit();

  // Refuses the uploads of a connection that has tried our patience. Call it a few times a second,
  // unless empty.
  void Sweep(absl::Time now);

  bool empty() const { return connections_.empty(); }

 private:
  struct Read {
    Upload* upload;
    std::optional<absl::Time> first_swept;
  };

  struct Connection {
    bool wants_to_read() const { return !waiting.empty() && reads.size() < kMaxReadsPerConnection; }

    std::deque<Upload*> waiting;
    std::vector<Read> reads;  // The oldest first.
  };
  using Connections = std::map<std::string, Connection>;

  bool HasRoom() const;
  Connections::iterator NextToRead();
  void CountReads(int64_t change);

  const QueueBudget& budget_;
  const int64_t max_request_bytes_;
  const Patience patience_;
  Charge charge_;
  Connections connections_;
  std::string last_admitted_;
  int64_t num_reads_ = 0;
};

}  // namespace lockstep
