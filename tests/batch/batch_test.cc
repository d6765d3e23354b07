// What is hard to bring about in a real job. The rest is in tests/e2e/test_batch.py.

#include <algorithm>
#include <fstream>
#include <map>
#include <random>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "launcher/batch/dispatcher.h"
#include "launcher/batch/request_file.h"
#include "launcher/batch/result_file.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace lockstep::batch {
namespace {

// A request needs as much memory as its body has bytes. The oldest ends at each wait.
class FakeServer final : public Poster {
 public:
  static constexpr size_t kMemory = 100;

  void Post(Exchange exchange) override {
    ++num_posts;
    const size_t size = exchange.request.body.size();
    if (outage) {
      exchange.response = *outage;
    } else if (used_ + size > kMemory) {
      exchange.response = {.status = 429, .body = size > kMemory ? "too large" : "retry later"};
    } else {
      used_ += size;
      running_.push_back(std::move(exchange));
      most_running = std::max<int>(most_running, std::ssize(running_));
      return;
    }
    ended_.push_back(std::move(exchange));
  }

  std::vector<Exchange> Wait(absl::Duration /*timeout*/) override {
    if (!running_.empty()) {
      used_ -= running_.front().request.body.size();
      ended_.emplace_back(std::move(running_.front())).response.status = 200;
      running_.pop_front();
    }
    return std::exchange(ended_, {});
  }

  std::optional<Response> outage;
  int num_posts = 0;
  int most_running = 0;

 private:
  std::deque<Exchange> running_;
  std::vector<Exchange> ended_;
  size_t used_ = 0;
};

class Simulation {
 public:
  explicit Simulation(std::vector<size_t> sizes) : sizes_(std::move(sizes)) {}

  absl::Status RunFor(absl::Duration time) {
    for (const absl::Time end = now_ + time; now_ < end && !dispatcher.done();) {
      ASSIGN_OR_RETURN(const auto answered, dispatcher.Step(now_ += absl::Milliseconds(50)));
      for (const Exchange& exchange : answered) {
        EXPECT_TRUE(statuses.emplace(exchange.request.line, exchange.response.status).second);
      }
    }
    return absl::OkStatus();
  }

  FakeServer server;
  Dispatcher dispatcher{server, [this] { return Next(); }, /*max_window=*/64};
  std::map<int64_t, int> statuses;

 private:
  std::optional<Request> Next() {
    if (next_ == std::ssize(sizes_)) return std::nullopt;
    const int64_t line = next_++;
    return Request{.line = line, .body = std::string(sizes_[line], ' ')};
  }

  std::vector<size_t> sizes_;
  int64_t next_ = 0;
  absl::Time now_;
};

TEST(Dispatcher, AnswersOnceAllThatFitsAloneAndRefusesTheRest) {
  for (int seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    std::vector<size_t> sizes(200);
    for (size_t& size : sizes) size = 1 + random() % (random() % 10 == 0 ? 130 : 8);
    Simulation batch(sizes);
    ASSERT_OK(batch.RunFor(absl::Hours(1)));
    ASSERT_TRUE(batch.dispatcher.done()) << "seed " << seed;
    for (size_t i = 0; i < sizes.size(); ++i) {
      ASSERT_EQ(batch.statuses[i], sizes[i] <= FakeServer::kMemory ? 200 : 429) << "seed " << seed;
    }
  }
}

TEST(Dispatcher, FindsHowManyFitWithoutFloodingTheServer) {
  Simulation batch(std::vector<size_t>(2000, 5));
  ASSERT_OK(batch.RunFor(absl::Hours(1)));
  EXPECT_EQ(batch.statuses.size(), 2000);
  EXPECT_LT(batch.server.num_posts, 3000);
}

TEST(Dispatcher, WaitsOutAnOutageAndFillsTheServerAgain) {
  for (const int status : {0, 503}) {
    Simulation batch(std::vector<size_t>(300, 1));
    batch.server.outage = Response{.status = status};
    ASSERT_OK(batch.RunFor(Dispatcher::kPatience / 2));
    EXPECT_THAT(batch.statuses, testing::IsEmpty());
    batch.server.outage.reset();
    ASSERT_OK(batch.RunFor(absl::Hours(1)));
    EXPECT_EQ(batch.statuses.size(), 300);
    EXPECT_EQ(batch.server.most_running, 64);
  }
}

TEST(Dispatcher, GivesUpOnAServerThatStaysOutOfReach) {
  Simulation batch({1, 1, 1});
  batch.server.outage = Response{.body = "no route"};
  EXPECT_THAT(batch.RunFor(2 * Dispatcher::kPatience),
              FailsWith(absl::StatusCode::kUnavailable, "no route"));
  EXPECT_THAT(batch.statuses, testing::IsEmpty());
}

TEST(ResultFile, KeepsTheWholeLinesOfAFileThatIsCutAtAnyByte) {
  const TempFolder folder;
  const std::filesystem::path path = folder.path() / "results.jsonl";
  const Fault fault = {"code", "caf\xC3\xA9 \"}\n"};
  const std::string first = Result::OfBadLine({.line = 1, .fault = fault}).text;
  const std::string both =
      first + Result::OfBadLine({.line = 2, .custom_id = "7", .fault = fault}).text;

  for (size_t size = 0; size <= both.size(); ++size) {
    std::ofstream(path) << both.substr(0, size);
    std::string keys;
    ASSERT_OK(ResultFile::Open(path, [&](const std::string& key, bool) { keys += key + ";"; }));
    // One that lacks only its newline is whole.
    const int num_whole = (size + 1 >= first.size()) + (size + 1 >= both.size());
    EXPECT_EQ(keys, (std::array{"", "line 1;", "line 1;7;"}[num_whole])) << size;
    EXPECT_EQ(*ReadTextFile(path), (std::array<std::string, 3>{"", first, both}[num_whole]))
        << size;
  }

  std::ofstream(path) << first << std::string(100, '\0');
  ASSERT_OK(ResultFile::Open(path, [](const std::string&, bool) {}));
  EXPECT_EQ(*ReadTextFile(path), first);
}

TEST(RequestFile, NoticesThatItsLinesHaveMoved) {
  const TempFolder folder;
  const std::filesystem::path path = folder.path() / "requests.jsonl";
  const std::string a = R"({"custom_id": "a", "url": "/v1/completions", "body": {}})";
  const std::string b = R"({"custom_id": "b", "url": "/v1/completions", "body": {}})";
  for (const std::string& replacement : {b + "\n" + a, std::string()}) {
    std::ofstream(path) << a << "\n" << b;
    ASSERT_OK_AND_ASSIGN(RequestFile requests, RequestFile::Open(path, {.model_names = {"m"}}));
    std::ofstream(path) << replacement;
    requests.Rewind(RequestFile::State::kToSend);
    EXPECT_THAT(requests.Next(), FailsWith(absl::StatusCode::kAborted, "changed"));
  }
}

}  // namespace
}  // namespace lockstep::batch
