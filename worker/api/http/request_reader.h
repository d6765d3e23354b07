#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "worker/api/http/router.h"
#include "worker/api/http/wire.h"
#include "worker/api/queue_budget.h"

namespace lockstep {

struct HttpRequest {
  Routing routing;
  std::string body;
  std::shared_ptr<Charge> charge;
};

// Makes one request of bytes as they come. It routes the head before it reads the body, and charges
// the body before it holds it. For one thread.
class RequestReader {
 public:
  // A probe's head fits in this much, and so does its body. It is never refused for want of memory.
  static constexpr int64_t kProbeBytes = 4 << 10;

  // `router` must outlive the request.
  RequestReader(const Router& router, std::shared_ptr<QueueBudget> queue);

  // Erases what it can use from the front of `input`, stopping at the end of the head and at the
  // end of the request. After a verdict, that is the answer, and it must not be fed again.
  std::optional<HttpVerdict> Feed(std::string& input);

  const RequestParser& parser() const { return *parser_; }

  // As much of it as has come.
  HttpRequest& request() { return request_; }

 private:
  std::optional<HttpVerdict> Admit();
  std::optional<HttpVerdict> MakeRoomInBody(size_t bytes);
  std::optional<HttpVerdict> Hold(int64_t bytes);

  const Router& router_;
  const std::shared_ptr<QueueBudget> queue_;
  const std::unique_ptr<RequestParser> parser_ = RequestParser::Create();
  HttpRequest request_;
};

}  // namespace lockstep
