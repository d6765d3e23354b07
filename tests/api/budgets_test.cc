// The accounting of requests' memory, with no network and no clock.
#include <list>
#include <memory>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "tests/api/toy_model.h"
#include "tests/support/status.h"
#include "worker/api/grpc/upload_gate.h"
#include "worker/api/outbox.h"
#include "worker/api/prompt.h"
#include "worker/api/queue_budget.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

auto Exhausted(const char* text) { return FailsWith(absl::StatusCode::kResourceExhausted, text); }

absl::Time At(int seconds) { return absl::FromUnixSeconds(seconds); }

TEST(ChargeTest, SaysWhetherWaitingCanHelp) {
  const auto budget = std::make_shared<QueueBudget>(1000);
  Charge charge(budget, /*base_bytes=*/100);
  {
    Charge other(budget, 100);
    EXPECT_OK(other.Resize(500));
    EXPECT_THAT(charge.Resize(901), Exhausted("1001 bytes of memory, but the server has 1000"));
    EXPECT_EQ(budget->num_shortages(), 0);
    EXPECT_THAT(charge.Resize(301), Exhausted("401 bytes of memory, but others hold 600"));
    EXPECT_EQ(budget->num_shortages(), 1);
    EXPECT_OK(charge.Resize(300));

    other.ForceResize(2000);
    EXPECT_OK(charge.Resize(200));  // Shrinking is never refused.
  }
  EXPECT_EQ(budget->used_bytes(), 300);
  EXPECT_OK(charge.CheckOnTop()(700));
  EXPECT_EQ(budget->used_bytes(), 1000);
}

