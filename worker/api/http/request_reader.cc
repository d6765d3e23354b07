#include "worker/api/http/request_reader.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// A streaming call was measured to hold 1.4 KB of the heap.
constexpr int64_t kCallBytes = 2 << 10;

}  // namespace

RequestReader::RequestReader(const Router& router, std::shared_ptr<QueueBudget> queue)
    : router_(router), queue_(std::move(queue)) {
  request_.routing.error_format = router.error_format();
}

std::optional<HttpVerdict> RequestReader::Feed(std::string& input) {
  const bool in_body = parser_->has_head();
  if (auto verdict = in_body ? MakeRoomInBody(input.size()) : std::nullopt) return verdict;

  const absl::StatusOr<size_t> taken = parser_->Feed(input, request_.body);
  if (!taken.ok())
    return HttpVerdict{absl::IsOutOfRange(taken.status()) ? 431 : 400, taken.status()};
  input.erase(0, *taken);

  if (!parser_->has_head()) return std::nullopt;
  if (auto verdict = in_body ? router_.CheckBodySize(request_.body.size()) : Admit())
    return verdict;
  if (parser_->has_all()) {
    request_.body.shrink_to_fit();
    request_.charge->ForceResize(std::ssize(request_.body));
  }
  return std::nullopt;
}

std::optional<HttpVerdict> RequestReader::Admit() {
  const Routing& routing = request_.routing = router_.Route(parser_->head());
  if (routing.verdict) return routing.verdict;
  request_.charge =
      std::make_shared<Charge>(queue_, kCallBytes + routing.path.size() + routing.headers.size());

  // A declared length holds nothing, but one that could never fit is refused now. Only growth is
  // ever refused, so every request asks for a byte.
  const auto declared = static_cast<int64_t>(parser_->head().content_length.value_or(0));
  return Hold(request_.charge->CouldHold(declared) ? 1 : declared);
}

std::optional<HttpVerdict> RequestReader::MakeRoomInBody(size_t bytes) {
  std::string& body = request_.body;
  const uint64_t most = parser_->head().content_length.value_or(UINT64_MAX);
  const uint64_t needed = std::min(body.size() + bytes, most);
  if (needed <= body.capacity()) return std::nullopt;

  const auto capacity = static_cast<int64_t>(std::min(std::max(needed, 2 * body.capacity()), most));
  if (auto verdict = Hold(std::ssize(body) + capacity)) return verdict;
  std::string larger;  // Growing `body` itself would round up to twice its size.
  larger.reserve(capacity);
  body.swap(larger.append(body));
  request_.charge->ForceResize(capacity);
  return std::nullopt;
}

std::optional<HttpVerdict> RequestReader::Hold(int64_t bytes) {
  Charge& charge = *request_.charge;
  if (request_.routing.route->is_probe && bytes <= kProbeBytes) charge.ForceResize(bytes);
  const absl::Status status = charge.Resize(bytes);
  if (status.ok()) return std::nullopt;
  return HttpVerdict{charge.CouldHold(bytes) ? 429 : 413, status};
}

}  // namespace lockstep
