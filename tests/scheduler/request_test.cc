#include "worker/scheduler/request.h"

#include <cmath>

#include "tests/support/status.h"

namespace lockstep {
namespace {

constexpr RequestLimits kLimits = {.vocab_size = 100, .max_model_len = 4};

TEST(ValidateRequest, AcceptsTheEdges) {
  EXPECT_OK(ValidateRequest({.prompt = {0, 99, 0}}, kLimits));
  EXPECT_OK(ValidateRequest({.prompt = {1}, .max_tokens = 3}, kLimits));
  EXPECT_OK(ValidateRequest({.prompt = {1, 1, 1, 1}, .max_tokens = 0}, kLimits));
}

TEST(ValidateRequest, NamesWhatIsWrong) {
  const std::vector<std::pair<Request, std::string>> cases = {
      {{}, "prompt is empty"},
      {{.prompt = {1, 1, 1, 1}},
       "prompt has 4 tokens, but this model's maximum context length is 4"},
      {{.prompt = {1}, .max_tokens = 4}, "lower max_tokens to 3"},
      {{.prompt = {1}, .max_tokens = INT32_MAX}, "lower max_tokens to 3"},
      {{.prompt = {1}, .max_tokens = -1}, "max_tokens"},
      {{.prompt = {100}}, "token id 100"},
      {{.prompt = {-1}}, "token id -1"},
      {{.prompt = {1}, .logit_bias = {{100, 1}}}, "logit_bias"},
      {{.prompt = {1}, .logit_bias = {{1, NAN}}}, "logit_bias"},
      {{.prompt = {1}, .logit_bias = std::vector<LogitBias>(1025)}, "1024"},
      {{.prompt = {1}, .stop_token_ids = {100}}, "stop_token_ids"},
      {{.prompt = {1}, .num_top_logprobs = 21}, "logprobs"},
      {{.prompt = {1}, .num_prompt_top_logprobs = -1}, "prompt_logprobs"},
      {{.prompt = {1}, .sampling = {.repetition_penalty = 0}}, "repetition_penalty"},
      {{.prompt = {1}, .sampling = {.temperature = -1}}, "temperature"},
      {{.prompt = {1}, .sampling = {.top_k = -2}}, "top_k"},
      {{.prompt = {1}, .sampling = {.top_p = 0}}, "top_p"},
  };
  for (const auto& [request, text] : cases) {
    EXPECT_THAT(ValidateRequest(request, kLimits),
                FailsWith(absl::StatusCode::kInvalidArgument, text));
  }
}

TEST(ValidateRequest, RefusesEveryParameterThatIsNotFinite) {
  using S = SamplingParams;
  for (const auto field : {&S::repetition_penalty, &S::frequency_penalty, &S::presence_penalty,
                           &S::temperature, &S::top_p, &S::min_p}) {
    for (const float value : {NAN, INFINITY, -INFINITY}) {
      Request request = {.prompt = {1}};
      request.sampling.*field = value;
      EXPECT_TRUE(absl::IsInvalidArgument(ValidateRequest(request, kLimits)));
    }
  }
}

}  // namespace
}  // namespace lockstep