TEST(WorkingMemoryTest, TextIsChargedAsItIsWorkedOn) {
  const ServedModel model = LoadToyModel();
  const std::string text(100'000, 'a');
  for (const bool is_chat : {false, true}) {
    const auto encode = [&](const MemoryCheck& check) -> absl::Status {
      Json chat = {{"messages", {{{"role", "user"}, {"content", text}}}}};
      ASSIGN_OR_RETURN(const TextPrompt prompt,
                       is_chat ? RenderChat(model, chat, check) : TextPrompt{text});
      return EncodePrompt(model, "prompt", prompt, std::nullopt, check).status();
    };
    std::vector<size_t> asked;
    ASSERT_OK(encode([&](size_t bytes) {
      asked.push_back(bytes);
      return absl::OkStatus();
    }));
    EXPECT_GT(*std::ranges::max_element(asked), text.size() * sizeof(TokenId));

    // Wherever a refusal comes, it is the result. The tokenizer asks less once its cache is warm.
    for (size_t refused = 0;; ++refused) {
      size_t count = 0;
      const auto check = [&](size_t) {
        return count++ == refused ? absl::ResourceExhaustedError("no room") : absl::OkStatus();
      };
      const absl::Status status = encode(check);
      if (refused > 0 && count <= refused) break;
      ASSERT_THAT(status, Exhausted("no room"));
    }
  }
}

class UploadGateTest : public testing::Test {
 protected:
  static constexpr int64_t kLargest = 100;

  struct FakeUpload final : UploadGate::Upload {
    void BeginReading() override { reading = true; }
    void Refuse(const absl::Status& reason) override { refusal = reason; }

    bool reading = false;
    absl::Status refusal;
  };

  FakeUpload& Enter(const std::string& connection) {
    gate_.Enter(connection, uploads_.emplace_back());
    gate_.Admit();
    return uploads_.back();
  }

  void Leave(const std::string& connection, FakeUpload& upload) {
    gate_.Leave(connection, upload);
    gate_.Admit();
  }

  const std::shared_ptr<QueueBudget> budget_ = std::make_shared<QueueBudget>(kLargest);
  std::list<FakeUpload> uploads_;
  UploadGate gate_{budget_, kLargest, Patience{}};
};

TEST_F(UploadGateTest, WithoutRoomConnectionsTakeTurns) {
  FakeUpload& first = Enter("a");
  FakeUpload& second = Enter("a");
  FakeUpload& other = Enter("b");
  EXPECT_TRUE(first.reading && !second.reading && !other.reading);
  Leave("a", first);
  EXPECT_TRUE(other.reading && !second.reading);
  Leave("b", other);
  EXPECT_TRUE(second.reading);
  Leave("a", second);
  EXPECT_TRUE(gate_.empty());
}

TEST_F(UploadGateTest, FurtherReadsKeepToHalfTheBudgetAndLeaveRoomForOthers) {
  budget_->set_cap_bytes(18 * kLargest);
  for (const char* connection : {"a", "b"}) {
    for (int i = 0; i < 20; ++i) Enter(connection);
  }
  EXPECT_EQ(std::ranges::count_if(uploads_, &FakeUpload::reading), 8 + 2);
  EXPECT_EQ(budget_->used_bytes(), 9 * kLargest);
}

TEST_F(UploadGateTest, AStalledConnectionMakesWayForAnother) {
  const FakeUpload& stalled = Enter("a");
  const FakeUpload& behind = Enter("a");
  gate_.Sweep(At(0));
  gate_.Sweep(At(100));
  EXPECT_OK(stalled.refusal);

  const FakeUpload& other = Enter("b");
  gate_.Sweep(At(101));
  gate_.Admit();
  EXPECT_THAT(stalled.refusal, Exhausted("while others waited"));
  EXPECT_EQ(behind.refusal, stalled.refusal);
  EXPECT_TRUE(other.reading);

  gate_.Sweep(At(102));
  gate_.Sweep(At(702));
  EXPECT_THAT(other.refusal, Exhausted("over 10m"));
}

class OutboxTest : public testing::Test {
 protected:
  struct FakeCall final : Outbox::Owner {
    explicit FakeCall(OutputBudget& budget, Outbox::Writes writes = Outbox::Writes::kOneMessage)
        : outbox(budget, *this, writes) {}

    void EndAfterWrite(const absl::Status& reason) override { ended = reason; }
    void CutOff(const absl::Status& reason) override { cut_off = reason; }

    // Its client reads none of it.
    void Stall(int backlog_bytes) {
      outbox.Push(absl::Cord("first"));
      outbox.BeginWrite();
      outbox.Push(absl::Cord(std::string(backlog_bytes, 'a')));
    }

    Outbox outbox;
    std::optional<absl::Status> started;
    absl::Status ended;
    absl::Status cut_off;
  };

  FakeCall& Open(int64_t logprobs_bytes = 0) {
    FakeCall& call = calls_.emplace_back(budget_);
    call.outbox.AwaitTurn(logprobs_bytes, [&call](const absl::Status& s) { call.started = s; });
    budget_.Settle();
    return call;
  }

  std::vector<bool> Started() {
    budget_.Settle();
    std::vector<bool> started;
    for (const FakeCall& call : calls_) started.push_back(call.started == absl::OkStatus());
    return started;
  }

  void TearDown() override {
    calls_.clear();
    EXPECT_EQ(budget_.used_bytes() + budget_.num_waiting() + budget_.num_backlog_messages(), 0);
    EXPECT_FALSE(budget_.is_writing());
  }

  OutputBudget budget_{80'000, Patience{}};
  std::list<FakeCall> calls_;
};

TEST_F(OutboxTest, MessagesComeOutAsTheyWentIn) {
  Outbox& outbox = Open().outbox;
  const std::vector<std::string> messages = {"a", "", std::string(9000, 'b'), "cd", ""};
  for (const std::string& message : messages) outbox.Push(absl::Cord(message));
  for (const std::string& message : messages) {
    EXPECT_EQ(outbox.BeginWrite(), message);
    EXPECT_GE(budget_.used_bytes(), message.size());
    outbox.EndWrite();
  }
  EXPECT_FALSE(outbox.has_backlog());
}

TEST_F(OutboxTest, TurnsGoInOrderAndLastUntilTheAnswerIsWritten) {
  Outbox& first = Open(40'000).outbox;
  Outbox& cancelled = Open(40'000).outbox;
  Open(40'000);
  Open(1);
  Open(0);
  EXPECT_THAT(Started(), ElementsAre(true, false, false, false, true));
  EXPECT_EQ(budget_.num_waiting(), 3);

  cancelled.Discard();
  first.Push(absl::Cord(std::string(40'000, 'a')));
  first.Close();
  first.BeginWrite();
  EXPECT_THAT(Started(), ElementsAre(true, false, false, false, true));
  first.EndWrite();
  EXPECT_THAT(Started(), ElementsAre(true, false, true, true, true));
}

TEST_F(OutboxTest, OneTurnAlwaysGoesUnlessItCouldNeverFit) {
  Open().outbox.SetDraftBytes(100'000);
  EXPECT_THAT(*Open(80'000).started, Exhausted("85000 bytes, but the server can hold 70000"));
  Open(60'000);
  const FakeCall& waiting = Open(1);
  EXPECT_THAT(Started(), ElementsAre(true, false, true, false));
  budget_.DismissLine(absl::UnavailableError("closing"));
  EXPECT_EQ(waiting.started, absl::UnavailableError("closing"));
}

TEST_F(OutboxTest, WhenTheTotalIsShortTheLargestBacklogGoes) {
  FakeCall& small = Open();
  FakeCall& large = Open();
  small.Stall(5000);
  large.Stall(60'000);
  budget_.Settle();
  EXPECT_OK(large.ended);

  Open(30'000);
  EXPECT_THAT(large.ended, Exhausted("60000 bytes of the stream went unread"));
  Open().outbox.SetDraftBytes(100'000);  // Not the doing of a client that is a little behind.
  budget_.Settle();
  EXPECT_OK(small.ended);
}

TEST_F(OutboxTest, AWholeBacklogCountsAgainstItsClientOnlyOnceAWriteIsOverdue) {
  FakeCall& call = calls_.emplace_back(budget_, Outbox::Writes::kWholeBacklog);
  const auto sweep = [&](int seconds) {
    budget_.Sweep(At(seconds), /*queue_is_short=*/false);
    budget_.Settle();
  };
  call.Stall(2 * kMaxBacklogBytes);
  call.outbox.Push(absl::Cord("b"));
  sweep(0);
  sweep(2);
  EXPECT_GT(budget_.used_bytes(), 2 * kMaxBacklogBytes);
  call.outbox.EndWrite();
  EXPECT_EQ(call.outbox.BeginWrite().size(), 2 * kMaxBacklogBytes + 1);

  budget_.set_cap_bytes(100 * kMaxBacklogBytes);
  call.outbox.Push(absl::Cord(std::string(kMaxBacklogBytes + 1, 'c')));
  sweep(10);
  sweep(14);  // The two MiB being written have two seconds more.
  EXPECT_OK(call.ended);
  sweep(16);
  EXPECT_THAT(call.ended, Exhausted("more than 1048576 bytes"));
}

TEST_F(OutboxTest, AnUnreadAnswerGoesSoonIfItIsInTheWayAndOtherwiseLate) {
  FakeCall& running = Open();
  FakeCall& finished = Open();
  FakeCall& with_turn = Open(40'000);
  running.Stall(10);
  finished.Stall(10);
  finished.outbox.Close();
  with_turn.outbox.Push(absl::Cord(std::string(40'000, 'a')));
  with_turn.outbox.BeginWrite();
  budget_.Sweep(At(0), /*queue_is_short=*/false);
  budget_.Sweep(At(100), false);
  EXPECT_OK(with_turn.cut_off);

  const FakeCall& next = Open(40'000);
  budget_.Sweep(At(101), false);
  EXPECT_THAT(with_turn.cut_off, Exhausted("unread for 3 s"));
  EXPECT_OK(finished.cut_off);
  with_turn.outbox.EndWrite();
  budget_.Settle();
  EXPECT_EQ(next.started, absl::OkStatus());

  budget_.Sweep(At(102), /*queue_is_short=*/true);
  EXPECT_THAT(finished.cut_off, Exhausted("unread for 3 s"));
  budget_.Sweep(At(601), false);
  EXPECT_THAT(finished.cut_off, Exhausted("unread for 600 s"));
  EXPECT_OK(running.cut_off);
}

}  // namespace
}  // namespace lockstep
